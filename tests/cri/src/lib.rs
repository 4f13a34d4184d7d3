//! Runs pods under containerd as the kubelet would, for tests and benchmarks.
//!
//! The kubelet talks to containerd through the CRI, Kubernetes' Container Runtime Interface. A
//! [`Node`] turns an emulated host into a machine with containerd and a pod network. A [`Pod`] gets
//! the cgroup, the files and the requests that the kubelet would give it.

mod container;
mod grpc;
pub mod messages;
mod node;
mod pod;
mod stream;
pub mod volumes;

use std::thread;
use std::time::{Duration, Instant};

pub use container::Container;
pub use node::{Handler, Node, Setup, missing_program, processes_named};
pub use pod::{Limits, Pod};
pub use stream::Stream;

/// How long anything may take before it counts as stuck.
const TIMEOUT: Duration = Duration::from_secs(120);

/// Waits until `check` gives a value, and panics with its last complaint if it never does. The pauses
/// leave a host's only CPU to the work that is awaited.
#[track_caller]
pub fn wait_for<T>(mut check: impl FnMut() -> Result<T, String>) -> T {
    let start = Instant::now();
    loop {
        match check() {
            Ok(value) => return value,
            Err(complaint) => assert!(start.elapsed() < TIMEOUT, "gave up waiting: {complaint}"),
        }
        thread::sleep(Duration::from_millis(2) + start.elapsed() / 10);
    }
}
