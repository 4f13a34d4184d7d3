//! An ordinary pod from its start to its removal, and what its containers have in common.

use std::fs;
use std::io::ErrorKind;
use std::net::TcpStream;

use ringlet_test_cri::volumes::writable;
use ringlet_test_cri::{Container, Handler, Limits, Node, Pod, wait_for};

use super::{Plan, STOPPED, assert_runs, check_echo_server, exec, run_to_end, start_ready, values};
use crate::support::*;

pub fn a_pods_containers_work_together(guest: &Guest) {
    let mut plan = Plan::new(include_str!("sharing.sh"));
    if !guest.long {
        plan.handlers = &[Handler::Ringlet];
    }
    plan.run(guest, &[check_pod]);
}

fn check_pod(_: &mut Node, handler: Handler) {
    let mut pod = Pod::with_limits(handler, "web", 2, Limits { memory_mib: 64, cpus: Some(1) });
    let sysctls = &mut pod.config.linux.sysctls;
    sysctls.insert("net.ipv4.tcp_keepalive_time".into(), "77".into());
    sysctls.insert("kernel.shm_rmid_forced".into(), "1".into());
    let volumes = [
        writable(&pod.volumes.empty_dir("disk"), "/disk"),
        writable(&pod.volumes.memory_dir("memory"), "/memory"),
    ];
    pod.run();
    let with_volumes = |name, function| {
        let mut config = pod.container(name, function);
        config.mounts.extend(volumes.clone());
        config
    };

    run_to_end(&pod, with_volumes("init", "prepare")).assert(&[("hostname", "web")]);
    let server_config = with_volumes("server", "serve");
    let mut mounts = server_config.mounts.iter();
    let last_words = mounts.find(|mount| mount.container_path == "/dev/termination-log").cloned();
    let server = start_ready(&pod, server_config);
    let client = start_ready(&pod, with_volumes("client", "idle"));
    check_surroundings(&server, &client);
    check_network(&pod);

    let failed = client.exec("fail");
    assert_eq!((text(&failed.stdout), text(&failed.stderr)), ("output\n", "error\n"));
    assert_eq!(failed.exit_code, 4);

    assert_eq!(server.stop(), STOPPED);
    assert_eq!(server.output("stdout"), "ready\nleaving\n");
    assert_eq!(server.output("stderr"), "starting\n");
    assert_eq!(fs::read_to_string(last_words.unwrap().host_path).unwrap(), "served\n");
    assert_runs(&client);
    pod.remove();
}

fn check_surroundings(server: &Container, client: &Container) {
    let [of_server, of_client] = [server, client].map(|container| values(container, "look_around"));
    for seen in [&of_server, &of_client] {
        seen.assert(&[
            ("hostname", "web"),
            ("network_sysctl", "77"),
            ("ipc_sysctl", "1"),
            ("from_init", "on disk\nin memory"),
            ("shm", "from the server"),
            ("page", "in memory"),
            ("token", "secret"),
            ("hosts", "127.0.0.1 localhost"),
            ("name_server", "nameserver 10.96.0.10"),
            ("variable", "10.96.0.1"),
        ]);
    }
    of_server.assert(&[("init", "sh -e /test.sh serve"), ("sees_httpd", "yes")]);
    of_client.assert(&[("init", "sh -e /test.sh idle"), ("sees_httpd", "no")]);
    for namespace in ["ipc", "net"] {
        assert_eq!(of_server[namespace], of_client[namespace]);
    }
    assert_ne!(of_server["pid"], of_client["pid"]);

    // The message goes through a Unix socket on the disk, and comes back through System V memory.
    exec(client, "log_through_socket greetings");
    wait_for(|| match exec(client, "logread") {
        log if log.contains("greetings") => Ok(()),
        log => Err(format!("the server has logged only {log:?}")),
    });
}

fn check_network(pod: &Pod) {
    check_echo_server(pod);
    // The web server listens on 127.0.0.1 alone.
    let refusal = TcpStream::connect((pod.status().network.ip, 8080)).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
    let mut forwarded = pod.forward_port(8080);
    forwarded.send("GET /note HTTP/1.0\r\n\r\n");
    assert!(forwarded.expect("\r\n\r\n").contains("200 OK"));
    assert_eq!(forwarded.expect("\n"), "in memory\n");
}
