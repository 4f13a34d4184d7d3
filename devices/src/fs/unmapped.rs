//! Restricts a guest with id maps on files whose owner is not mapped.
//!
//! The guest's kernel lets its root do anything, and a server that runs as root would carry that
//! out. In a user namespace, root has only the rights of "other" to such a file, and the same
//! applies here.

use std::ffi::CStr;

use rustix::fs::Access;
use rustix::io::{Errno, Result};

use super::nodes::stat;
use super::server::Server;

impl Server {
    /// The rights that the guest has to a node, if its owner is not among the guest's users.
    fn rights_if_unmapped(&self, node: u64) -> Result<Option<Access>> {
        if self.options.users.maps_all_ids() || !self.is_root() {
            return Ok(None);
        }
        let stat = self.stat_node(node)?.stat;
        if self.options.users.has_host(stat.stx_uid) {
            return Ok(None);
        }
        // The guest's kernel checks whether the caller is in the group.
        let group = if self.options.groups.has_host(stat.stx_gid) { stat.stx_mode >> 3 } else { 0 };
        Ok(Some(Access::from_bits_truncate(((stat.stx_mode | group) & 0o7).into())))
    }

    pub(super) fn check_access(&self, node: u64, needed: Access) -> Result<()> {
        match self.rights_if_unmapped(node)? {
            Some(rights) if !rights.contains(needed) => Err(Errno::ACCESS),
            _ => Ok(()),
        }
    }

    /// Checks an operation that only a file's owner may do.
    pub(super) fn check_owner(&self, node: u64) -> Result<()> {
        if self.rights_if_unmapped(node)?.is_some() { Err(Errno::PERM) } else { Ok(()) }
    }

    /// Checks a request that adds or removes the entry `name` of `directory`.
    pub(super) fn check_entry(&self, directory: u64, name: &CStr) -> Result<()> {
        let Some(rights) = self.rights_if_unmapped(directory)? else { return Ok(()) };
        if !rights.contains(Access::WRITE_OK | Access::EXEC_OK) {
            return Err(Errno::ACCESS);
        }
        let fd = self.fd(directory)?;
        let is_sticky = u32::from(stat(&fd, c"")?.stx_mode) & libc::S_ISVTX != 0;
        match stat(&fd, name) {
            Ok(entry) if is_sticky && !self.options.users.has_host(entry.stx_uid) => {
                Err(Errno::PERM)
            }
            _ => Ok(()),
        }
    }
}
