//! A Kubernetes cluster of two nodes, which kubectl drives. Its pods run under Ringlet, or under runc as the
//! reference.
//!
//! The control plane runs on this machine, in the case's own network namespace. Each node is an emulated
//! host, set up with the files in `docs/kubernetes`. Logs stay in `target/tmp/cluster-RUNTIME`.

mod control_plane;
mod deployment;
mod kubectl;
mod logs;
mod node;
mod pod;

use std::fs::File;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use kubectl::kubectl;
use logs::Logs;
use node::{CgroupDriver, Node};

use crate::support::*;

crate::scenarios! {
    pods_run_under_runc {
        kernels: [Ringlet], rings: [Packed], host: Native, isolated: true, quick: [], rest: Cluster,
        seconds: 400,
    }
    pods_run_under_ringlet {
        kernels: [Ringlet], rings: [Packed], host: Native, isolated: true, quick: [], rest: Cluster,
        seconds: 400,
    }
}

const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
/// Where `tests/fetch-kubernetes` puts its files.
const FETCHED: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/../peers/kubernetes");
/// When to give up on a step. It is far above any step's normal duration.
const PATIENCE: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, PartialEq)]
enum Runtime {
    Runc,
    Ringlet,
}

impl Runtime {
    /// Creates the objects of a manifest whose pods ask for Ringlet, with this runtime instead.
    fn apply(self, manifest: &str) {
        let manifest = match self {
            Self::Runc => manifest.replace("runtimeClassName: ringlet", ""),
            Self::Ringlet => manifest.into(),
        };
        let output = kubectl("apply --filename -").feed(manifest.as_bytes());
        assert!(output.status.success(), "{}", text(&output.stderr));
    }
}

fn pods_run_under_runc(guest: &Guest) {
    check_cluster(guest, Runtime::Runc, "cluster-runc");
}

fn pods_run_under_ringlet(guest: &Guest) {
    check_cluster(guest, Runtime::Ringlet, "cluster-ringlet");
}

fn check_cluster(guest: &Guest, runtime: Runtime, log_directory: &str) {
    // One cluster keeps two CPUs busy, so the cases take turns.
    let turn = File::open(FETCHED)
        .unwrap_or_else(|error| panic!("{error}; run `tests/fetch-kubernetes {FETCHED}`"));
    turn.lock().unwrap();

    let logs = Logs::new(log_directory);
    let _control_plane = control_plane::start(&logs);
    let _report = logs.report_on_failure();
    node::make_disk(guest, runtime);
    let mut nodes = [CgroupDriver::Systemd, CgroupDriver::Cgroupfs]
        .map(|driver| Node::start(guest, driver, &logs));
    for node in &mut nodes {
        node.wait_until_ready();
    }
    let runtime_class = format!("{REPOSITORY}/docs/kubernetes/runtime-class.yaml");
    kubectl("apply --filename").arg(runtime_class).ok();

    pod::check(runtime);
    deployment::check(runtime, nodes);
}

/// Waits for something that Kubernetes does in its own time. It looks seldom, since the nodes need the CPUs.
#[track_caller]
fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    eprintln!("waiting until {what}");
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_secs(3));
    }
}

/// A program that is ended if it hangs.
fn with_patience(program: &str) -> Command {
    let mut command = piped("timeout");
    // Without `--foreground` it would leave the case's process group, and so could outlive the case.
    command.args(["--foreground", "--verbose", &PATIENCE.as_secs().to_string(), program]);
    command
}

/// The body of the answer to an HTTP request.
#[track_caller]
fn fetch(url: &str) -> String {
    with_patience("busybox").args(["wget", "-Y", "off", "-qO-", url]).ok()
}
