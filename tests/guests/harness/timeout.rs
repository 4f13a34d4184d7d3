//! Timeouts, which end a case that hangs. They are far above any case's normal duration.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use super::scenario::{Case, Part};

pub fn of(case: &Case) -> Duration {
    const NORMAL: Duration = Duration::from_secs(420);
    match case.part {
        Part::Soak => NORMAL + crate::soak::duration(),
        Part::Hosts | Part::Arm => 5 * NORMAL,
        // One case may have to wait for the other.
        Part::Cluster => 15 * NORMAL,
        _ if case.long => 5 * NORMAL,
        _ => NORMAL,
    }
}

/// Runs `task`, and calls `on_timeout` from another thread if that takes longer than `timeout`.
pub fn run<T>(timeout: Duration, on_timeout: impl FnOnce() + Send, task: impl FnOnce() -> T) -> T {
    thread::scope(|scope| {
        let (_running, finished) = mpsc::channel::<()>();
        scope.spawn(move || {
            if finished.recv_timeout(timeout) == Err(mpsc::RecvTimeoutError::Timeout) {
                on_timeout();
            }
        });
        task()
    })
}
