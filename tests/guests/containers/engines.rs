//! podman, Docker and containerd, with their default storage and the manual's own settings. Each has an
//! emulated host to itself. Outside `make test`, the same steps run under runc first, as the reference.

use std::net::TcpStream;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use ringlet_test_driver::daemon::{Daemon, eventually};
use serde_json::json;

use super::bundle::{RINGLET_OCI, enable_modules, make_root, read, script_args};
use crate::support::*;
use crate::terminal::Terminal;

crate::scenarios! {
    podman_runs_containers {
        kernels: [Ringlet], rings: [Packed], host: Private, long: Long, seconds: 80,
    }
    rootless_podman_runs_containers {
        kernels: [Ringlet], rings: [Packed], host: Private, quick: [], rest: Exotic, seconds: 120,
    }
    docker_runs_containers {
        kernels: [Ringlet], rings: [Packed], host: Private, quick: [], rest: Exotic, seconds: 150,
    }
    docker_runs_containers_through_the_shim {
        kernels: [Ringlet], rings: [Packed], host: Private, quick: [], rest: Exotic, seconds: 100,
    }
    containerd_runs_containers {
        kernels: [Ringlet], rings: [Packed], host: Private, quick: [], rest: Exotic, seconds: 120,
    }
}

const SH: Script = Script::new(include_str!("engines.sh"));
const MANUAL: &str = include_str!("../../../docs/containers.md");
/// Where `tests/fetch-engines` unpacks the Debian packages that are not installed.
const UNPACKED: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/../peers/engines");
/// Where `tests/fetch-docker` unpacks a Docker that can use any shim.
const NEWER_DOCKER: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/../peers/docker");

pub(super) const RUNC: &str = "runc";
pub(super) const RINGLET: &str = "ringlet-oci";
const SHIM: &str = env!("CARGO_BIN_EXE_containerd-shim-ringlet-v2");
const CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";
const SECCOMP: &[(&str, &str)] = &[("allowed_personality", "yes"), ("denied_personality", "no")];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Engine {
    Podman,
    RootlessPodman,
    Docker,
    Containerd,
}

impl Engine {
    /// The engine's client, with the words of `line`.
    pub(super) fn command(self, line: &str) -> Command {
        let client = match self {
            Self::Podman => "podman",
            Self::RootlessPodman => {
                "setpriv --reuid=1000 --regid=1000 --clear-groups env -i HOME=/var/lib/tester \
                DBUS_SESSION_BUS_ADDRESS=unix:path=/run/user/1000/bus \
                XDG_RUNTIME_DIR=/run/user/1000 PATH=/usr/local/bin:/usr/bin:/usr/sbin \
                podman --log-level error"
            }
            Self::Docker => "./docker --config docker-config --host unix:///run/docker.sock",
            Self::Containerd => "ctr",
        };
        eprintln!("{line}");
        let line = line.replace("$PWD", env::current_dir().unwrap().to_str().unwrap());
        let mut words = client.split_whitespace().chain(line.split_whitespace());
        let mut command = piped(words.next().unwrap());
        command.args(words);
        command
    }

    /// The same, followed by the arguments that run a function of `engines.sh` in the container.
    pub(super) fn script(self, line: &str, function: &str) -> Command {
        let mut command = self.command(line);
        command.args(script_args(function));
        command
    }
}

fn prepare_host(guest: &Guest) {
    make_root(SH);
    in_memory(RINGLET_OCI);
    kernel_in_memory(guest);
    enable_modules();
    host(&SH.call(&format!("prepare_host '{}'", guest.kernel.display())));
}

/// Writes the manual's text for the file `settings` to that file. It comes after the words `section`.
fn follow_manual(section: &str, settings: &str) {
    let (_, rest) = MANUAL.split_once(section).unwrap();
    let (_, rest) = rest.split_once(&format!("`{settings}`")).unwrap();
    let code_block = rest.split("```").nth(1).unwrap();
    let (_language, text) = code_block.split_once('\n').unwrap();
    fs::create_dir_all(Path::new(settings).parent().unwrap()).unwrap();
    fs::write(settings, text).unwrap();
}

fn copy_unpacked(programs: &[&str]) {
    for program in programs {
        let path = format!("{UNPACKED}/usr/{program}");
        assert!(
            Path::new(&path).exists(),
            "{path} is missing; run `tests/fetch-engines {UNPACKED}`"
        );
        in_memory(&path);
    }
}

fn start_containerd(variables: &[(&str, &str)]) -> Daemon {
    let mut containerd = Command::new("containerd");
    containerd.args(["--log-level", "warn"]).envs(variables.iter().copied());
    Daemon::start(containerd, CONTAINERD_SOCKET)
}

