//! What all queues share, from a mount to its unmount.
//!
//! The locks guard tables, and are not held across a call to the host's file system unless a
//! comment says why. So queues work side by side.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::{Mutex, RwLock};
use rangemap::RangeMap;
use rustix::io::{Errno, Result};
use slab::Slab;

use super::dax::Mapping;
use super::files::OpenFile;
use super::locks::Locks;
use super::nodes::{Nodes, Root};
use super::protocol::*;
use super::versions::Watcher;
use super::{Access, Cache, Options};
use crate::regions::{CHUNK, Mapper};

const MAX_PAGES: u16 = 256;

pub(super) struct Server {
    pub(super) root: Root,
    pub(super) options: Options,
    pub(super) mapper: Option<Arc<dyn Mapper>>,
    pub(super) nodes: Arc<Mutex<Nodes>>,
    pub(super) files: RwLock<Slab<Arc<OpenFile>>>,
    pub(super) locks: Locks,
    /// What is in the DAX window.
    pub(super) mappings: Mutex<RangeMap<u64, Mapping>>,
    /// Present while the guest checks the version table.
    pub(super) watcher: RwLock<Option<Watcher>>,
    /// Whether new files can be given to the guest user who makes them.
    pub(super) is_root: bool,
    /// Whether the guest may have changed anything.
    pub(super) is_dirty: AtomicBool,
    /// The flags of `INIT` that both sides have.
    pub(super) agreed: AtomicU64,
}

impl Server {
    pub(super) fn new(root: Root, options: Options, mapper: Option<Arc<dyn Mapper>>) -> Self {
        Self {
            nodes: Arc::new(Mutex::new(Nodes::new(&root, &options.access))),
            root,
            options,
            mapper,
            files: RwLock::default(),
            locks: Locks::default(),
            mappings: Mutex::default(),
            watcher: RwLock::default(),
            is_root: rustix::process::geteuid().is_root(),
            is_dirty: false.into(),
            agreed: 0.into(),
        }
    }

    pub(super) fn has(&self, flag: u64) -> bool {
        self.agreed.load(Relaxed) & flag != 0
    }

    /// The one gate for everything that changes the directory.
    pub(super) fn begin_change(&self) -> Result<()> {
        if !matches!(self.options.access, Access::ReadWrite) {
            return Err(Errno::ROFS);
        }
        if !self.is_dirty.load(Relaxed) {
            self.is_dirty.store(true, Relaxed);
        }
        Ok(())
    }

    fn offer(&self) -> u64 {
        use init::*;
        let Options { cache, writeback, xattr, is_layer, window, .. } = &self.options;
        let basics = ASYNC_READ | ASYNC_DIO | BIG_WRITES | MAX_PAGES | PARALLEL_DIROPS | INIT_EXT;
        let semantics = HANDLE_KILLPRIV_V2 | DIRECT_IO_ALLOW_MMAP | ALLOW_IDMAP;
        // Attributes that can't be kept are not worth sending with a listing.
        let caching = match cache {
            Cache::Never => AUTO_INVAL_DATA,
            Cache::Auto(_) => AUTO_INVAL_DATA | DO_READDIRPLUS | READDIRPLUS_AUTO,
            Cache::Always => CACHE_SYMLINKS | DO_READDIRPLUS | READDIRPLUS_AUTO,
            Cache::Shared(_) => {
                AUTO_INVAL_DATA | CACHE_SYMLINKS | DO_READDIRPLUS | READDIRPLUS_AUTO
            }
        };
        let optional = [
            (*writeback, WRITEBACK_CACHE),
            (*xattr, POSIX_ACL | DONT_MASK | SETXATTR_EXT),
            (!is_layer, POSIX_LOCKS | FLOCK_LOCKS | SUBMOUNTS),
            (window.is_some(), MAP_ALIGNMENT),
        ];
        let optional = optional.into_iter().filter(|(is_on, _)| *is_on);
        optional.fold(basics | semantics | caching, |all, (_, flags)| all | flags)
    }

    pub(super) fn init(&self, guest: InitIn, flags2: u32) -> Result<InitOut> {
        if guest.major != MAJOR || guest.minor < OLDEST_MINOR {
            return Err(Errno::PROTO);
        }
        self.forget_all();
        let has_more = u64::from(guest.flags) & init::INIT_EXT != 0;
        let wanted = u64::from(guest.flags) | if has_more { u64::from(flags2) << 32 } else { 0 };
        let has_table = wanted & init::VERSION_TABLE != 0 && self.show_table();
        let agreed = wanted & self.offer() | if has_table { init::VERSION_TABLE } else { 0 };
        self.agreed.store(agreed, Relaxed);
        Ok(InitOut {
            major: MAJOR,
            minor: MINOR,
            max_readahead: guest.max_readahead,
            flags: agreed as u32,
            flags2: (agreed >> 32) as u32,
            max_background: 64,
            congestion_threshold: 48,
            max_write: u32::from(MAX_PAGES) * 4096,
            time_gran: 1,
            max_pages: MAX_PAGES,
            map_alignment: CHUNK.ilog2() as u16,
            ..Default::default()
        })
    }

    /// Lets go of every file.
    pub(super) fn forget_all(&self) {
        self.agreed.store(0, Relaxed);
        *self.watcher.write() = None;
        *self.nodes.lock() = Nodes::new(&self.root, &self.options.access);
        *self.files.write() = Slab::new();
        self.locks.clear();
        self.empty_window();
    }

    pub(super) fn forget(&self, node: u64, lookups: u64) {
        let is_gone = self.nodes.lock().forget(node, lookups);
        if is_gone && self.has(init::VERSION_TABLE) {
            self.watcher.read().iter().for_each(|watcher| watcher.unwatch(node));
        }
    }
}

pub(super) fn errno(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}
