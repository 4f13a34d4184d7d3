//! The state of a virtio-fs server: one FUSE mount, with its nodes, open files, locks and mappings.

use std::collections::VecDeque;
use std::ffi::CString;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// A whole mount. The first worker of a device saves it.
#[derive(Deserialize, Serialize)]
pub struct FsState {
    /// The `FUSE_INIT` flags that guest and server have negotiated.
    #[serde(rename = "agreed")]
    pub features: u64,
    /// Whether the guest may have changed any file.
    #[serde(rename = "is_dirty")]
    pub is_dirty: bool,
    /// The files that the guest knows.
    #[serde(rename = "nodes")]
    pub nodes: NodeTable,
    /// The open files that have been deleted.
    #[serde(rename = "nameless")]
    pub unlinked_files: Vec<UnlinkedFile>,
    /// The guest's open files and directories.
    #[serde(rename = "handles")]
    pub handles: Vec<Handle>,
    /// The guest's file locks.
    #[serde(rename = "locks")]
    pub locks: Locks,
    /// What each range of the DAX window maps.
    #[serde(rename = "mappings")]
    pub mappings: Vec<(Range<u64>, Mapping)>,
    /// The latest version in the version table, if the guest uses the table.
    #[serde(rename = "version")]
    pub version: Option<u64>,
    /// For each handle in the middle of a long append, the data that has come so far.
    #[serde(rename = "appends", default)]
    pub appends: Vec<(u64, ByteBuf)>,
    /// The owner records that the host's file system couldn't store.
    #[serde(rename = "unstored", default)]
    pub memory_records: Vec<(FileId, OwnerRecord)>,
    /// The files that the guest may have mapped as copies in its page cache.
    #[serde(rename = "pages", default, skip_serializing_if = "Vec::is_empty")]
    pub mapped_files: Vec<MappedFile>,
    /// The generation number of every node.
    #[serde(rename = "generation", default)]
    pub generation: u32,
    /// The nodes whose changes the guest wants to hear of, if it has ever asked for that.
    #[serde(rename = "watched", default, skip_serializing_if = "Option::is_none")]
    pub watched_nodes: Option<Vec<u64>>,
}

/// The nodes that a path from the root leads to.
#[derive(Deserialize, Serialize)]
pub struct NodeTable {
    /// The shared directory, by which a restore tells that directory from a copy.
    #[serde(rename = "root")]
    pub root: FileId,
    /// The highest node id, divided by 65,536. This is the only bound if `last_id` is missing.
    #[serde(rename = "serial")]
    pub last_id_bound: u64,
    /// The highest node id that has been given out.
    #[serde(rename = "last_id", default)]
    pub last_id: Option<u64>,
    /// All nodes but the root, each after its parent.
    #[serde(rename = "nodes")]
    pub nodes: Vec<Node>,
    /// For an overlay's lower layer, a `fuse_attr` for the root and then for each of `nodes`.
    #[serde(rename = "attributes", default, with = "serde_bytes")]
    pub attributes: Vec<u8>,
}

/// A node. There may be millions, so this is an array without keys, and its order is the format.
#[derive(Deserialize, Serialize)]
pub struct Node(
    /// The node id.
    pub u64,
    /// The parent's node id.
    pub u64,
    /// The name in the parent.
    pub CString,
    /// The lookup count.
    pub u64,
    /// The fields of a [`FileId`] in their order, with the birth time as two.
    pub (u64, u64, i64, u32, u16),
);

/// Identifies a file on the host.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct FileId {
    /// `st_dev`.
    #[serde(rename = "device")]
    pub device: u64,
    /// `st_ino`.
    #[serde(rename = "inode")]
    pub inode: u64,
    /// In seconds and nanoseconds.
    #[serde(rename = "born")]
    pub birth_time: (i64, u32),
    /// The `S_IFMT` bits of `st_mode`.
    #[serde(rename = "kind")]
    pub file_type: u16,
}

