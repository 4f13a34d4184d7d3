//! podman and containerd, each on an emulated host whose files for containers are all in memory.
//! They have their default storage and the manual's settings, and run the same steps with runc too.

use std::net::TcpStream;
use std::process::Command;
use std::{env, fs};

use ringlet_test_driver::daemon::{Daemon, eventually};

use super::{MAKE_ROOT, OCI};
use crate::support::*;
use crate::terminal::Terminal;

crate::scenarios! {
    podman_runs_containers { kernels: [Ringlet], rings: [Packed], host: Private }
    containerd_runs_containers { kernels: [Ringlet], rings: [Packed], host: Private }
}

const USE_STREAMS: &str = "tee /v/made; cat /v/given >&2; exit 3";
const SERVER: &str = "trap 'echo leaving; exit 9' TERM; nc -ll -p 80 -e /bin/busybox cat &
    until netstat -ltn | grep -q :80; do sleep 0.1; done; echo ready; wait";
const AT_A_TERMINAL: &str = r#"echo ready; read -r line; echo "got $line $(stty size)"; exit 5"#;

/// Any user may ask for this personality, but the default profiles of podman and Docker deny it.
const PROBE_SECCOMP: &str = "linux64 true && ! linux64 -R true 2> /dev/null && echo denied";

/// overlayfs copies a directory up at its first change. That must cost neither a volume below it, whether
/// or not the image has the mount point, nor a working directory. The pause outlasts the guest's cache.
const CAUSE_COPY_UPS: &str = "cd /app; touch new /srv/other /mnt/other; sleep 3
    echo one > /srv/data/late; echo two >> /mnt/data/late; /bin/busybox pwd -P";

const MANUAL: &str = include_str!("../../../docs/containers.md");
/// The first is the reference.
const RUNTIMES: [&str; 2] = ["runc", "ringlet-oci"];

