//! Paths to the files behind `O_PATH` file descriptors, for the calls that take only a path.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::thread::{UnshareFlags, unshare_unsafe};

use super::server::Server;

thread_local! {
    /// Whether this thread's working directory is that of the process's file descriptors.
    static IS_AMONG_FDS: Cell<bool> = const { Cell::new(false) };
}

impl Server {
    /// Shortens the calling thread's paths for good, which nearly halves the time of such a call.
    pub(super) fn shorten_paths(&self) {
        // SAFETY: the thread gets a working directory of its own, and keeps the file descriptors.
        let is_own = unsafe { unshare_unsafe(UnshareFlags::FS) }.is_ok();
        IS_AMONG_FDS.set(is_own && rustix::process::fchdir(&self.root.descriptors).is_ok());
    }

    /// A path to exactly the file behind `fd`.
    pub(super) fn path_of(&self, fd: &OwnedFd) -> String {
        if IS_AMONG_FDS.get() {
            return fd.as_raw_fd().to_string();
        }
        format!("{}/{}", self.options.descriptor_directory, fd.as_raw_fd())
    }
}
