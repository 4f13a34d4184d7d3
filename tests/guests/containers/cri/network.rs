//! A pod with `hostNetwork: true`.

use ringlet_test_cri::messages::NamespaceMode;
use ringlet_test_cri::{Handler, Node, Pod};

use super::{Plan, STOPPED, check_echo_server, exec, run_pod, start_ready};
use crate::support::*;

const DESCRIBE_NETWORK: &str = "ls /sys/class/net; ip -4 -o address; ip route";

pub fn a_pod_on_the_hosts_network_leaves_it_working(guest: &Guest) {
    Plan::new("").run(guest, &[check_host_network]);
}

fn check_host_network(_: &mut Node, handler: Handler) {
    // An ordinary pod stands for the rest of the world, behind the host's default route.
    let world = run_pod(Handler::Runc, 1);
    start_ready(&world, world.container("server", "serve_echo"));
    let gateway = world.status().network.ip;
    host(&format!("ip route replace default via {gateway}"));
    let before = host(DESCRIBE_NETWORK);

    let mut pod = Pod::new(handler, "agent", 2);
    pod.config.hostname.clear();
    pod.config.linux.security_context.namespace_options.set_network(NamespaceMode::Node);
    pod.run();
    let server = start_ready(&pod, pod.container("server", "serve_echo"));
    let client = start_ready(&pod, pod.container("client", "idle"));
    assert_eq!(exec(&client, "ask_echo_server 127.0.0.1"), "hello\n");
    assert_eq!(host(DESCRIBE_NETWORK), before);
    check_echo_server(&world);

    // Now only the world can answer.
    assert_eq!(server.stop(), STOPPED);
    assert_eq!(exec(&client, &format!("ask_echo_server {gateway}")), "hello\n");
    pod.remove();
    assert_eq!(host(DESCRIBE_NETWORK), before);
    check_echo_server(&world);
    world.remove();
}
