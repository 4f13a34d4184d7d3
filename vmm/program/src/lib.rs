//! What all of Ringlet's programs share.

mod faults;
pub mod log;
mod manual;

use std::io;

pub use faults::handle_faults;
pub use manual::parse;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Guests' open files and connections are this process's descriptors.
pub fn raise_fd_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    // Once there are threads, each growth of the table waits for an RCU grace period.
    let _ = rustix::io::fcntl_dupfd_cloexec(io::stderr(), 1000);
}
