//! Makes a forked process look like a container's process in /proc.

use std::ffi::CString;
use std::os::fd::RawFd;
use std::path::Path;
use std::{env, io};

use anyhow::{Context, Result};
use rustix::fs::{Gid, Uid};
use rustix::process::{DumpableBehavior, geteuid, set_dumpable_behavior};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::containers::spec::{Process, User};
use crate::containers::sys;

#[derive(Clone, Copy)]
pub struct Identity<'a> {
    process: &'a Process,
    /// An engine that is root can inspect a proxy even if the proxy is not dumpable.
    pub engine_is_root: bool,
}

impl<'a> Identity<'a> {
    /// The caller must still be in the engine's user namespace.
    pub fn new(process: &'a Process) -> Self {
        Self { process, engine_is_root: geteuid().is_root() }
    }

    /// The identity of another process under the same engine.
    pub fn of(self, process: &Process) -> Identity<'_> {
        Identity { process, engine_is_root: self.engine_is_root }
    }

    /// Replaces the name, the command line and the environment, and closes the host's files, the log
    /// included. This needs the host's /proc, so it comes before the change of root.
    pub fn hide_host_state(&self, kept_fds: &[RawFd]) -> Result<()> {
        let Process { args, env, .. } = self.process;
        let name = args.first().and_then(|program| Path::new(program).file_name());
        if let Ok(name) = CString::new(name.unwrap_or_default().as_encoded_bytes()) {
            thread::set_name(&name)?;
        }
        sys::set_command_line(args, env).context("can't show the container's command line")?;
        sys::release_fds(kept_fds).context("can't close the host's files")
    }

    /// Takes the process's working directory and user, and drops all capabilities. The caller must be in
    /// the container's root and namespaces, and have only one thread.
    pub fn drop_privileges(&self) -> io::Result<()> {
        // The working directory may be on a file system that only the guest has.
        env::set_current_dir(&self.process.cwd).or_else(|_| env::set_current_dir("/"))?;
        let User { uid, gid, .. } = self.process.user;
        if uid != u32::MAX && gid != u32::MAX {
            let uid = Uid::from_raw(uid);
            let gid = Gid::from_raw(gid);
            // These fail for an ordinary user, whose user namespace maps no other IDs.
            let _ = thread::set_thread_groups(&[]);
            let _ = thread::set_thread_res_gid(gid, gid, gid);
            let _ = thread::set_thread_res_uid(uid, uid, uid);
        }
        // Another runtime's container may join these namespaces, and must gain nothing through a proxy.
        let none = CapabilitySet::empty();
        let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
        thread::set_capabilities(None, sets)?;
        thread::set_no_new_privs(true)?;
        if self.engine_is_root {
            set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        }
        Ok(())
    }
}
