//! The state that all queues share, from a mount to its unmount.
//!
//! The locks guard tables, and are not held across a call to the host's file system unless a
//! comment says why. So queues run in parallel.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};
use rangemap::RangeMap;
use ringlet_state::fs::Mapping;
use rustix::io::{Errno, Result};
use slab::Slab;

use super::agent::AgentClient;
use super::appends::Appends;
use super::files::OpenFile;
use super::host_events::HostEvents;
use super::locks::Locks;
use super::nodes::{Nodes, Root};
use super::options::{Access, Cache, Options};
use super::owners::MemoryRecords;
use super::page_merge::PageMerger;
use super::protocol::*;
use super::size_watcher::SizeWatcher;
use super::versions::Watcher;
use crate::regions::{CHUNK, Mapper};

pub(super) struct Server {
    pub(super) root: Root,
    pub(super) options: Options,
    pub(super) mapper: Option<Arc<dyn Mapper>>,
    pub(super) nodes: Mutex<Nodes>,
    pub(super) files: RwLock<Slab<Arc<OpenFile>>>,
    pub(super) locks: Locks,
    pub(super) appends: Appends,
    pub(super) agent: Arc<AgentClient>,
    pub(super) page_merger: PageMerger,
    /// Set at the first use, to `None` if the watcher couldn't start.
    pub(super) size_watcher: OnceLock<Option<SizeWatcher>>,
    /// Set when the guest first watches a file.
    pub(super) host_events: OnceLock<HostEvents>,
    /// What each range of the DAX window maps.
    pub(super) mappings: Mutex<RangeMap<u64, Mapping>>,
    /// Present while the guest uses the version table. Lock this before `nodes`.
    pub(super) watcher: Mutex<Option<Watcher>>,
    pub(super) memory_records: RwLock<MemoryRecords>,
    /// Held while a file's mode is temporarily widened. See [`Self::with_owner_access`].
    pub(super) mode_widening: Mutex<()>,
    /// The server's effective user id.
    pub(super) uid: u32,
    /// Whether the guest may have changed anything.
    pub(super) is_dirty: AtomicBool,
    /// The `INIT` flags that guest and server have negotiated.
    pub(super) features: AtomicU64,
    /// Tells this mount's node ids from an earlier mount's. overlayfs stores the id of each file that it
    /// copies up, and at the next boot would take that for another file.
    pub(super) generation: AtomicU32,
}

impl Server {
    pub(super) fn new(root: Root, options: Options, mapper: Option<Arc<dyn Mapper>>) -> Self {
        Self {
            nodes: Mutex::new(Nodes::new(&root, &options)),
            agent: Arc::new(AgentClient::new(options.agent.clone())),
            page_merger: PageMerger::default(),
            size_watcher: OnceLock::new(),
            host_events: OnceLock::new(),
            root,
            options,
            mapper,
            files: RwLock::default(),
            locks: Locks::default(),
            appends: Appends::default(),
            mappings: Mutex::default(),
            watcher: Mutex::default(),
            memory_records: RwLock::default(),
            mode_widening: Mutex::default(),
            uid: rustix::process::geteuid().as_raw(),
            is_dirty: false.into(),
            features: 0.into(),
            generation: 0.into(),
        }
    }

    /// Whether any of these `INIT` flags was negotiated.
    pub(super) fn has_feature(&self, flag: u64) -> bool {
        self.features.load(Relaxed) & flag != 0
    }

    pub(super) fn is_root(&self) -> bool {
        self.uid == 0
    }

    /// Every request that changes the directory calls this first.
    pub(super) fn begin_change(&self) -> Result<()> {
        if !matches!(self.options.access, Access::ReadWrite) {
            return Err(Errno::ROFS);
        }
        if !self.is_dirty.load(Relaxed) {
            self.is_dirty.store(true, Relaxed);
        }
        Ok(())
    }

