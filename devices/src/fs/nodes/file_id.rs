//! How host files are told apart, and what kind of file system they are on.

use std::os::fd::AsFd;
use std::time::UNIX_EPOCH;

use ringlet_state::fs as state;
use rustix::fs::{self, FileType, Statx};
use rustix::io::{Errno, Result};

/// Identifies a file. The birth time tells it from a deleted file that had the same inode number.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::fs) struct FileId {
    pub(super) device: u64,
    pub(super) inode: u64,
    pub(super) birth_time: (i64, u32),
    pub(super) kind: u16,
}

impl From<FileId> for state::FileId {
    fn from(FileId { device, inode, birth_time, kind }: FileId) -> Self {
        Self { device, inode, birth_time, file_type: kind }
    }
}

impl From<state::FileId> for FileId {
    fn from(state::FileId { device, inode, birth_time, file_type }: state::FileId) -> Self {
        Self { device, inode, birth_time, kind: file_type }
    }
}

impl FileId {
    pub(in crate::fs) fn of(stat: &Statx) -> Self {
        Self {
            device: fs::makedev(stat.stx_dev_major, stat.stx_dev_minor),
            inode: stat.stx_ino,
            birth_time: (stat.stx_btime.tv_sec, stat.stx_btime.tv_nsec),
            kind: stat.stx_mode & libc::S_IFMT as u16,
        }
    }

    pub(in crate::fs) fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.kind.into())
    }

    /// Whether `stat` describes this file.
    pub(super) fn matches(&self, stat: &Statx, fs_kind: FsKind) -> bool {
        let other = Self::of(stat);
        // A copy-up gives a file a new birth time. A symbolic link needs the stricter check,
        // because the guest caches its target for good.
        if let FsKind::Overlay { first_seen } = fs_kind
            && self.birth_time <= first_seen
            && self.kind() != FileType::Symlink
        {
            return Self { birth_time: self.birth_time, ..other } == *self;
        }
        other == *self
    }
}

/// The kind of host file system that a file is on.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::fs) enum FsKind {
    /// A file system on a local disk.
    Disk,
    /// tmpfs, where a store to a mapping may leave the file's times as they are.
    Memory,
    /// overlayfs, which copies a file to its upper layer at the first change.
    Overlay {
        /// A time at which it was mounted. A file born later is in the upper layer, and so keeps its
        /// birth time.
        first_seen: (i64, u32),
    },
    /// Any other file system. Its files may change without an inotify event, as on NFS.
    Remote,
}

const BCACHEFS: u32 = 0xca45_1a4e;
const EROFS: u32 = 0xe0f5_e1e2;
const SQUASHFS: u32 = 0x7371_7368;
const ZFS: u32 = 0x2fc1_2fc1;
const DISKS: [u32; 8] = [
    libc::BTRFS_SUPER_MAGIC as u32,
    libc::EXT4_SUPER_MAGIC as u32,
    libc::F2FS_SUPER_MAGIC as u32,
    libc::XFS_SUPER_MAGIC as u32,
    BCACHEFS,
    EROFS,
    SQUASHFS,
    ZFS,
];

impl FsKind {
    pub(super) fn is_overlay(self) -> bool {
        matches!(self, Self::Overlay { .. })
    }

    /// Refuses procfs, where a guest could write to the server's memory through `self/mem`.
    pub(super) fn of(file: impl AsFd) -> Result<Self> {
        match fs::fstatfs(file)?.f_type {
            libc::PROC_SUPER_MAGIC => Err(Errno::ACCESS),
            libc::TMPFS_MAGIC => Ok(Self::Memory),
            libc::OVERLAYFS_SUPER_MAGIC => {
                let now = UNIX_EPOCH.elapsed().unwrap_or_default();
                Ok(Self::Overlay { first_seen: (now.as_secs() as i64, now.subsec_nanos()) })
            }
            magic if DISKS.contains(&(magic as u32)) => Ok(Self::Disk),
            _ => Ok(Self::Remote),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fs::nodes::stat;

    #[test]
    fn on_an_overlay_only_an_old_file_may_get_a_new_birth_time() {
        let current = stat(fs::CWD, c".").unwrap();
        let recorded = FileId { birth_time: (100, 0), ..FileId::of(&current) };
        assert!(recorded.matches(&current, FsKind::Overlay { first_seen: (101, 0) }));
        assert!(!recorded.matches(&current, FsKind::Overlay { first_seen: (99, 0) }));
        assert!(!recorded.matches(&current, FsKind::Disk));
    }
}
