//! What all of Ringlet's programs share: the log, panic handling, completions and man pages.

mod faults;
pub mod log;
mod manual;

use std::io;

pub use faults::handle_faults;
pub use manual::parse;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Raises the soft limit on fds to the hard limit, since each of a guest's open files and
/// connections takes an fd in this process.
pub fn raise_fd_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    // Grow the fd table now. Once the process has threads, each growth waits for an RCU grace
    // period.
    let _ = rustix::io::fcntl_dupfd_cloexec(io::stderr(), 1000);
}