/// Installs `ringlet-oci`, the kernel and the engine's `settings` file as the manual says. Also copies
/// the engine's `programs` to where they start soon, and makes `root`.
fn prepare(guest: &Guest, programs: &str, settings: &str) {
    let distribution = ringlet::kernel::distribution().unwrap();
    let modules = distribution.ancestors().nth(2).unwrap().display();
    write_script("modprobe", "#!/bin/sh\nexec /sbin/modprobe -d /run/modules \"$@\"");
    in_memory(OCI);
    in_memory(guest.kernel.to_str().unwrap());
    // The default kernel gets covered, so that only the settings lead to one.
    let built = guest.kernel.display();
    host(&format!(
        "{MAKE_ROOT}; mkdir -p root/srv root/app root/mnt/data volume programs upper work; echo given > volume/given
        echo $PWD/modprobe > /proc/sys/kernel/modprobe
        for it in {programs} /usr/sbin/runc; do cp $it programs; mount --bind programs/${{it##*/}} $it; done
        mount -t tmpfs none /run; mkdir /run/modules; mount --bind -o ro '{modules}' /run/modules
        mount --bind -o ro modprobe '{built}'
        for it in /tmp /var/lib /var/tmp /var/cache /opt /srv /usr/local; do mount -t tmpfs none $it; done
        mount -t overlay -o lowerdir=/etc,upperdir=upper,workdir=work none /etc
        mount -t cgroup2 none /sys/fs/cgroup; mkdir -p $(dirname {settings})
        install -D ringlet-oci /usr/local/bin/ringlet-oci; install -D vmlinux /usr/local/share/ringlet/vmlinux"
    ));
    let (_, rest) = MANUAL.split_once(&format!("`{settings}`")).unwrap();
    let (_, rest) = rest.split_once("```toml\n").unwrap();
    fs::write(settings, rest.split_once("```").unwrap().0).unwrap();
}

fn command(program: &str, line: &str, script: &str) -> Command {
    eprintln!("{program} {line}");
    let mut command = piped(program);
    command.args(
        line.replace("$PWD", env::current_dir().unwrap().to_str().unwrap()).split_whitespace(),
    );
    command.args(["sh", "-c", script].iter().filter(|_| !script.is_empty()));
    command
}

fn check_streams(mut run: Command) {
    let (input, output) = (noise(300_000), run.feed(&noise(300_000)));
    assert_eq!((text(&output.stderr), output.status.code()), ("given\n", Some(3)));
    assert!(output.stdout == input && fs::read("volume/made").unwrap() == input);
    fs::remove_file("volume/made").unwrap();
}

fn check_terminal(runtime: &str, command: &Command) {
    // runc is no reference here: its command may ask for the size before the engine has set one.
    if runtime == "runc" {
        return;
    }
    let mut terminal = Terminal::new();
    let job = terminal.job(command).spawn().unwrap();
    assert_eq!(terminal.expect("\n").trim_end(), "ready");
    terminal.type_in("typo\x15hello\r");
    assert_eq!(terminal.expect("got").matches("hello").count(), 1, "one echo");
    assert_eq!(terminal.expect("\n").trim_end(), " hello 24 80");
    terminal.finish(job, 5);
}

fn check_copy_ups(mut exec: Command) {
    assert_eq!(exec.ok(), "/app\n");
    assert_eq!(host("cat volume/late; rm volume/late"), "one\ntwo\n");
}

fn assert_nothing_is_left() {
    let leftovers = "find /run /sys/fs/cgroup -name stage -o -name 'libpod-*' -o -type d -path '*/cgroup/default/*'
        ps -eo stat,comm | grep -E '^[^Z].* (ringlet-oci|conmon|containerd-shim)'; grep -E 'merged|rootfs|netns/' /proc/mounts
        ip -brief link | grep -E 'veth|ringlet' || true";
    let mut left = String::new();
    eventually("all is gone", || {
        let now = piped("sh").args(["-c", leftovers]).ok();
        if now != left {
            eprintln!("left: {now}");
        }
        left = now;
        left.is_empty()
    });
}

/// Fails unless a container's root is on overlayfs, which is each engine's default.
fn assert_overlay_storage() {
    host("grep -qE '/(merged|rootfs) overlay ' /proc/mounts");
}

/// What podman would otherwise leave to systemd.
const WITHOUT_SYSTEMD: &str =
    "[engine]\nevents_logger = 'file'\n[containers]\nlog_driver = 'k8s-file'";

fn podman_runs_containers(guest: &Guest) {
    prepare(guest, "/usr/bin/podman /usr/lib/podman/netavark", "/etc/containers/containers.conf");
    fs::create_dir("/etc/containers/containers.conf.d").unwrap();
    fs::write("/etc/containers/containers.conf.d/test.conf", WITHOUT_SYSTEMD).unwrap();
    let profile = r#"{"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["mkdir"], "action": "SCMP_ACT_ERRNO"}]}"#;
    fs::write("profile.json", profile).unwrap();
    host(
        "echo secret > volume/.env; echo image > root/srv/old; echo host > /srv/app.conf; tar -C root -cf image.tar .",
    );
    assert!(command("podman", "import --quiet image.tar image", "").feed(b"").status.success());
    for runtime in RUNTIMES {
        let podman = |line: &str, script: &str| {
            command("podman", &format!("--runtime {runtime} {line}"), script)
        };
        check_streams(podman(
            "run --rm -i --network none --memory 128m -v $PWD/volume:/v -v /dev/null:/v/.env \
            --read-only --tmpfs /srv --security-opt seccomp=profile.json image",
            &format!(
                "test $(cat /srv/old /v/.env) = image && touch /srv/new && \
                ! touch /new 2> /dev/null && ! mkdir /srv/d 2> /dev/null || exit; {USE_STREAMS}"
            ),
        ));
        check_podman_server(runtime, &podman);
        check_terminal(runtime, &podman("run --rm -it --network none image", AT_A_TERMINAL));
    }
    assert_nothing_is_left();
}

fn check_podman_server(runtime: &str, podman: &dyn Fn(&str, &str) -> Command) {
    let flags = "--hostname box --cpus 1 --tmpfs /scratch -p 127.0.0.1:8080:80 \
        -v $PWD/volume:/srv/data -v $PWD/volume:/mnt/data";
    podman(&format!("run -d --name server {flags} image"), SERVER).ok();
    eventually("the server runs", || podman("logs server", "").ok() == "ready\n");
    assert_overlay_storage();
    let data = noise(100_000);
    assert!(exchange(&TcpStream::connect("127.0.0.1:8080").unwrap(), &data) == data);

    check_copy_ups(podman("exec server", CAUSE_COPY_UPS));
    fs::write("app.conf", "copied\n").unwrap();
    podman("cp app.conf server:/srv/app.conf", "").ok();
    let script = format!(
        "cat - /srv/app.conf; hostname; id -u; {PROBE_SECCOMP}
        echo made | tee /scratch/made > /tmp/made; exit 4"
    );
    let output = podman("exec -i -u user server", &script).feed(b"input\n");
    let expected = "input\ncopied\nbox\n1000\ndenied\n";
    assert_eq!((text(&output.stdout), output.status.code()), (expected, Some(4)));
    podman("cp server:/tmp/made made", "").ok();
    assert_eq!(host("cat made /srv/app.conf; rm made"), "made\nhost\n");
    let mut copy_out = podman("cp server:/scratch scratch", "");
    let mut copy_in = podman("cp app.conf server:/scratch/app.conf", "");
    if runtime == "runc" {
        copy_out.ok();
        copy_in.ok();
        assert_eq!(host("cat scratch/made; rm -r scratch"), "made\n");
    } else {
        copy_out.fails(125, &["use-exec-and-tar"]);
        copy_in.fails(125, &["read-only file system"]);
    }
    let top = podman("top server", "").ok();
    let first = Vec::from_iter(top.lines().nth(1).unwrap_or_default().split_whitespace());
    assert!(first.starts_with(&["0", "1", "0"]) && first.contains(&"trap"), "{top}");
    assert!(
        !["conmon", "podman", "ringlet", "guests"].iter().any(|name| top.contains(name)),
        "{top}"
    );

    check_terminal(runtime, &podman("exec -it server", AT_A_TERMINAL));
    podman("stop --time 100 server", "").ok();
    assert_eq!(podman("inspect --format {{.State.ExitCode}} server", "").ok(), "9\n");
    assert_eq!(podman("logs server", "").ok(), "ready\nleaving\n");
    podman("rm server", "").ok();
}

/// Makes `image.tar`, as `docker save` would.
const MAKE_IMAGE: &str = r#"tar -C root -cf layer.tar .; sum=$(sha256sum layer.tar | cut -c 1-64)
    echo '{"os": "linux", "architecture": "amd64", "rootfs": {"type": "layers", "diff_ids": ["sha256:'$sum'"]}}' > image.json
    echo '[{"Config": "image.json", "RepoTags": ["localhost/image:1"], "Layers": ["layer.tar"]}]' > manifest.json
    tar -cf image.tar layer.tar image.json manifest.json"#;

/// ctr publishes no ports, but takes a network that is ready.
const MAKE_NETWORK: &str = "ip netns add pod; ip link add veth0 up type veth peer eth0 netns pod
    ip address add 10.9.0.1/24 dev veth0; ip address add 10.8.0.1/32 dev lo
    ip -n pod address add 10.9.0.2/24 dev eth0; ip -n pod link set eth0 up; ip -n pod route add default via 10.9.0.1";

fn containerd_runs_containers(guest: &Guest) {
    prepare(guest, "/usr/bin/ctr /usr/bin/containerd-shim-runc-v2", "/etc/containerd/config.toml");
    host(&format!("{MAKE_IMAGE}; {MAKE_NETWORK}; ip link set lo up"));
    let mut containerd = Command::new("containerd");
    containerd.args(["--log-level", "warn"]);
    containerd.env("RINGLET_OCI_KERNEL", "/usr/local/share/ringlet/vmlinux");
    let _containerd = Daemon::start(containerd, "/run/containerd/containerd.sock");
    ctr("image import image.tar", "").ok();
    let plugin = ctr("plugins list id==cri", "").ok();
    assert!(plugin.trim_end().ends_with(" ok"), "Kubernetes needs this plugin: {plugin}");
    for runtime in RUNTIMES {
        check_containerd(runtime);
    }
    host("ip link delete veth0; ip netns delete pod");
    assert_nothing_is_left();
}

fn ctr(line: &str, script: &str) -> Command {
    command("ctr", line, script)
}

fn check_containerd(runtime: &str) {
    let program = host(&format!("PATH=/usr/local/bin:/usr/sbin; command -v {runtime}"));
    let run = |flags: &str, name: &str, script: &str| {
        ctr(&format!("run --runc-binary {program} {flags} localhost/image:1 {name}"), script)
    };
    check_streams(run(
        "--rm --memory-limit 134217728 --mount type=bind,src=$PWD/volume,dst=/v,options=rbind",
        "streams",
        USE_STREAMS,
    ));
    let volumes = ["srv", "mnt"]
        .map(|at| format!("--mount type=bind,src=$PWD/volume,dst=/{at}/data,options=rbind"));
    // This profile is Docker's default too.
    let flags = format!(
        "-d --seccomp --with-ns network:/run/netns/pod --log-uri file://$PWD/{runtime}.log"
    );
    let log = || fs::read_to_string(format!("{runtime}.log")).unwrap();
    run(&format!("{flags} {}", volumes.join(" ")), "server", SERVER).ok();
    eventually("the server runs", || log() == "ready\n");
    assert_overlay_storage();
    let data = noise(100_000);
    assert!(exchange(&TcpStream::connect("10.9.0.2:80").unwrap(), &data) == data);
    check_copy_ups(ctr("task exec --exec-id changes server", CAUSE_COPY_UPS));
    let script = format!("cat; {PROBE_SECCOMP}; ping -c 1 10.8.0.1 > /dev/null && exit 4");
    let output = ctr("task exec --exec-id piped server", &script).feed(b"input\n");
    assert_eq!((text(&output.stdout), output.status.code()), ("input\ndenied\n", Some(4)));
    check_terminal(runtime, &ctr("task exec -t --exec-id typed server", AT_A_TERMINAL));
    if runtime != "runc" {
        run("--rm --with-ns network:/run/netns/pod", "second", "true")
            .fails(1, &["only one container"]);
    }
    for verb in ["pause", "resume", "kill"] {
        ctr(&format!("task {verb} server"), "").ok();
    }
    eventually("it has stopped", || ctr("task list", "").ok().contains("STOPPED"));
    let deleted = ctr("task delete server", "").feed(b"");
    assert!(text(&deleted.stderr).contains("exit code 9"), "{deleted:?}");
    ctr("container delete server", "").ok();
    assert_eq!(log(), "ready\nleaving\n");
    host("busybox ping -c 1 10.9.0.2");
    check_terminal(runtime, &run("--rm -t", "typed", AT_A_TERMINAL));
}