    /// The `INIT` flags to accept, of those that the guest has `wanted`.
    fn negotiate(&self, wanted: u64) -> u64 {
        use init::*;
        let Options { cache, writeback, xattr, .. } = self.options;
        let basics = ASYNC_READ | ASYNC_DIO | BIG_WRITES | MAX_PAGES | PARALLEL_DIROPS | INIT_EXT;
        let semantics = HANDLE_KILLPRIV_V2 | DIRECT_IO_ALLOW_MMAP | ALLOW_IDMAP;
        let has_table = wanted & VERSION_TABLE != 0 && self.start_table();
        // `READDIRPLUS` pays only if the guest may cache attributes.
        let listings = DO_READDIRPLUS | READDIRPLUS_AUTO;
        let caching = match cache {
            Cache::Shared if has_table => {
                VERSION_TABLE | AUTO_INVAL_DATA | CACHE_SYMLINKS | listings
            }
            Cache::Shared | Cache::Never => AUTO_INVAL_DATA,
            Cache::Auto(_) => AUTO_INVAL_DATA | listings,
            Cache::Always => CACHE_SYMLINKS | listings,
            Cache::Layer => AUTO_INVAL_DATA | CACHE_SYMLINKS | listings,
        };
        let is_coherent = self.options.is_coherent();
        let has_window = wanted & MAP_ALIGNMENT != 0 && self.options.window_size().is_some();
        let maps_all = wanted & DAX_SHARED_MMAP != 0;
        let mut offer = basics | semantics | caching;
        for (is_on, flags) in [
            (writeback, WRITEBACK_CACHE),
            (!writeback && cache != Cache::Always, WHOLE_APPENDS),
            (xattr, POSIX_ACL | DONT_MASK | SETXATTR_EXT),
            (cache != Cache::Layer, POSIX_LOCKS | FLOCK_LOCKS | FLOCK_DIRS | SUBMOUNTS | WATCHES),
            (has_window, MAP_ALIGNMENT),
            (has_window && is_coherent, if maps_all { DAX_SHARED_MMAP } else { HAS_INODE_DAX }),
        ] {
            if is_on {
                offer |= flags;
            }
        }
        wanted & offer
    }

    pub(super) fn init(&self, guest: InitIn, flags2: u32) -> Result<InitOut> {
        if guest.major != MAJOR || guest.minor < OLDEST_MINOR {
            return Err(Errno::PROTO);
        }
        self.forget_all();
        let has_more = u64::from(guest.flags) & init::INIT_EXT != 0;
        let wanted = u64::from(guest.flags) | if has_more { u64::from(flags2) << 32 } else { 0 };
        let features = self.negotiate(wanted);
        self.features.store(features, Relaxed);
        if self.is_layer() {
            self.generation.store(RandomState::new().hash_one(()) as u32, Relaxed);
        }
        Ok(InitOut {
            major: MAJOR,
            minor: MINOR,
            max_readahead: guest.max_readahead,
            flags: features as u32,
            flags2: (features >> 32) as u32,
            max_background: 64,
            congestion_threshold: 48,
            max_write: u32::from(MAX_PAGES) * 4096,
            time_gran: 1,
            max_pages: MAX_PAGES,
            map_alignment: CHUNK.ilog2() as u16,
            ..Default::default()
        })
    }

    /// Drops all nodes, open files, locks and mappings.
    pub(super) fn forget_all(&self) {
        self.features.store(0, Relaxed);
        *self.watcher.lock() = None;
        *self.nodes.lock() = Nodes::new(&self.root, &self.options);
        *self.files.write() = Slab::new();
        self.locks.clear();
        self.appends.load(Vec::new());
        self.page_merger.load(Vec::new());
        if let Some(watcher) = self.size_watcher() {
            watcher.clear();
        }
        self.stop_watching();
        self.unmap_window();
    }

    pub(super) fn forget(&self, node: u64, lookups: u64) {
        let is_gone = self.nodes.lock().forget(node, lookups);
        if is_gone && let Some(watcher) = &mut *self.watcher.lock() {
            watcher.unwatch(node);
        }
        if is_gone && let Some(events) = self.host_events() {
            events.unwatch(node);
        }
    }
}

pub(super) fn errno(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}
