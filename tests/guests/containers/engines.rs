//! podman and containerd, each on an emulated host whose files for containers are all in memory.

use std::net::TcpStream;
use std::process::Command;
use std::{env, fs};

use ringlet_test_driver::daemon::{Daemon, eventually};

use super::{MAKE_ROOT, OCI};
use crate::support::*;
use crate::terminal::Terminal;

crate::scenarios! {
    EmulatedOnce: podman_runs_containers,
    EmulatedOnce: containerd_runs_containers,
}

const USE_STREAMS: &str = "tee /v/made; cat /v/given >&2; exit 3";
const SERVER: &str = "trap 'echo leaving; exit 9' TERM; nc -ll -p 80 -e /bin/busybox cat &
    until netstat -ltn | grep -q :80; do sleep 0.1; done; echo ready; wait";
const AT_A_TERMINAL: &str = r#"echo ready; read -r line; echo "got $line $(stty size)"; exit 5"#;

/// Copies the engine's `programs` to where they start soon, and makes `root`.
fn prepare(guest: &Guest, programs: &str) {
    let distribution = ringlet::kernel::distribution().unwrap();
    let modules = distribution.ancestors().nth(2).unwrap().display();
    write_script("modprobe", "#!/bin/sh\nexec /sbin/modprobe -d /run/modules \"$@\"");
    in_memory(OCI);
    in_memory(guest.kernel.to_str().unwrap());
    host(&format!(
        "{MAKE_ROOT}; mkdir volume programs; echo given > volume/given; echo $PWD/modprobe > /proc/sys/kernel/modprobe
        for it in {programs}; do cp $it programs; mount --bind programs/${{it##*/}} $it; done
        mount -t tmpfs none /run; mkdir /run/modules; mount --bind -o ro '{modules}' /run/modules
        for it in /tmp /var/lib /var/tmp /var/cache /opt; do mount -t tmpfs none $it; done
        mount -t cgroup2 none /sys/fs/cgroup"
    ));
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
}

fn check_terminal(command: &Command) {
    let mut terminal = Terminal::new();
    let job = terminal.job(command).spawn().unwrap();
    assert_eq!(terminal.expect("\n").trim_end(), "ready");
    terminal.type_in("typo\x15hello\r");
    assert_eq!(terminal.expect("got").matches("hello").count(), 1, "one echo");
    assert_eq!(terminal.expect("\n").trim_end(), " hello 24 80");
    terminal.finish(job, 5);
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

fn podman_runs_containers(guest: &Guest) {
    prepare(guest, "/usr/bin/podman /usr/lib/podman/netavark");
    let here = env::current_dir().unwrap().display().to_string();
    let settings = format!(
        r#"[engine]
        runtime = "ringlet-oci"
        runtime_supports_json = ["ringlet-oci"]
        cgroup_manager = "cgroupfs"
        events_logger = "file"
        env = ["RINGLET_OCI_KERNEL={here}/vmlinux"]
        [engine.runtimes]
        ringlet-oci = ["{here}/ringlet-oci"]
        [containers]
        log_driver = "k8s-file"
        [network]
        network_backend = "netavark"
        network_config_dir = "{here}/networks""#
    );
    fs::write("containers.conf", settings).unwrap();
    host(
        "mount --bind containers.conf /usr/share/containers/containers.conf; tar -C root -cf image.tar .",
    );
    let podman = |line: &str, script: &str| command("podman", line, script);
    assert!(podman("import --quiet image.tar image", "").feed(b"").status.success());

    check_streams(podman(
        "run --rm -i --network none --memory 128m -v $PWD/volume:/v image",
        USE_STREAMS,
    ));
    podman("run -d --name server --hostname box --cpus 1 -p 127.0.0.1:8080:80 image", SERVER).ok();
    eventually("the server runs", || podman("logs server", "").ok() == "ready\n");
    let data = noise(100_000);
    assert!(exchange(&TcpStream::connect("127.0.0.1:8080").unwrap(), &data) == data);
    let output = podman("exec -i -u user server", "cat; hostname; id -u; exit 4").feed(b"input\n");
    assert_eq!((text(&output.stdout), output.status.code()), ("input\nbox\n1000\n", Some(4)));
    check_terminal(&podman("exec -it server", AT_A_TERMINAL));
    podman("stop --time 100 server", "").ok();
    assert_eq!(podman("inspect --format {{.State.ExitCode}} server", "").ok(), "9\n");
    assert_eq!(podman("logs server", "").ok(), "ready\nleaving\n");
    podman("rm server", "").ok();
    check_terminal(&podman("run --rm -it --network none image", AT_A_TERMINAL));
    assert_nothing_is_left();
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
    prepare(guest, "/usr/bin/ctr /usr/bin/containerd-shim-runc-v2");
    host(&format!("{MAKE_IMAGE}; {MAKE_NETWORK}"));
    let unused =
        ["grpc.v1.cri", "snapshotter.v1.aufs", "snapshotter.v1.btrfs", "snapshotter.v1.zfs"];
    let settings = format!(
        "version = 2\ndisabled_plugins = {:?}",
        unused.map(|it| format!("io.containerd.{it}"))
    );
    fs::write("containerd.toml", settings).unwrap();
    let mut containerd = Command::new("containerd");
    containerd.args(["--config", "containerd.toml", "--log-level", "warn"]);
    containerd.env("RINGLET_OCI_KERNEL", std::path::absolute("vmlinux").unwrap());
    let _containerd = Daemon::start(containerd, "/run/containerd/containerd.sock");
    let ctr = |line: &str, script: &str| command("ctr", line, script);
    let run = |flags: &str, name: &str, script: &str| {
        ctr(&format!("run --runc-binary $PWD/ringlet-oci {flags} localhost/image:1 {name}"), script)
    };
    ctr("image import image.tar", "").ok();

    check_streams(run(
        "--rm --memory-limit 134217728 --mount type=bind,src=$PWD/volume,dst=/v,options=rbind",
        "streams",
        USE_STREAMS,
    ));
    run("-d --with-ns network:/run/netns/pod --log-uri file://$PWD/log", "server", SERVER).ok();
    eventually("the server runs", || fs::read_to_string("log").unwrap() == "ready\n");
    let data = noise(100_000);
    assert!(exchange(&TcpStream::connect("10.9.0.2:80").unwrap(), &data) == data);
    let script = "cat; ping -c 1 10.8.0.1 > /dev/null && exit 4";
    let output = ctr("task exec --exec-id piped server", script).feed(b"input");
    assert_eq!((text(&output.stdout), output.status.code()), ("input", Some(4)));
    check_terminal(&ctr("task exec -t --exec-id typed server", AT_A_TERMINAL));
    run("--rm --with-ns network:/run/netns/pod", "second", "true")
        .fails(1, &["only one container"]);
    for verb in ["pause", "resume", "kill"] {
        ctr(&format!("task {verb} server"), "").ok();
    }
    eventually("it has stopped", || ctr("task list", "").ok().contains("STOPPED"));
    let deleted = ctr("task delete server", "").feed(b"");
    assert!(text(&deleted.stderr).contains("exit code 9"), "{deleted:?}");
    ctr("container delete server", "").ok();
    assert_eq!(fs::read_to_string("log").unwrap(), "ready\nleaving\n");
    host("busybox ping -c 1 10.9.0.2; ip link delete veth0; ip netns delete pod");
    check_terminal(&run("--rm -t", "typed", AT_A_TERMINAL));
    assert_nothing_is_left();
}
