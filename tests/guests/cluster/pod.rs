//! What users do with one pod: logs, exec, volumes, probes, port forwarding and debugging.

use ringlet_test_driver::daemon::Daemon;
use rustix::process::Signal;

use super::kubectl::{exec, get, is_ready, kubectl};
use super::{Runtime, fetch, wait_until};
use crate::support::*;

/// The pod's name in `pod.yaml`.
const POD: &str = "single";

pub fn check(runtime: Runtime) {
    runtime.apply(include_str!("pod.yaml"));
    wait_until("the pod is ready", || is_ready(&get("pod single")));
    check_logs();
    check_exec();
    check_volumes();
    check_port_forward();
    check_probes();
    check_ephemeral_container();

    for status in get("pod single")["status"]["containerStatuses"].as_array().unwrap() {
        assert_eq!(status["restartCount"], 0, "{status:#}");
    }
    kubectl("delete pod single").ok();
}

fn logs(container: &str) -> String {
    kubectl(&format!("logs {POD} --container {container}")).ok()
}

fn check_logs() {
    assert_eq!(logs("init"), "wrote the page\n");
    assert_eq!(logs("server"), "serving /site\n");
    wait_until("the sidecar has logged", || !logs("sidecar").is_empty());
    assert_eq!(logs("sidecar"), "serving /memory\n");
}

fn check_exec() {
    let input = noise(100_000);
    let output =
        kubectl("exec --stdin single --container server -- sh -e /containers.sh use_streams")
            .feed(&input);
    assert_eq!(text(&output.stderr), "problem\ncommand terminated with exit code 3\n");
    assert_eq!(output.status.code(), Some(3));
    assert!(output.stdout == input, "{} bytes came back", output.stdout.len());
}

fn check_volumes() {
    exec(POD, "server", "report_volumes").values().assert(&[
        ("from_init_container", "single one"),
        ("setting", "red"),
        ("setting_by_sub_path", "red"),
        ("settings_are_writable", "no"),
        ("memory_type", "tmpfs"),
        ("namespace", "default"),
    ]);

    exec(POD, "server", "write_note").ok();
    assert_eq!(exec(POD, "sidecar", "cat /memory/note").ok(), "from the server\n");

    kubectl(r#"patch configmap settings --patch {"data":{"color":"blue"}}"#).ok();
    // Any change to the pod has the kubelet refresh its volumes now, instead of in a minute or so.
    kubectl("annotate pod single settings=changed").ok();
    wait_until("the pod sees the new setting", || {
        exec(POD, "server", "cat /settings/color").ok() == "blue"
    });
    // Kubernetes never updates a file that is mounted by its subPath.
    assert_eq!(exec(POD, "server", "cat /etc/color").ok(), "red");
}

/// The sidecar listens only on the pod's loopback interface.
fn check_port_forward() {
    let mut forward = Daemon::spawn(kubectl("port-forward --address 127.0.0.1 single 8000:9090"));
    read_until(forward.child.stdout.as_mut().unwrap(), "-> 9090\n");
    assert_eq!(fetch("http://127.0.0.1:8000/note"), "from the server\n");
    forward.stop(Signal::TERM);
}

/// The server's HTTP probe and the sidecar's exec probe both look for the page.
fn check_probes() {
    let are_both = |ready: bool| {
        let statuses = &get("pod single")["status"]["containerStatuses"];
        statuses[0]["ready"] == ready && statuses[1]["ready"] == ready
    };
    exec(POD, "server", "mv /site/index.html /site/hidden").ok();
    wait_until("both probes fail", || are_both(false));
    exec(POD, "server", "mv /site/hidden /site/index.html").ok();
    wait_until("both probes pass", || are_both(true));
}

fn check_ephemeral_container() {
    let flags = "--image localhost/busybox:latest --image-pull-policy Never --profile general";
    kubectl(&format!("debug {POD} --container debugger {flags} -- sh -e /containers.sh debug"))
        .ok();
    let exit_code = || {
        let status = &get("pod single")["status"]["ephemeralContainerStatuses"][0];
        status["state"]["terminated"]["exitCode"].as_i64()
    };
    wait_until("the ephemeral container has ended", || exit_code().is_some());
    let output = logs("debugger");
    assert_eq!(exit_code(), Some(0), "{output}");
    Values::parse(&output).assert(&[("hostname", POD), ("private_page", "from the server")]);
}
