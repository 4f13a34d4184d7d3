//! The exit statuses of the subcommands that wrap a command. They are those of container runtimes.

use std::io;

/// As in `timeout(1)`.
pub const TIMED_OUT: u8 = 124;
pub const OWN_FAILURE: u8 = 125;
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

pub fn for_spawn_error(error: &io::Error) -> u8 {
    if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_EXECUTE }
}

pub fn for_signal(signal: i32) -> u8 {
    128 + signal as u8
}
