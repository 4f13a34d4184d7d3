//! Descriptors that a command line names by number.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

/// A copy of the descriptor `number`. Ask before the process opens descriptors of its own.
pub fn inherited_fd(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: this takes no pointers, and leaves the original as it is.
    match unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, FIRST_COPY) } {
        ..0 => Err(io::Error::new(
            io::Error::last_os_error().kind(),
            format!("descriptor {number} is not open; have the parent process pass it on"),
        )),
        // SAFETY: the copy is new, so nothing else owns it.
        copy => Ok(unsafe { OwnedFd::from_raw_fd(copy) }),
    }
}

/// Copies stay clear of the numbers that a mistaken command line might name next.
const FIRST_COPY: RawFd = 128;