/// A regular file that the guest has open and that has no name, so a restore must create it.
#[derive(Deserialize, Serialize)]
pub struct UnlinkedFile {
    /// The node id.
    #[serde(rename = "node")]
    pub node: u64,
    /// The lookup count.
    #[serde(rename = "lookups")]
    pub lookups: u64,
    /// `st_mode` on the host.
    #[serde(rename = "mode")]
    pub mode: u16,
    /// The user and the group on the host.
    #[serde(rename = "owner")]
    pub owner: [u32; 2],
    /// The whole file.
    #[serde(rename = "contents", with = "serde_bytes")]
    pub contents: Vec<u8>,
}

/// An open file or directory.
#[derive(Deserialize, Serialize)]
pub struct Handle {
    /// The FUSE file handle.
    #[serde(rename = "handle")]
    pub handle: usize,
    /// The node id.
    #[serde(rename = "node")]
    pub node: u64,
    /// The `open(2)` flags on the host: the access mode, and perhaps `O_APPEND`.
    #[serde(rename = "access")]
    pub access: u32,
}

/// The state of file locking.
#[derive(Clone, Deserialize, Serialize)]
pub struct Locks {
    /// The locks that the guest holds.
    #[serde(rename = "held")]
    pub held: Vec<Lock>,
    /// The `unique` ids of the latest requests that the guest has interrupted.
    #[serde(rename = "interrupted")]
    pub interrupted: VecDeque<u64>,
}

/// An open file description on the host that holds some of a guest's locks.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub enum LockDescription {
    /// That of the file with this handle, which has a `flock`.
    #[serde(rename = "flock")]
    Flock(u64),
    /// That with the POSIX locks on this node of this owner.
    #[serde(rename = "owner")]
    Owner(u64, u64),
    /// That which keeps all other parties from locking this node.
    #[serde(rename = "exclusion")]
    Exclusion(u64),
}

/// A POSIX lock or a `flock`.
#[derive(Clone, Deserialize, Serialize)]
pub struct Lock {
    /// The file handle through which the lock was taken.
    #[serde(rename = "handle")]
    pub handle: u64,
    /// The FUSE lock owner of a POSIX lock. A `flock` has none.
    #[serde(rename = "owner")]
    pub owner: Option<u64>,
    /// The offset of the first locked byte.
    #[serde(rename = "first")]
    pub first: u64,
    /// The offset of the last locked byte.
    #[serde(rename = "last")]
    pub last: u64,
    /// `F_RDLCK` or `F_WRLCK`.
    #[serde(rename = "kind")]
    pub kind: u32,
}

/// What a range of the DAX window maps. Ranges that continue each other have equal values.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
pub struct Mapping {
    /// The node id.
    #[serde(rename = "node")]
    pub node: u64,
    /// The offset in the file minus the offset in the window, wrapping.
    #[serde(rename = "shift")]
    pub shift: u64,
    /// Whether the guest may store to the range.
    #[serde(rename = "writable")]
    pub writable: bool,
}

/// How the guest's view of a file's owner and mode differs from the host's.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct OwnerRecord {
    /// The user, or `u32::MAX` for the host's.
    #[serde(rename = "uid")]
    pub uid: u32,
    /// The group, or `u32::MAX` for the host's.
    #[serde(rename = "gid")]
    pub gid: u32,
    /// The bits of `st_mode` that only the guest sees.
    #[serde(rename = "added")]
    pub added: u32,
    /// The bits of `st_mode` that only the host sees.
    #[serde(rename = "removed")]
    pub removed: u32,
    /// The device number.
    #[serde(rename = "rdev")]
    pub rdev: u32,
}

/// A file whose writeback the server merges with other writers' changes.
#[derive(Deserialize, Serialize)]
pub struct MappedFile {
    /// The node id.
    #[serde(rename = "node")]
    pub node: u64,
    /// The handles through which the guest could map the file for writing.
    #[serde(rename = "handles")]
    pub handles: Vec<u64>,
    /// The index of each page that the guest has read or written back, and the low 64 bits of the
    /// XXH3-128 of the page at that time.
    #[serde(rename = "hashes")]
    pub page_hashes: Vec<(u64, u64)>,
}
