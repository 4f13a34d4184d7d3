//! Proxy processes. Each stands on the host for a command in the guest, so that engines can signal
//! and await it.
//!
//! Engines also look through /proc/PID, to copy files, list processes and join namespaces. So a proxy
//! has the container's root, namespaces, command line and user, and nothing open of the host's.

mod first;

use std::os::fd::RawFd;
use std::path::Path;
use std::{env, io};

use anyhow::{Context, Result};
pub use first::FirstProxy;
use rustix::fs::{Gid, Uid};
use rustix::process::{DumpableBehavior, geteuid, set_dumpable_behavior};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::process::Process;
use crate::sys;

/// The steps by which a copy of this program comes to look like a command.
#[derive(Clone, Copy)]
pub struct Disguise<'a> {
    process: &'a Process,
    /// Whether the engine is root, and so can look into a process that nobody else may trace.
    is_for_root: bool,
}

impl<'a> Disguise<'a> {
    /// This process must still be in the engine's user namespace.
    pub fn new(process: &'a Process) -> Self {
        Self { process, is_for_root: geteuid().is_root() }
    }

    /// The steps that take the host's /proc. The log is closed too.
    pub fn leave_host(&self, kept_files: &[RawFd]) -> Result<()> {
        let Process { args, env, .. } = self.process;
        let name = args.first().and_then(|program| Path::new(program).file_name());
        if let Ok(name) = std::ffi::CString::new(name.unwrap_or_default().as_encoded_bytes()) {
            thread::set_name(&name)?;
        }
        sys::set_command_line(args, env).context("can't show the container's command line")?;
        sys::release_files(kept_files).context("can't close the host's files")
    }

    /// The steps within the container's root and namespaces. There must be no other thread yet.
    pub fn settle(&self) -> io::Result<()> {
        // It may be in a file system that only the guest has.
        env::set_current_dir(&self.process.cwd).or_else(|_| env::set_current_dir("/"))?;
        let (uid, gid) = (self.process.user.uid, self.process.user.gid);
        if uid != u32::MAX && gid != u32::MAX {
            let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
            // An ordinary user has no other ids to take.
            let _ = thread::set_thread_groups(&[]);
            let _ = thread::set_thread_res_gid(gid, gid, gid);
            let _ = thread::set_thread_res_uid(uid, uid, uid);
        }
        // Another runtime's container may join these namespaces, and must gain nothing from a proxy.
        let none = CapabilitySet::empty();
        let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
        thread::set_capabilities(None, sets)?;
        thread::set_no_new_privs(true)?;
        if self.is_for_root {
            set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        }
        Ok(())
    }
}