fn check_streams(mut run: Command) {
    let input = noise(300_000);
    let output = run.feed(&input);
    assert_eq!((text(&output.stderr), output.status.code()), ("given\n", Some(3)));
    assert!(output.stdout == input && fs::read("volume/made").unwrap() == input);
    fs::remove_file("volume/made").unwrap();
}

fn check_terminal(runtime: &str, command: &Command) {
    // runc is no reference here, since its process may read the size before the engine has set it.
    if runtime == RUNC {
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
    exec.values().assert(&[("cwd", "/app")]);
    assert_eq!(read("volume/late"), "one\ntwo\n");
    fs::remove_file("volume/late").unwrap();
}

pub(super) fn check_echo_server(address: &str) {
    let data = noise(100_000);
    assert!(exchange(&TcpStream::connect(address).unwrap(), &data) == data);
}

/// Runs a probe that reads its input and exits with status 4.
fn probe(mut exec: Command) -> Values {
    let output = exec.feed(b"piped");
    assert_eq!(output.status.code(), Some(4), "{output:?}");
    let values = Values::parse(text(&output.stdout));
    values.assert(&[("input", "piped")]);
    values.assert(SECCOMP);
    values
}

/// overlayfs is each engine's default storage for root. Debian's rootless podman copies the image.
fn assert_overlay_storage() {
    host("grep -qE '/(merged|rootfs) overlay ' /proc/[0-9]*/mounts 2> /dev/null");
}

pub(super) fn assert_nothing_is_left() {
    let mut previous = String::new();
    eventually("all is cleaned up", || {
        let leftovers = host(&SH.call("list_leftovers"));
        if leftovers != previous {
            eprintln!("left: {leftovers}");
        }
        previous = leftovers;
        previous.is_empty()
    });
}

pub(super) fn prepare_podman(guest: &Guest) {
    prepare_host(guest);
    follow_manual("## podman", "/etc/containers/containers.conf");
    host(&SH.call("configure_podman_without_systemd"));
}

pub(super) fn import_image(engine: Engine) {
    let output = engine.command("import layer.tar image").feed(b"");
    assert!(output.status.success(), "{output:?}");
}

fn podman_runs_containers(guest: &Guest) {
    let podman = Engine::Podman;
    prepare_podman(guest);
    import_image(podman);
    for runtime in if guest.long { &[RUNC, RINGLET][..] } else { &[RINGLET] } {
        check_restricted_run(podman, runtime);
        check_server(podman, runtime);
        if guest.long {
            let run = format!("run --runtime {runtime} --rm -it --network none image");
            check_terminal(runtime, &podman.script(&run, "use_terminal"));
        }
    }
    assert_nothing_is_left();
}

/// As on a desktop, the user's own systemd makes the cgroups. Returns that systemd.
pub(super) fn prepare_rootless_podman_with_systemd(guest: &Guest) -> Daemon {
    copy_unpacked(&["bin/newuidmap", "bin/newgidmap", "bin/slirp4netns"]);
    prepare_podman(guest);
    host(&SH.call("prepare_rootless_user"));
    let mut systemd = Command::new("sh");
    systemd.args(["-ec", &SH.call("run_user_systemd")]);
    let systemd = Daemon::start(systemd, "/run/user/1000/bus");
    import_image(Engine::RootlessPodman);
    systemd
}

pub(super) fn prepare_rootless_podman(guest: &Guest) {
    copy_unpacked(&["bin/newuidmap", "bin/newgidmap", "bin/slirp4netns"]);
    prepare_podman(guest);
    host(&SH.call("prepare_rootless_user"));
    import_image(Engine::RootlessPodman);
}

fn rootless_podman_runs_containers(guest: &Guest) {
    prepare_rootless_podman(guest);
    for runtime in [RUNC, RINGLET] {
        check_restricted_run(Engine::RootlessPodman, runtime);
        check_server(Engine::RootlessPodman, runtime);
    }
    assert_nothing_is_left();
}

/// Returns dockerd and containerd.
pub(super) fn start_docker(guest: &Guest) -> [Daemon; 2] {
    copy_unpacked(&["bin/docker", "sbin/dockerd", "sbin/docker-proxy"]);
    prepare_host(guest);
    follow_manual("### Older versions", "/etc/docker/daemon.json");
    start_dockerd(start_containerd(&[]))
}

fn start_dockerd(containerd: Daemon) -> [Daemon; 2] {
    host("install docker-proxy /usr/local/bin");
    let mut dockerd = Command::new("./dockerd");
    dockerd.args(["--log-level", "warn", "--containerd", CONTAINERD_SOCKET]);
    let dockerd = Daemon::start(dockerd, "/run/docker.sock");
    import_image(Engine::Docker);
    [dockerd, containerd]
}

fn docker_runs_containers(guest: &Guest) {
    let _daemons = start_docker(guest);
    for runtime in [RUNC, RINGLET] {
        check_restricted_run(Engine::Docker, runtime);
        check_server(Engine::Docker, runtime);
    }
    assert_nothing_is_left();
}

fn docker_runs_containers_through_the_shim(guest: &Guest) {
    let docker = Engine::Docker;
    for program in ["bin/docker", "sbin/dockerd", "sbin/docker-proxy"] {
        in_memory(&format!("{NEWER_DOCKER}/usr/{program}"));
    }
    prepare_host(guest);
    follow_manual("## Docker", "/etc/docker/daemon.json");
    let _daemons = start_dockerd(start_containerd_with_shim());
    for runtime in [RUNC, "ringlet"] {
        check_restricted_run(docker, runtime);
        check_server(docker, runtime);
        super::groups::check_limits(docker, runtime);
        check_stats(runtime);
    }
    assert_nothing_is_left();
}

/// The VM itself takes tens of MiB, and has many threads.
fn check_stats(runtime: &str) {
    let docker = Engine::Docker;
    let flags = "--network none --memory 64m --memory-swap -1";
    docker
        .script(&format!("run --runtime {runtime} -d --name user {flags} image"), "use_memory")
        .ok();
    eventually("the container is ready", || docker.command("logs user").ok() == "ready\n");
    let line = docker.command("stats --no-stream --format {{.PIDs}}/{{.MemUsage}} user").ok();
    let [processes, used, limit] = Vec::from_iter(line.split('/').map(str::trim))[..] else {
        panic!("{line}");
    };
    let used: f64 = used.trim_end_matches("MiB").parse().unwrap();
    assert!((processes, limit) == ("2", "64MiB") && (20.0..26.0).contains(&used), "{line}");
    docker.command("rm --force user").ok();
}

fn start_containerd_with_shim() -> Daemon {
    fs::copy(SHIM, "/usr/local/bin/containerd-shim-ringlet-v2").unwrap();
    start_containerd(&[("RINGLET_OCI_KERNEL", "/usr/local/share/ringlet/vmlinux")])
}

fn check_restricted_run(engine: Engine, runtime: &str) {
    let deny_mkdir = json!({ "names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO" });
    let profile = json!({ "defaultAction": "SCMP_ACT_ALLOW", "syscalls": [deny_mkdir] });
    fs::write("profile.json", profile.to_string()).unwrap();
    let flags = match engine {
        // Only podman fills a tmpfs with the image's files. Docker would warn that it can't limit swap.
        Engine::Docker => {
            "--memory 128m --memory-swap -1 --tmpfs /srv -v $PWD/root/srv/old:/srv/old"
        }
        // Without systemd, nobody delegates a cgroup to the user.
        Engine::RootlessPodman => "--tmpfs /srv",
        _ => "--memory 128m --tmpfs /srv",
    };
    let run = format!(
        "run --runtime {runtime} --rm -i --network none --read-only {flags} -v $PWD/volume:/v \
        -v /dev/null:/v/.env --security-opt seccomp=profile.json image"
    );
    check_streams(engine.script(&run, "use_streams_if_restricted"));
}

fn check_server(engine: Engine, runtime: &str) {
    let is_rootless = engine == Engine::RootlessPodman;
    let flags = if is_rootless { "" } else { "--cpus 1" };
    let run = format!(
        "run --runtime {runtime} -d --name server --hostname box -w /app --tmpfs /scratch:mode=1777 \
        -v $PWD/volume:/srv/data -v $PWD/volume:/mnt/data {flags} -p 127.0.0.1:8080:80 image"
    );
    engine.script(&run, "serve").ok();
    eventually("the server runs", || engine.command("logs server").ok() == "ready\n");
    if !is_rootless {
        assert_overlay_storage();
    }
    check_echo_server("127.0.0.1:8080");
    check_copy_ups(engine.script("exec server", "cause_copy_ups"));

    fs::write("app.conf", "copied\n").unwrap();
    engine.command("cp app.conf server:/srv/app.conf").ok();
    probe(engine.script("exec -i -u user server", "probe_as_user")).assert(&[
        ("copied_in", "copied"),
        ("hostname", "box"),
        ("uid", "1000"),
    ]);
    engine.command("cp server:/tmp/made made").ok();
    assert_eq!(read("made"), "made\n");
    assert_eq!(read("/srv/app.conf"), "host\n");
    fs::remove_file("made").unwrap();
    // Docker copies from its own mount of the container's storage, and sees no tmpfs under any runtime.
    if engine != Engine::Docker {
        check_tmpfs_copies(engine, runtime);
    }
    check_top(engine);

    check_terminal(runtime, &engine.script("exec -it server", "use_terminal"));
    engine.command("stop --time 100 server").ok();
    assert_eq!(engine.command("inspect --format {{.State.ExitCode}} server").ok(), "9\n");
    assert_eq!(engine.command("logs server").ok(), "ready\nleaving\n");
    engine.command("rm server").ok();
}

fn check_tmpfs_copies(podman: Engine, runtime: &str) {
    let mut copy_out = podman.command(&format!("cp server:/scratch scratch-{runtime}"));
    let mut copy_in = podman.command("cp app.conf server:/scratch/app.conf");
    if runtime == RUNC {
        copy_out.ok();
        copy_in.ok();
        assert_eq!(read("scratch-runc/made"), "made\n");
    } else {
        copy_out.fails(125, &["use-exec-and-tar"]);
        copy_in.fails(125, &["read-only file system"]);
    }
}

fn check_top(engine: Engine) {
    let table = engine.command("top server").ok();
    let init = table.lines().nth(1).unwrap_or_default();
    assert!(init.contains("sh -e /test.sh serve"), "{table}");
    let child = table.lines().find(|line| line.contains("nc -ll -p 80")).expect(&table);
    if engine != Engine::Docker {
        assert_eq!(child.split_whitespace().nth(2), Some("1"), "the parent, in {table}");
        // Docker shows the host's PIDs, and podman the container's.
        let columns = Vec::from_iter(init.split_whitespace());
        let user = columns[0];
        let pid = columns[1];
        let parent = columns[2];
        let terminal = columns[5];
        assert_eq!([user, pid, parent, terminal], ["0", "1", "0", "?"], "{table}");
    }
    for host_program in ["conmon", "podman", "docker", "containerd", "ringlet", "guests"] {
        assert!(!table.contains(host_program), "{table}");
    }
}

fn containerd_runs_containers(guest: &Guest) {
    let ctr = Engine::Containerd;
    prepare_host(guest);
    host(&SH.call("make_image_archive; make_pod_network"));
    let _containerd = start_containerd_with_shim();
    ctr.command("image import image.tar").ok();
    check_containerd(RUNC, "--runc-binary /usr/sbin/runc");
    check_containerd(RINGLET, "--runc-binary /usr/local/bin/ringlet-oci");
    check_containerd("shim", "--runtime io.containerd.ringlet.v2");
    host("ip link delete veth0; ip netns delete pod");
    assert_nothing_is_left();
}

fn check_containerd(runtime: &str, runtime_flag: &str) {
    let ctr = Engine::Containerd;
    let run = |flags: &str, name: &str, function: &str| {
        ctr.script(&format!("run {runtime_flag} {flags} localhost/image:1 {name}"), function)
    };
    let volume = |target| format!("--mount type=bind,src=$PWD/volume,dst={target},options=rbind");
    let flags = format!("--rm --memory-limit 134217728 {}", volume("/v"));
    check_streams(run(&flags, "streams", "use_streams"));

    let log = format!("{runtime}.log");
    let flags = format!(
        "-d --seccomp --with-ns network:/run/netns/pod --log-uri file://$PWD/{log} --cwd /app {} {}",
        volume("/srv/data"),
        volume("/mnt/data"),
    );
    run(&flags, "server", "serve").ok();
    eventually("the server runs", || read(&log) == "ready\n");
    assert_overlay_storage();
    check_echo_server("10.9.0.2:80");
    check_copy_ups(ctr.script("task exec --exec-id changes server", "cause_copy_ups"));
    probe(ctr.script("task exec --exec-id piped server", "probe_network"))
        .assert(&[("reach_through_gateway", "yes")]);
    check_terminal(runtime, &ctr.script("task exec -t --exec-id typed server", "use_terminal"));
    let mut second = run("--rm --with-ns network:/run/netns/pod", "second", "ask_neighbour");
    second.values().assert(&[("answer", "hello")]);

    for operation in ["pause", "resume", "kill"] {
        ctr.command(&format!("task {operation} server")).ok();
    }
    eventually("the server has stopped", || ctr.command("task list").ok().contains("STOPPED"));
    let deleted = ctr.command("task delete server").feed(b"");
    assert!(text(&deleted.stderr).contains("exit code 9"), "{deleted:?}");
    ctr.command("container delete server").ok();
    assert_eq!(read(&log), "ready\nleaving\n");
    // The namespace's own interface answers again.
    host("busybox ping -c 1 10.9.0.2");
    check_terminal(runtime, &run("--rm -t", "typed", "use_terminal"));
}
