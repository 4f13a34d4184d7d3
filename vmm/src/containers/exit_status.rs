//! Exit statuses, by the shell's conventions.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

pub const CANNOT_EXECUTE: u8 = 126;
pub const NOT_FOUND: u8 = 127;
pub const KILLED: u8 = from_signal(libc::SIGKILL);
/// The runtime or the VM failed, not the container's process.
pub const RUNTIME_FAILURE: u8 = 255;

pub const fn from_signal(signal: i32) -> u8 {
    128 + signal as u8
}

pub fn from_wait_status(status: ExitStatus) -> u8 {
    match status.signal() {
        Some(signal) => from_signal(signal),
        None => status.code().unwrap_or_default() as u8,
    }
}
