//! Eventfds, which carry kicks, interrupts and requests to stop.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;

/// A non-blocking eventfd that has not been signalled.
pub fn new() -> io::Result<Arc<OwnedFd>> {
    Ok(Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
}

/// Signals an eventfd.
pub fn signal(event: impl AsFd) -> io::Result<()> {
    match rustix::io::write(event, &1u64.to_ne_bytes()) {
        // A full counter is as signalled as it gets.
        Ok(_) | Err(Errno::AGAIN) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Clears a non-blocking eventfd, and returns whether it was signalled.
pub fn take(event: impl AsFd) -> bool {
    rustix::io::read(event, &mut [0; 8]).is_ok()
}

/// How often an eventfd was signalled since it was last cleared, if `/proc` tells.
pub fn peek(event: impl AsFd) -> Option<u64> {
    let about = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", event.as_fd().as_raw_fd()));
    u64::from_str_radix(about.ok()?.split_once("eventfd-count:")?.1.split_whitespace().next()?, 16)
        .ok()
}
