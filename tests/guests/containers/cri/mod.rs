//! Pods under containerd, driven through the CRI as the kubelet drives it. Outside `make test`, the same
//! steps with the same assertions run under runc first, as the reference.
//!
//! `RINGLET_TEST_HANDLER=runc` or `=ringlet` runs only that runtime.

mod failures;
mod network;
mod processes;
mod resources;
mod security;
mod sharing;
mod streams;
mod volumes;

use std::env;
use std::path::Path;

use failures::{a_killed_runtime_fails_its_pod, pods_outlive_containerd};
use network::a_pod_on_the_hosts_network_leaves_it_working;
use processes::containers_restart_and_share_processes;
use resources::each_container_has_its_own_usage_and_limits;
use ringlet_test_cri::messages::{ContainerConfig, ContainerState};
use ringlet_test_cri::{Container, Handler, Node, Pod, Setup};
use security::security_contexts_apply;
use sharing::a_pods_containers_work_together;
use streams::input_and_terminals_reach_containers;
use volumes::{a_block_volume_is_a_disk, updates_reach_config_maps, volumes_of_each_kind_work};

use crate::support::*;

crate::scenarios! {
    a_pods_containers_work_together {
        kernels: [Ringlet], rings: [Packed], host: Private, long: Long, seconds: 70,
    }
    containers_restart_and_share_processes {
        kernels: [Ringlet], rings: [Packed], host: Private, quick: [], rest: Exotic, seconds: 150,
    }
    volumes_of_each_kind_work {
        kernels: [Ringlet], rings: [Packed], host: Private, quick: [], rest: Exotic, seconds: 100,
    }
    updates_reach_config_maps {
        kernels: [Ringlet], rings: [Packed], host: Private, quick: [], rest: Exotic, seconds: 70,
    }
    a_block_volume_is_a_disk {
        kernels: [Ringlet], rings: [Packed], host: Private, quick: [], rest: Exotic, seconds: 70,
    }
    security_contexts_apply {
        kernels: [Ringlet], rings: [Packed], host: Private, quick: [], rest: Exotic, seconds: 90,
    }
    input_and_terminals_reach_containers {
        kernels: [Ringlet], rings: [Packed], host: Private, quick: [], rest: Exotic, seconds: 90,
    }
    each_container_has_its_own_usage_and_limits {
        kernels: [Ringlet], rings: [Packed], host: Private, quick: [], rest: Exotic, seconds: 90,
    }
    a_pod_on_the_hosts_network_leaves_it_working {
        kernels: [Ringlet], rings: [Packed], host: Private, quick: [], rest: Exotic, seconds: 90,
    }
    pods_outlive_containerd {
        kernels: [Ringlet], rings: [Packed], host: Private, quick: [], rest: Exotic, seconds: 90,
    }
    a_killed_runtime_fails_its_pod {
        kernels: [Ringlet], rings: [Packed], host: Private, quick: [], rest: Exotic, seconds: 90,
    }
}

const SHIM: &str = env!("CARGO_BIN_EXE_containerd-shim-ringlet-v2");
/// The exit code of the script's `idle` after SIGTERM.
const STOPPED: i32 = 9;

type Check = fn(&mut Node, Handler);

/// A node, and what runs on it.
struct Plan {
    /// The functions that containers can run, besides those of `mod.sh`.
    script: &'static str,
    /// Programs that the image has besides BusyBox.
    image_programs: &'static [&'static str],
    handlers: &'static [Handler],
}

impl Plan {
    const fn new(script: &'static str) -> Self {
        Self { script, image_programs: &[], handlers: &[Handler::Runc, Handler::Ringlet] }
    }

    /// Runs each check under each handler. A check removes its pods, which must leave nothing behind.
    fn run(&self, guest: &Guest, checks: &[Check]) {
        let handlers = match env::var("RINGLET_TEST_HANDLER").as_deref() {
            Ok("runc") => &[Handler::Runc],
            Ok("ringlet") => &[Handler::Ringlet],
            Ok(name) => panic!("there is no handler {name}"),
            Err(_) => self.handlers,
        };
        let common = Script::new(include_str!("mod.sh"));
        let mut node = Node::start(&Setup {
            host_kernel: Some(&ringlet::kernel::distribution().unwrap()),
            guest_kernel: &guest.kernel,
            shim: Path::new(SHIM),
            script: &common.call(&format!("{}\n\"$@\"", self.script)),
            image_programs: self.image_programs,
        });
        for &handler in handlers {
            for check in checks {
                eprintln!("under {}", handler.name());
                check(&mut node, handler);
                node.assert_nothing_is_left();
            }
        }
    }
}

/// A running pod with room for that many containers.
#[track_caller]
fn run_pod(handler: Handler, containers: i64) -> Pod {
    let mut pod = Pod::new(handler, "box", containers);
    pod.run();
    pod
}

/// Starts a container, and waits until it says that it is ready.
#[track_caller]
fn start_ready(pod: &Pod, config: ContainerConfig) -> Container {
    let container = pod.start(config);
    container.expect_output("ready\n");
    container
}

/// Runs a container to its end, expecting success, and returns the values that it reports.
#[track_caller]
fn run_to_end(pod: &Pod, config: ContainerConfig) -> Values {
    let container = pod.start(config);
    assert_eq!(container.wait(), 0, "{}", container.describe());
    assert_eq!(container.output("stderr"), "");
    Values::parse(&container.output("stdout"))
}

/// Runs a command or a function in a container, expecting success and silence on standard error.
#[track_caller]
fn exec(container: &Container, line: &str) -> String {
    let reply = container.exec(line);
    let output = text(&reply.stdout);
    assert_eq!((reply.exit_code, text(&reply.stderr)), (0, ""), "{line}: {output}");
    output.into()
}

/// Like [`exec`], for a function that reports named values.
#[track_caller]
fn values(container: &Container, line: &str) -> Values {
    Values::parse(&exec(container, line))
}

#[track_caller]
fn assert_runs(container: &Container) {
    assert_eq!(container.status().state(), ContainerState::Running, "{}", container.describe());
}

/// Expects the script's `serve_echo` to answer at the pod's address.
#[track_caller]
fn check_echo_server(pod: &Pod) {
    let socket = std::net::TcpStream::connect((pod.status().network.ip, 80)).unwrap();
    let data = noise(100_000);
    assert!(exchange(&socket, &data) == data);
}
