//! Pods whose containerd, shim or VM ends.

use std::fs;

use ringlet_test_cri::messages::PodSandboxState;
use ringlet_test_cri::volumes::writable;
use ringlet_test_cri::{Handler, Node, processes_named, wait_for};
use rustix::process::{Signal, kill_process};

use super::{
    Plan, STOPPED, assert_runs, check_echo_server, exec, run_pod, run_to_end, start_ready,
};
use crate::support::*;

const PLAN: Plan = Plan::new(include_str!("failures.sh"));

pub fn pods_outlive_containerd(guest: &Guest) {
    PLAN.run(guest, &[check_restart]);
}

pub fn a_killed_runtime_fails_its_pod(guest: &Guest) {
    PLAN.run(guest, &[check_kills]);
}

fn check_restart(node: &mut Node, handler: Handler) {
    let pod = run_pod(handler, 3);
    let volume = pod.volumes.empty_dir("signs");
    let [talker, quitter] = ["talk", "quit"].map(|function| {
        let mut config = pod.container(function, function);
        config.mounts.push(writable(&volume, "/signs"));
        start_ready(&pod, config)
    });
    let server = start_ready(&pod, pod.container("server", "serve_echo"));

    node.restart_containerd(Signal::KILL, || {
        fs::write(format!("{volume}/down"), "").unwrap();
        for sign in ["talked", "quitting"] {
            let sign = format!("{volume}/{sign}");
            wait_for(|| fs::metadata(&sign).map_err(|error| format!("{sign}: {error}")));
        }
    });
    assert_eq!(pod.status().state(), PodSandboxState::Ready);
    assert_eq!(quitter.wait(), 4);
    assert_runs(&talker);
    check_echo_server(&pod);
    exec(&talker, "touch /signs/up");
    talker.expect_output("ready\nwhile down\nafterwards\n");
    run_to_end(&pod, pod.container("late", "capture name hostname")).assert(&[("name", "box")]);
    assert_eq!(server.stop(), STOPPED);
    assert_eq!(server.output("stdout"), "ready\nleaving\n");
    pod.remove();
}

fn check_kills(node: &mut Node, handler: Handler) {
    check_kill(handler, "containerd-shim");
    match handler {
        // Under containerd 1.6, nobody removes the socket of runc's shim once that is killed.
        Handler::Runc => _ = host("rm -f /run/containerd/s/*"),
        Handler::Ringlet => {
            node.assert_nothing_is_left();
            check_kill(handler, "ringlet-pod");
        }
    }
}

/// The host has only this pod, so any process with that name is the pod's.
fn check_kill(handler: Handler, process: &str) {
    eprintln!("killing {process}");
    let pod = run_pod(handler, 2);
    let containers = ["one", "two"].map(|name| start_ready(&pod, pod.container(name, "idle")));
    let victim = *processes_named(process).first().expect("no process has that name");
    kill_process(victim, Signal::KILL).unwrap();
    for container in containers {
        assert_ne!(container.wait(), 0);
    }
    wait_for(|| match pod.status().state() {
        PodSandboxState::NotReady => Ok(()),
        PodSandboxState::Ready => Err("the pod is still ready".into()),
    });
    pod.remove();
}
