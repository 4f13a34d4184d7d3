//! What each container of a pod uses, and what it may use.

use ringlet_test_cri::{Container, Handler, Limits, Node, wait_for};

use super::{Plan, assert_runs, exec, run_pod, start_ready, values};
use crate::support::*;

/// What the script's `hold_memory` takes.
const HELD_BYTES: u64 = 24 << 20;

pub fn each_container_has_its_own_usage_and_limits(guest: &Guest) {
    Plan::new(include_str!("resources.sh")).run(guest, &[check_usage, check_limits, check_growth]);
}

fn memory(container: &Container) -> u64 {
    container.stats().memory.working_set_bytes.value
}

fn cpu_nanoseconds(container: &Container) -> u64 {
    container.stats().cpu.usage_core_nano_seconds.value
}

fn check_usage(_: &mut Node, handler: Handler) {
    let pod = run_pod(handler, 2);
    let quiet = start_ready(&pod, pod.container("quiet", "idle"));
    let busy = start_ready(&pod, pod.container("busy", "hold_memory"));
    wait_for(|| match memory(&busy) {
        HELD_BYTES.. => Ok(()),
        bytes => Err(format!("the container uses only {bytes} bytes")),
    });
    let of_quiet = memory(&quiet);
    assert!((1..HELD_BYTES / 2).contains(&of_quiet), "{of_quiet}");
    exec(&busy, "free_memory");
    wait_for(|| match memory(&busy) {
        bytes if bytes < HELD_BYTES / 2 => Ok(()),
        bytes => Err(format!("the container still uses {bytes} bytes")),
    });

    let [quiet_before, busy_before] = [&quiet, &busy].map(cpu_nanoseconds);
    exec(&busy, "use_two_seconds_of_cpu");
    let by_quiet = cpu_nanoseconds(&quiet) - quiet_before;
    let by_busy = cpu_nanoseconds(&busy) - busy_before;
    assert!(by_busy >= 1_000_000_000 && by_quiet < by_busy / 10, "{by_busy} and {by_quiet}");
    pod.remove();
}

fn check_limits(_: &mut Node, handler: Handler) {
    let pod = run_pod(handler, 3);
    let neighbor = start_ready(&pod, pod.container("neighbor", "idle"));
    let greedy = start_ready(&pod, pod.container("greedy", "exhaust_memory_when_told"));
    let original = [("memory.max", "67108864"), ("cpu.max", "max 100000")];
    values(&greedy, "report_limits").assert(&original);
    greedy.update(Limits { memory_mib: 96, cpus: Some(1) });
    values(&greedy, "report_limits")
        .assert(&[("memory.max", "100663296"), ("cpu.max", "100000 100000")]);

    // This process may die with the container, so its exit code says nothing.
    greedy.exec("touch /tmp/go");
    assert_eq!(greedy.wait(), 128 + libc::SIGKILL);
    // containerd learns the reason from an event of its own.
    wait_for(|| match greedy.status() {
        status if status.reason == "OOMKilled" => Ok(()),
        status => Err(format!("the reason is wrong in {status:?}")),
    });
    assert_runs(&neighbor);
    values(&neighbor, "report_limits").assert(&original);
    pod.remove();
}

/// The kubelet resizes a running pod by raising its cgroup's limit, and then the container's.
fn check_growth(_: &mut Node, handler: Handler) {
    let pod = run_pod(handler, 1);
    let container = start_ready(&pod, pod.container("growing", "idle"));
    let cgroup = &pod.config.linux.cgroup_parent;
    std::fs::write(format!("/sys/fs/cgroup{cgroup}/memory.max"), "700M").unwrap();
    container.update(Limits { memory_mib: 512, cpus: None });
    exec(&container, "use_more_than_the_first_pod_limit");
    assert_runs(&container);
    pod.remove();
}
