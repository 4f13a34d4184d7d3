//! Paths to the files behind `O_PATH` file descriptors, for the calls that take only a path.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::thread::{UnshareFlags, unshare_unsafe};

use super::server::Server;

thread_local! {
    /// Whether this thread's working directory is `/proc/self/fd`.
    static IS_IN_FD_DIRECTORY: Cell<bool> = const { Cell::new(false) };
}

impl Server {
    /// Makes `/proc/self/fd` the calling thread's working directory. Relative paths nearly halve
    /// the time of the calls that use [`proc_path`](Self::proc_path).
    pub(super) fn enter_fd_directory(&self) {
        // SAFETY: only the working directory is unshared, and not the file descriptor table.
        let is_own = unsafe { unshare_unsafe(UnshareFlags::FS) }.is_ok();
        IS_IN_FD_DIRECTORY.set(is_own && rustix::process::fchdir(&self.root.fd_directory).is_ok());
    }

    /// A path to exactly the file behind `fd`.
    pub(super) fn proc_path(&self, fd: &OwnedFd) -> String {
        if IS_IN_FD_DIRECTORY.get() {
            return fd.as_raw_fd().to_string();
        }
        format!("{}/{}", self.options.fd_directory, fd.as_raw_fd())
    }
}
