//! The version table: memory that the server writes and the guest reads.
//!
//! A node's slot is given by the low bits of its id. Nodes that share a slot only cause each other
//! needless requests, so there is nothing to allocate or free.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use ringlet_virtqueue::DeviceMemory;
use rustix::fs::{self, MemfdFlags, SealFlags};

use crate::regions::{Source, Window};

pub(in crate::fs) const SLOTS: u64 = 1 << 16;
pub(in crate::fs) const SIZE: u64 = SLOTS * size_of::<Slot>() as u64;

/// The versions of the last change to the attributes, and of the last to the contents.
type Slot = [AtomicU64; 2];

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
        // A daemon's VMM gets the file too.
        fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        let window = Window::new(SIZE)?;
        window.map(0..SIZE, Some(Source { file: file.as_fd(), offset: 0, writable: true }))?;
        Ok(Self { file, window, latest: latest.into() })
    }

    fn slots(&self) -> &[Slot] {
        let start = std::ptr::with_exposed_provenance(self.window.start());
        // SAFETY: the window maps this many slots until it is dropped, and the file can't shrink.
        // The server treats them as atomics, and the guest only reads them.
        unsafe { std::slice::from_raw_parts(start, SLOTS as usize) }
    }

    /// What is read after this has every change whose version is at most the result.
    pub(in crate::fs) fn now(&self) -> u64 {
        self.latest.load(SeqCst)
    }

    pub(super) fn next(&self) -> u64 {
        self.latest.fetch_add(1, SeqCst) + 1
    }

    /// Marks the slot of `node` as changed.
    pub(in crate::fs) fn advance(&self, node: u64, change: Change) {
        let [changed, written] = &self.slots()[(node % SLOTS) as usize];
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
