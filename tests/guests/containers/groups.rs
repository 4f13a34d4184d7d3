//! Containers that work together under Docker and podman, and what these engines report of a container.
//! Outside `make test`, the same steps run under runc first, as the reference.

use std::net::UdpSocket;
use std::thread;

use ringlet_test_driver::daemon::eventually;

use super::bundle::read;
use super::engines::*;
use crate::support::*;

crate::scenarios! {
    docker_containers_find_each_other_by_name {
        kernels: [Ringlet], rings: [Packed], host: Private, long: Long, seconds: 90,
    }
    podman_runs_pods {
        kernels: [Ringlet], rings: [Packed], host: Private, quick: [], rest: Exotic, seconds: 200,
    }
    rootless_podman_runs_pods {
        kernels: [Ringlet], rings: [Packed], host: Private, quick: [], rest: Exotic, seconds: 200,
    }
    rootless_podman_has_limits_through_systemd {
        kernels: [Ringlet], rings: [Packed], host: Private, quick: [], rest: Exotic, seconds: 150,
    }
}

/// With cgroupfs, podman 4.3 denies all devices in a cgroup that it makes for a pod, even /dev/null.
const FOR_CGROUPFS: &str = "--share-parent=false";

fn wait_until_ready(engine: Engine, name: &str) {
    eventually("the server runs", || engine.command(&format!("logs {name}")).ok() == "ready\n");
}

fn docker_containers_find_each_other_by_name(guest: &Guest) {
    let docker = Engine::Docker;
    let _daemons = start_docker(guest);
    docker.command("network create first").ok();
    for runtime in if guest.long { &[RUNC, RINGLET][..] } else { &[RINGLET] } {
        let run = format!("run --runtime {runtime} --network first");
        docker.script(&format!("{run} -d --name server image"), "serve").ok();
        wait_until_ready(docker, "server");
        let client = docker.script(&format!("{run} --rm image"), "ask_server").values();
        client.assert(&[("answer", "hello")]);
        if guest.long {
            check_later_network(&run);
            check_outside_names(&run);
            check_limits(docker, runtime);
        }
        docker.command("rm --force server").ok();
    }
    docker.command("network rm first").ok();
    assert_nothing_is_left();
}

/// The client begins on the default bridge, which has no DNS server.
fn check_later_network(run: &str) {
    let docker = Engine::Docker;
    let on_bridge = run.replace("first", "bridge");
    docker.script(&format!("{on_bridge} -d --name client image"), "serve").ok();
    docker.command("network connect first client").ok();
    let has_second = || docker.command("exec client busybox ip address").ok().contains("eth1");
    eventually("the client has a second interface", has_second);
    docker.script("exec client", "await_and_ask_server").values().assert(&[("answer", "hello")]);
    docker.command("network disconnect first client").ok();
    eventually("the interface has gone", || !has_second());
    docker.command("rm --force client").ok();
}

/// Docker's DNS server asks the one of `--dns` from within the container's network namespace.
fn check_outside_names(run: &str) {
    let docker = Engine::Docker;
    host("ip address replace 10.8.0.53/32 dev lo");
    let server = UdpSocket::bind("10.8.0.53:53").unwrap();
    let output = thread::scope(|scope| {
        scope.spawn(|| serve_names(&server));
        let mut look_up =
            docker.script(&format!("{run} --rm --dns 10.8.0.53 image"), "look_up_outside");
        let output = look_up.feed(b"");
        server.send_to(b"", server.local_addr().unwrap()).unwrap();
        output
    });
    assert!(text(&output.stdout).contains("10.1.2.3"), "{output:?}");
}

/// Gives every name the address 10.1.2.3, until an empty datagram comes.
fn serve_names(socket: &UdpSocket) {
    let mut query = [0; 512];
    while let (len @ 1.., client) = socket.recv_from(&mut query).unwrap() {
        let flags_and_counts = [0x81, 0x80, 0, 1, 0, 1, 0, 0, 0, 0];
        let record = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4, 10, 1, 2, 3];
        let reply = [&query[..2], &flags_and_counts, &query[12..len], &record].concat();
        socket.send_to(&reply, client).unwrap();
    }
}

pub(super) fn check_limits(engine: Engine, runtime: &str) {
    let run = format!("run --runtime {runtime} --network none --memory 64m --memory-swap -1");
    engine
        .script(&format!("{run} -d --name limited --shm-size 5m image"), "announce_and_idle")
        .ok();
    engine.command("update --memory 48m --memory-swap -1 --cpus 0.5 limited").ok();
    engine.script("exec limited", "report_limits").values().assert(&[
        ("memory.max", "50331648"),
        ("cpu.max", "50000 100000"),
        ("shm", "5120"),
    ]);
    engine.command("rm --force limited").ok();

    engine.script(&format!("{run} --name greedy image"), "exhaust_memory").fails(137, &[]);
    // Debian 12's podman misses an OOM kill under runc too.
    if engine == Engine::Docker {
        assert_eq!(engine.command("inspect --format {{.State.OOMKilled}} greedy").ok(), "true\n");
    }
    engine.command("rm greedy").ok();
}

fn podman_runs_pods(guest: &Guest) {
    prepare_podman(guest);
    import_image(Engine::Podman);
    for runtime in [RUNC, RINGLET] {
        check_pod(Engine::Podman, runtime, FOR_CGROUPFS);
        check_limits(Engine::Podman, runtime);
    }
    assert_nothing_is_left();
}

fn rootless_podman_runs_pods(guest: &Guest) {
    prepare_rootless_podman(guest);
    for runtime in [RUNC, RINGLET] {
        check_pod(Engine::RootlessPodman, runtime, FOR_CGROUPFS);
    }
    assert_nothing_is_left();
}

fn rootless_podman_has_limits_through_systemd(guest: &Guest) {
    let podman = Engine::RootlessPodman;
    let _systemd = prepare_rootless_podman_with_systemd(guest);
    assert_eq!(podman.command("info --format {{.Host.CgroupManager}}").ok(), "systemd\n");
    for runtime in [RUNC, RINGLET] {
        check_limits(podman, runtime);
        check_pod(podman, runtime, "");
    }
    assert_nothing_is_left();
}

fn check_pod(podman: Engine, runtime: &str, pod_flags: &str) {
    let command = |line: &str| podman.command(&format!("--runtime {runtime} {line}"));
    let run = |flags: &str, function| {
        podman.script(&format!("--runtime {runtime} run --pod group {flags} image"), function)
    };
    let infra = format!("--infra-image image --infra-command /pause {pod_flags}");
    command(&format!("pod create --name group -p 127.0.0.1:8080:80 {infra}")).ok();
    run("-d --name server -v $PWD/volume:/v", "serve_in_pod").ok();
    wait_until_ready(podman, "server");
    check_echo_server("127.0.0.1:8080");
    let expected =
        [("answer", "hello"), ("hostname", "group"), ("shm", "shared"), ("sees_server", "no")];
    run("--rm -v $PWD/volume:/v", "probe_pod").values().assert(&expected);

    command("restart --time 100 server").ok();
    eventually("the server runs again", || {
        command("logs server").ok() == "ready\nleaving\nready\n"
    });
    run("--rm -v $PWD/volume:/v", "probe_pod").values().assert(&expected);

    // This stops the infra container and the server at the same time, and the server takes longer.
    command("pod stop --time 100 group").ok();
    assert_eq!(command("inspect --format {{.State.ExitCode}} server").ok(), "9\n");
    assert_eq!(read("volume/last-words"), "saved\n");
    command("pod rm group").ok();
    host("rm volume/last-words");
}
