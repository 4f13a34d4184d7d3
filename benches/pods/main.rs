//! Kubernetes pods under containerd, through the CRI: how long they take to start and how much memory
//! they take, with Ringlet and with runc. The arguments `ringlet` and `runc` select one of the two.

mod host;

use std::time::Duration;

use host::{Job, TIMED, Times};
use ringlet_bench_support::files::{make_tiny_initramfs, scratch};
use ringlet_bench_support::hosts::Hosts;
use ringlet_bench_support::report::{cells, median, table};
use ringlet_benches::{Goal, Ratio};

const TIMEOUT: Duration = Duration::from_secs(300);
const ROWS: [&str; 7] = [
    "From `RunPodSandbox` to the first output, ms",
    "Each further container, ms",
    "An idle pod with one container, MiB",
    "A pod with 2 containers, ms",
    "A pod with 20 containers, ms",
    "A pod with 2 containers, MiB",
    "A pod with 20 containers, MiB",
];

/// A figure for each of the [`ROWS`].
fn figures(times: Vec<Times>, mib: Vec<f64>) -> Vec<f64> {
    let [singles @ .., two, twenty] = &times[..] else { panic!("expected times for {TIMED:?}") };
    let one_ms = median(singles.iter().map(|times| times.pod_ms)).unwrap();
    vec![one_ms, twenty.container_ms, mib[0], two.pod_ms, twenty.pod_ms, mib[1], mib[2]]
}

fn ratio(work: &str, peer: &str, value: f64, limit: f64) -> Ratio {
    Ratio { work: work.into(), peer: peer.into(), value, interval: None, goal: Goal::AtMost(limit) }
}

/// Both arguments have a figure for each of the [`ROWS`].
fn ratios(ours: &[f64], runc: &[f64]) -> [Ratio; 5] {
    let with_allowance = |work, row: usize, allowance: f64, unit| {
        let peer = format!("runc plus {allowance} {unit}");
        ratio(work, &peer, ours[row] / (runc[row] + allowance), 1.0)
    };
    [
        with_allowance("A pod's first output", 0, 150.0, "ms"),
        with_allowance("A further container starts", 1, 30.0, "ms"),
        with_allowance("The memory of an idle pod", 2, 32.0, "MiB"),
        ratio("A pod of 20 containers starts", "a pod of 2", ours[4] / ours[3], 10.0),
        ratio("The memory of a pod of 20 containers", "a pod of 2", ours[6] / ours[5], 10.0),
    ]
}

fn main() {
    ringlet_bench_support::init!();
    ringlet_bench_support::host::serve(host::measure);
    let hosts = Hosts::from_arguments();
    let leave_out =
        |reason: &str| hosts.publish("pods", "Pods", &format!("- Left out: {reason}\n"));
    if !hosts.counts_instructions {
        return leave_out("a node changes its host's cgroups and network, so it must be emulated");
    }
    if let Some(program) = ringlet_test_cri::missing_program() {
        return leave_out(&format!("`{program}` is not installed"));
    }
    let names = Vec::from_iter(["ringlet", "runc"].into_iter().filter(|name| hosts.wants(name)));
    let jobs = Vec::from_iter(names.iter().map(|name| Job { is_ringlet: *name == "ringlet" }));

    let kernel = ringlet_kernel::build(None, |_| {}).unwrap();
    let scratch = scratch();
    let initramfs = make_tiny_initramfs(scratch.path());
    let hosts = hosts.clone().with_kernel(ringlet_kernel::build_node(|_| {}).unwrap());
    // Memory needs no count of instructions, which makes a host slower.
    let mut untimed = hosts.clone();
    untimed.counts_instructions = false;
    let columns = hosts.medians(&jobs, |job| {
        let files = [&*kernel, &*initramfs];
        figures(hosts.run(job, files, TIMEOUT), untimed.run(job, files, TIMEOUT))
    });
    let row = |index: usize| cells(&Vec::from_iter(columns.iter().map(|column| column[index])));
    let text = table(&names, ROWS.iter().zip((0..ROWS.len()).map(row)));
    if let [ours, runc] = &columns[..] {
        hosts.save_ratios("pods", &ratios(ours, runc));
    }
    hosts.publish("pods", "Pods", &text);
}
