//! Lets the guest rename a directory that another party has moved to another parent.
//!
//! A directory's inode has a single dentry. When a lookup finds the inode under a new parent, Linux
//! moves the dentry there, for which it must get the rename mutex without waiting. During a
//! `rename` the caller holds that mutex itself, so the lookup fails with ESTALE.
//!
//! Such a lookup therefore gets an *alias*: a second node id for the directory, and so a new inode.
//! The next lookup returns the directory's own id again, and Linux moves the old dentry as usual.
//! No other system call may get an alias, since a `chdir` into it would break `getcwd`. The
//! lookup of a `rename` looks like any other, so the server asks the agent.

use std::ffi::CStr;
use std::sync::Arc;

use rustix::fs::FileType;
use rustix::io::Result;

use super::nodes::{HostFile, kind, open_path, stat};
use super::protocol::EntryOut;
use super::server::Server;
use super::versions::Validity;

/// What a lookup does when it finds a directory that the guest knows under another parent.
#[derive(Clone, Copy)]
pub(super) enum IfMoved {
    /// Return the directory's own node id.
    Proceed,
    /// Fail with EAGAIN, so that a thread that may wait repeats the lookup.
    Defer,
    /// Return an alias if this thread of the guest is in a `rename`.
    AskAgent { thread: u32 },
}

impl Server {
    /// Whether `host_file` is a directory that the guest knows under another parent, and the agent can
    /// be asked why the guest looks it up.
    pub(super) fn may_need_alias(&self, host_file: &HostFile, name: &CStr) -> bool {
        if kind(&host_file.stat) != FileType::Directory || !self.agent.is_present() {
            return false;
        }
        let nodes = self.nodes.lock();
        let known = nodes.find(host_file.parent, name, &host_file.stat);
        known.is_some_and(|id| !nodes.is_child(id, host_file.parent))
    }

    /// An entry with an alias of the directory `name`. The guest may not cache the entry.
    pub(super) fn alias_entry(&self, host_file: &HostFile, name: &CStr) -> Result<EntryOut> {
        let fd = Arc::new(open_path(self.fd(host_file.parent)?, name)?);
        let stat = stat(&fd, c"")?;
        let attr = self.attr(host_file);
        let id = self.nodes.lock().add_alias(host_file.parent, name, &stat, fd)?;
        Ok(self.entry_out(id, attr, Validity::NONE, Validity::NONE))
    }
}
