//! Containers that come and go in a pod, and those that see each other's processes.

use ringlet_test_cri::messages::NamespaceMode;
use ringlet_test_cri::volumes::writable;
use ringlet_test_cri::{Handler, Node, Pod, wait_for};

use super::{Plan, STOPPED, assert_runs, check_echo_server, exec};
use super::{run_pod, run_to_end, start_ready, values};
use crate::support::*;

pub fn containers_restart_and_share_processes(guest: &Guest) {
    let checks = [check_restarts, check_shared_processes, check_debug_container];
    Plan::new(include_str!("processes.sh")).run(guest, &checks);
}

fn check_restarts(_: &mut Node, handler: Handler) {
    let pod = run_pod(handler, 2);
    let volume = writable(&pod.volumes.empty_dir("data"), "/data");
    let neighbor = start_ready(&pod, pod.container("neighbor", "idle"));

    let mut config = pod.container("typo", "");
    config.command = vec!["missing".into()];
    let typo = pod.create(config);
    let error = typo.try_start().unwrap_err();
    assert!(error.contains("missing"), "{error}");
    assert_eq!(typo.status().reason, "StartError");

    for starts in ["start\n", "start\nstart\n"] {
        let mut config = pod.container("server", "note_start_and_serve");
        config.mounts.push(volume.clone());
        let server = start_ready(&pod, config);
        // The volume lasts, and the container's own files are new each time.
        assert_eq!(exec(&server, "cat /data/starts"), starts);
        assert_eq!(exec(&server, "cat /starts"), "start\n");
        check_echo_server(&pod);
        assert_eq!(server.stop(), STOPPED);
        server.remove();
    }
    assert_runs(&neighbor);
    pod.remove();
}

fn check_shared_processes(_: &mut Node, handler: Handler) {
    let mut pod = Pod::new(handler, "box", 2);
    pod.config.linux.security_context.namespace_options.set_pid(NamespaceMode::Pod);
    pod.run();
    let parent = start_ready(&pod, pod.container("parent", "leave_orphan"));
    let observer = start_ready(&pod, pod.container("observer", "idle"));
    let seen = values(&observer, "look_at_processes");
    assert!(seen["init"].ends_with(" pause"), "{seen:?}");
    for command in ["/test.sh leave_orphan", "sleep 7777"] {
        assert!(seen["all"].contains(command), "{seen:?}");
    }

    // No PID namespace ends with this container, so the runtime must find the orphan.
    assert_eq!(parent.stop(), STOPPED);
    wait_for(|| match exec(&observer, "ps") {
        table if table.contains("sleep 7777") => Err(format!("the orphan lives on: {table}")),
        _ => Ok(()),
    });
    assert_runs(&observer);
    pod.remove();
}

/// What `kubectl debug --target` does.
fn check_debug_container(_: &mut Node, handler: Handler) {
    let pod = run_pod(handler, 2);
    let target = start_ready(&pod, pod.container("target", "idle"));
    exec(&target, "write /tmp/note private");
    let mut config = pod.container("debugger", "debug");
    let namespaces = &mut config.linux.security_context.namespace_options;
    namespaces.set_pid(NamespaceMode::Target);
    namespaces.target_id = target.id().into();
    run_to_end(&pod, config).assert(&[
        ("init", "sh -e /test.sh idle"),
        ("targets_note", "private"),
        ("has_own_note", "no"),
    ]);
    assert_eq!(target.stop(), STOPPED);
    pod.remove();
}
