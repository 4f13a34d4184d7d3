//! Keeps databases whole whose processes coordinate through a mapped file.
//!
//! If the guest's mapping of that file is only a copy, it and the host would each go their own way,
//! and lose commits with no error. So the file is either mapped through the DAX window, or is this
//! guest's alone while it has locks on it.

use std::ffi::CStr;

use rustix::fs::FileType;

use super::nodes::Node;
use super::protocol::init;
use super::server::Server;
use super::{Access, Cache};

/// What a file is to a database, going by its name.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Plain,
    /// The index of SQLite's write-ahead log. SQLite needs no other file mapped.
    WalIndex,
    /// LMDB's table of readers. LMDB maps its data too.
    ReaderTable,
}

impl Role {
    pub(super) fn of(name: &CStr) -> Self {
        match name.to_bytes() {
            name if name.ends_with(b"-shm") => Self::WalIndex,
            name if name == b"lock.mdb" || name.ends_with(b".mdb-lock") => Self::ReaderTable,
            _ => Self::Plain,
        }
    }
}

impl Server {
    /// Whether the guest is to use DAX for this file, since it doesn't for each shared mapping.
    pub(super) fn needs_dax(&self, node: &Node) -> bool {
        node.role == Role::WalIndex
            && node.identity.kind() == FileType::RegularFile
            && self.has(init::HAS_INODE_DAX)
    }

    /// Whether the guest must be the only one to have locks on this file.
    pub(super) fn needs_exclusion(&self, node: &Node) -> bool {
        let is_coherent = self.has(init::DAX_SHARED_MMAP) || self.needs_dax(node);
        node.role != Role::Plain
            && !is_coherent
            // A reader harms nothing, and can't take a lock that would keep others out.
            && matches!(self.options.access, Access::ReadWrite)
            && self.options.cache != Cache::Layer
    }
}
