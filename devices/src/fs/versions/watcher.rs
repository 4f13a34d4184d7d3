//! Enters the changes that the host makes by itself into the version table.

use std::collections::HashMap;
use std::ffi::CStr;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::fs::inotify::{self, ReadFlags, WatchFlags};
use rustix::io::Errno;

use super::{Change, VersionTable};
use crate::fs::nodes::{Nodes, Root, stat};
use crate::inotify::{Inotify, Listener};
use crate::sandbox::Role;
use crate::warn_limited;

/// How often guests look again regardless, for what inotify doesn't report.
const SWEEP: Duration = Duration::from_secs(60);
const ENTRIES: WatchFlags = WatchFlags::CREATE.union(WatchFlags::DELETE).union(WatchFlags::MOVE);
const FILES: WatchFlags =
    WatchFlags::MODIFY.union(WatchFlags::ATTRIB).union(WatchFlags::CLOSE_WRITE);

#[derive(Default)]
struct Watches {
    by_node: HashMap<u64, i32>,
    nodes: HashMap<i32, u64>,
}

struct Shared {
    inotify: Inotify,
    table: Arc<VersionTable>,
    root: Root,
    nodes: Arc<Mutex<Nodes>>,
    watches: Mutex<Watches>,
}

/// Watches directories from a thread of its own, until it is dropped.
pub(in crate::fs) struct Watcher {
    _listener: Listener,
    shared: Arc<Shared>,
}

impl Watcher {
    pub(super) fn start(
        table: Arc<VersionTable>,
        root: Root,
        nodes: Arc<Mutex<Nodes>>,
    ) -> io::Result<Self> {
        let (inotify, watches) = (Inotify::new()?, Mutex::default());
        let shared = Arc::new(Shared { inotify, table, root, nodes, watches });
        let ours = shared.clone();
        // It opens directories only with `O_PATH`, which takes no rule.
        let _listener =
            shared.inotify.listen("virtio-fs-watch", Role::Files(Vec::new()), move || {
                ours.announce_events();
                Some(ours.table.sweep(SWEEP))
            })?;
        Ok(Self { _listener, shared })
    }

    pub(super) fn watches(&self, directory: u64) -> bool {
        self.shared.watches.lock().by_node.contains_key(&directory)
    }

    /// Returns whether the directory at `path` is now watched.
    pub(super) fn watch(&self, directory: u64, path: &str) -> bool {
        // Held throughout, or the first event could find no node.
        let mut watches = self.shared.watches.lock();
        match inotify::add_watch(&self.shared.inotify, path, ENTRIES | FILES) {
            // One directory can be two nodes, and the first has the watch.
            Ok(watch) if *watches.nodes.entry(watch).or_insert(directory) == directory => {
                watches.by_node.insert(directory, watch);
                return true;
            }
            Err(Errno::NOSPC) => warn_limited!(
                "the guest can't cache some directories; raise fs.inotify.max_user_watches"
            ),
            _ => {}
        }
        false
    }

    pub(in crate::fs) fn unwatch(&self, directory: u64) {
        let mut watches = self.shared.watches.lock();
        if let Some(watch) = watches.by_node.remove(&directory) {
            watches.nodes.remove(&watch);
            let _ = inotify::remove_watch(&self.shared.inotify, watch);
        }
    }
}

impl Shared {
    fn announce_events(&self) {
        let mut missed = None;
        self.inotify.drain(|watch, flags, name| {
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                missed = Some(Change::Contents);
            }
            let directory = self.watches.lock().nodes.get(&watch).copied();
            if directory.is_some_and(|directory| self.announce(directory, flags, name).is_err()) {
                missed.get_or_insert(Change::Attributes);
            }
        });
        missed.into_iter().for_each(|change| self.table.advance_all(change));
    }

    /// Fails if there is no telling which file has changed.
    fn announce(&self, directory: u64, flags: ReadFlags, name: Option<&CStr>) -> Result<(), Errno> {
        let Some(name) = name else {
            self.table.advance(directory, Change::Attributes);
            return Ok(());
        };
        if flags.bits() & ENTRIES.bits() != 0 {
            self.table.advance(directory, Change::Contents);
        }
        if flags.intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM) {
            return Ok(());
        }
        let fd = self.nodes.lock().fd(directory)?;
        // If the name is gone already, a later event says so.
        if let Ok(file) = stat(fd, name) {
            let is_written = flags.contains(ReadFlags::MODIFY);
            let change = if is_written { Change::Contents } else { Change::Attributes };
            self.table.advance(self.root.slot_of(&file), change);
        }
        Ok(())
    }
}
