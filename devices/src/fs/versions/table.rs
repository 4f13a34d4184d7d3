//! The version table: memory that the server writes and the guest reads.
//!
//! The low bits of a node's id select its table slot. Nodes that share a table slot only cause each
//! other needless requests, so there is nothing to allocate or free.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use ringlet_virtqueue::DeviceMemory;
use rustix::fs::{self, MemfdFlags, SealFlags};

use crate::regions::{Source, Window};

pub(in crate::fs) const TABLE_SLOTS: u64 = 1 << 16;
pub(in crate::fs) const SIZE: u64 = TABLE_SLOTS * size_of::<TableSlot>() as u64;

/// The version of the last change to the attributes, and that of the last change to the contents.
type TableSlot = [AtomicU64; 2];

#[derive(Clone, Copy, PartialEq)]
pub(in crate::fs) enum Change {
    Attributes,
    /// A file's bytes or a directory's entries, and so its attributes too.
    Contents,
    /// A file's bytes alone, since the guest is about to get its attributes.
    Pages,
}

pub(in crate::fs) struct VersionTable {
    file: OwnedFd,
    window: Window,
    latest: AtomicU64,
}

impl VersionTable {
    /// A table whose versions come after `latest`.
    pub(super) fn new(latest: u64) -> io::Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = fs::memfd_create("virtio-fs-versions", flags)?;
        fs::ftruncate(&file, SIZE)?;
        // A daemon's frontend gets the memfd too, and must not be able to shrink it.
        fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        let window = Window::new(SIZE)?;
        window.map(0..SIZE, Some(Source { file: file.as_fd(), offset: 0, writable: true }))?;
        Ok(Self { file, window, latest: latest.into() })
    }

    fn slots(&self) -> &[TableSlot] {
        let start = std::ptr::with_exposed_provenance(self.window.start());
        // SAFETY: the window maps this many table slots until it is dropped, and the file can't
        // shrink. The server accesses them as atomics, and the guest only reads them.
        unsafe { std::slice::from_raw_parts(start, TABLE_SLOTS as usize) }
    }

    /// The latest version. Whatever is read from a file after this call includes every change up to
    /// that version.
    pub(in crate::fs) fn now(&self) -> u64 {
        self.latest.load(SeqCst)
    }

    pub(super) fn next(&self) -> u64 {
        self.latest.fetch_add(1, SeqCst) + 1
    }

    /// Gives the table slot of `node` a new version.
    pub(in crate::fs) fn advance(&self, node: u64, change: Change) {
        let [changed, written] = &self.slots()[(node % TABLE_SLOTS) as usize];
        let version = self.next();
        if change != Change::Attributes {
            written.fetch_max(version, SeqCst);
        }
        if change != Change::Pages {
            changed.fetch_max(version, SeqCst);
        }
    }
}

impl AsFd for VersionTable {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
