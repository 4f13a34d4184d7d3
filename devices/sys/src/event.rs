//! Eventfds, which carry kicks, interrupts and requests to stop.
#![allow(unsafe_code)]

use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::sync::Arc;

use rustix::io::Errno;
use vmm_sys_util::eventfd::{self, EFD_CLOEXEC, EFD_NONBLOCK};

/// vmm-sys-util's `EventFd`, which the KVM, VFIO and vhost crates take and which this dereferences
/// to. The wrapper adds the `AsFd` and `From<OwnedFd>` that rustix and the standard library need.
#[derive(Debug)]
pub struct EventFd(eventfd::EventFd);

impl Deref for EventFd {
    type Target = eventfd::EventFd;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: `self` owns the fd, and keeps it open for as long as it is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.0.as_raw_fd()) }
    }
}

impl From<OwnedFd> for EventFd {
    fn from(fd: OwnedFd) -> Self {
        // SAFETY: `into_raw_fd` gives up the only ownership of an open fd.
        Self(unsafe { eventfd::EventFd::from_raw_fd(fd.into_raw_fd()) })
    }
}

/// Creates a non-blocking eventfd that has not been signalled.
pub fn new() -> io::Result<Arc<EventFd>> {
    Ok(Arc::new(EventFd(eventfd::EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK)?)))
}

/// Signals an eventfd.
pub fn signal(event: impl AsFd) -> io::Result<()> {
    match rustix::io::write(event, &1u64.to_ne_bytes()) {
        // EAGAIN means that the counter is full, so the eventfd is signalled already.
        Ok(_) | Err(Errno::AGAIN) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Clears a non-blocking eventfd or timerfd, and returns whether it was signalled.
pub fn take(event: impl AsFd) -> bool {
    rustix::io::read(event, &mut [0; 8]).is_ok()
}

/// Reads an eventfd's counter from `/proc`, which doesn't clear it.
pub fn peek(event: impl AsFd) -> Option<u64> {
    let path = format!("/proc/self/fdinfo/{}", event.as_fd().as_raw_fd());
    let fdinfo = std::fs::read_to_string(path).ok()?;
    let (_, after_label) = fdinfo.split_once("eventfd-count:")?;
    u64::from_str_radix(after_label.split_whitespace().next()?, 16).ok()
}
