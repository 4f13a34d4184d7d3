//! File descriptors that one program inherits from another.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

/// Duplicates the inherited fd `number`. Call this before the process opens any fds, or a wrong
/// number could name one of them.
pub fn inherited_fd(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: `F_DUPFD_CLOEXEC` takes no pointers, and leaves the original fd unchanged.
    match unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, FIRST_COPY) } {
        ..0 => Err(io::Error::new(
            io::Error::last_os_error().kind(),
            format!("descriptor {number} is not open; have the parent process pass it on"),
        )),
        // SAFETY: the copy is new, so nothing else owns it.
        copy => Ok(unsafe { OwnedFd::from_raw_fd(copy) }),
    }
}

/// Has every fd but the standard streams closed in the programs that this process starts. This does
/// nothing before Linux 5.11.
pub fn keep_fds_from_children() {
    // SAFETY: with this flag no fd is closed in this process.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
}

/// Duplicates get high numbers, so that a wrong number later on the command line doesn't name one.
const FIRST_COPY: RawFd = 128;
