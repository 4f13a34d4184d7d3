//! Waiting for a lock that has no call to wait for it.

use std::time::{Duration, Instant};
use std::{io, thread};

const INTERVAL: Duration = Duration::from_millis(5);

/// Repeats `attempt` for up to `timeout`, while it fails with `ResourceBusy`.
pub fn retry_while_busy<T>(
    timeout: Duration,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    let deadline = Instant::now() + timeout;
    loop {
        match attempt() {
            Err(error)
                if error.kind() == io::ErrorKind::ResourceBusy && Instant::now() < deadline =>
            {
                thread::sleep(INTERVAL);
            }
            result => return result,
        }
    }
}
