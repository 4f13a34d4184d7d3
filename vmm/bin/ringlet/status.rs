//! The exit statuses of the subcommands that wrap a command. They are those of container runtimes.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

/// As in `timeout(1)`.
pub const TIMED_OUT: u8 = 124;
pub const OWN_FAILURE: u8 = 125;
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

pub fn for_spawn_error(error: &io::Error) -> u8 {
    if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_EXECUTE }
}

pub fn for_exit(exit: ExitStatus) -> u8 {
    match (exit.code(), exit.signal()) {
        (Some(code), _) => code as u8,
        (None, Some(signal)) => for_signal(signal),
        (None, None) => OWN_FAILURE,
    }
}

pub fn for_signal(signal: i32) -> u8 {
    128 + signal as u8
}
