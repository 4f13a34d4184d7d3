//! What is measured on a host, under one runtime.

use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};
use std::{fs, thread};

use ringlet_bench_support::host::{Host, report};
use ringlet_bench_support::machine::SETTLE_TIME;
use ringlet_bench_support::meter::free_mib;
use ringlet_bench_support::report::median;
use ringlet_test_cri::{Container, Handler, Node, Pod, Setup, wait_for};
use serde::{Deserialize, Serialize};

const SHIM: &str = env!("CARGO_BIN_EXE_containerd-shim-ringlet-v2");

/// The containers of each pod that is timed.
pub const TIMED: [i64; 5] = [1, 1, 1, 2, 20];
/// The containers in a pod, and how many such pods are weighed side by side. Several pods even out what
/// containerd's own heap does meanwhile.
const WEIGHED: [(i64, usize); 3] = [(1, 5), (2, 3), (20, 1)];
/// How long pods are idle before their memory counts.
const IDLE_TIME: Duration = Duration::from_secs(10);
const MS_PER_DAY: f64 = 86_400_000.0;

#[derive(Deserialize, Serialize)]
pub struct Job {
    pub is_ringlet: bool,
}

/// How long a pod takes to start.
#[derive(Deserialize, Serialize)]
pub struct Times {
    /// From `RunPodSandbox` to the last container's first output.
    pub pod_ms: f64,
    /// From `CreateContainer` to the first output, as the median of the pod's containers.
    pub container_ms: f64,
}

/// Reports [`Times`] for each of [`TIMED`] if the host counts instructions. Any other host reports what
/// a pod of each size takes of its free memory, in MiB.
pub fn measure(job: Job, host: &Host) {
    let handler = if job.is_ringlet { Handler::Ringlet } else { Handler::Runc };
    let node = Node::start(&Setup {
        host_kernel: None,
        guest_kernel: Path::new("kernel"),
        shim: Path::new(SHIM),
        script: "echo ready; exec sleep 1d",
        image_programs: &[],
    });
    // The first pod makes the bridge.
    start_pod(handler, 1).0.remove();
    if host.counts_instructions {
        for &containers in &TIMED[host.reported..] {
            let (pod, times) = start_pod(handler, containers);
            report(&times);
            pod.remove();
        }
        return;
    }
    for &(containers, count) in &WEIGHED[host.reported..] {
        node.assert_nothing_is_left();
        thread::sleep(IDLE_TIME);
        let before = free_mib();
        let pods = Vec::from_iter((0..count).map(|_| start_pod(handler, containers).0));
        thread::sleep(IDLE_TIME);
        report(&((before - free_mib()) / count as f64));
        pods.into_iter().for_each(Pod::remove);
    }
}

/// Starts the containers one after the other, as the kubelet does.
fn start_pod(handler: Handler, containers: i64) -> (Pod, Times) {
    let mut pod = Pod::new(handler, "pod", containers);
    let configs =
        Vec::from_iter((0..containers).map(|index| pod.container(&format!("app{index}"), "")));
    thread::sleep(SETTLE_TIME);
    let pod_start = now();
    pod.run();
    let started = Vec::from_iter(configs.into_iter().map(|config| (now(), pod.start(config))));
    let since = |start: f64, container| (first_output(container) - start).rem_euclid(MS_PER_DAY);
    let to_each_output = started.iter().map(|(_, container)| since(pod_start, container));
    let pod_ms = to_each_output.fold(0.0, f64::max);
    let container_ms = median(started.iter().map(|(start, container)| since(*start, container)));
    (pod, Times { pod_ms, container_ms: container_ms.unwrap() })
}

/// The milliseconds since midnight, UTC.
fn now() -> f64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs_f64() * 1e3 % MS_PER_DAY
}

/// When containerd logged the first line, on the scale of [`now`].
fn first_output(container: &Container) -> f64 {
    let line = wait_for(|| match fs::read_to_string(&container.log).unwrap() {
        log if log.ends_with(" stdout F ready\n") => Ok(log),
        log => Err(format!("the log has {log:?}")),
    });
    // It begins like 2026-01-31T22:08:28.123456789Z.
    let time = line.split(['T', 'Z']).nth(1).unwrap();
    time.split(':').fold(0.0, |sum, part| sum * 60.0 + part.parse::<f64>().unwrap()) * 1e3
}
