//! Protects databases whose processes coordinate through a shared mapping of a file.
//!
//! If the guest's mapping of that file were only a copy, the guest and the host would not see each
//! other, and would lose commits with no error. So either the guest maps the file through the DAX
//! window, or nobody else can lock the file while the guest has locks on it.

use std::ffi::CStr;

use rustix::fs::FileType;

use super::nodes::Node;
use super::options::{Access, Cache};
use super::protocol::init;
use super::server::Server;

/// What a file is to a database, going by its name.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum DatabaseFile {
    None,
    /// The index of SQLite's write-ahead log. SQLite needs no other file mapped.
    SqliteWalIndex,
    /// LMDB's table of readers. LMDB maps its data too.
    LmdbReaderTable,
}

impl DatabaseFile {
    pub(super) fn of(name: &CStr) -> Self {
        match name.to_bytes() {
            name if name.ends_with(b"-shm") => Self::SqliteWalIndex,
            name if name == b"lock.mdb" || name.ends_with(b".mdb-lock") => Self::LmdbReaderTable,
            _ => Self::None,
        }
    }
}

impl Server {
    /// Whether the guest must use DAX for this file, because its kernel doesn't use DAX for all
    /// shared mappings.
    pub(super) fn needs_dax(&self, node: &Node) -> bool {
        node.database_file == DatabaseFile::SqliteWalIndex
            && node.file_id.kind() == FileType::RegularFile
            && self.has_feature(init::HAS_INODE_DAX)
    }

    /// Whether all other parties must be kept from locking this file while the guest has locks on
    /// it.
    pub(super) fn needs_exclusion(&self, node: &Node) -> bool {
        let is_coherent = self.has_feature(init::DAX_SHARED_MMAP) || self.needs_dax(node);
        node.database_file != DatabaseFile::None
            && !is_coherent
            // A read-only guest harms nothing, and the server couldn't take the write lock that
            // keeps others out.
            && matches!(self.options.access, Access::ReadWrite)
            && self.options.cache != Cache::Layer
    }
}
