//! Enters the changes to the host's files into the version table, whoever made them.
//!
//! Linux queues an inotify event before the call that caused it returns. So once the queue has been
//! emptied, the table has every change so far. That is done before each reply and at no other time,
//! so a busy host never wakes an idle VM.

use std::collections::HashMap;
use std::ffi::CStr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringlet_sys::inotify::{Inotify, MAX_EVENTS};
use ringlet_sys::warn_limited;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, ReadFlags, WatchFlags};
use rustix::io::Errno;

use super::Change;
use crate::fs::MountTable;
use crate::fs::nodes::Nodes;

/// How often the guest looks again regardless, for what inotify doesn't report.
const SWEEP: Duration = Duration::from_secs(10);
/// The user's other programs need watches too.
const MAX_WATCHES: usize = 1 << 15;
const ENTRIES: WatchFlags = WatchFlags::CREATE.union(WatchFlags::DELETE).union(WatchFlags::MOVE);
const FILES: WatchFlags =
    WatchFlags::MODIFY.union(WatchFlags::ATTRIB).union(WatchFlags::CLOSE_WRITE);

pub(in crate::fs) struct Watcher {
    inotify: Inotify,
    mounts: Option<MountTable>,
    watches: HashMap<u64, i32>,
    /// A directory that two mounts show is two nodes with one watch.
    directories: HashMap<i32, Vec<u64>>,
    last_sweep: Instant,
}

impl Watcher {
    pub(super) fn new(mounts: Option<MountTable>) -> std::io::Result<Self> {
        Ok(Self {
            inotify: Inotify::new()?,
            mounts,
            watches: HashMap::new(),
            directories: HashMap::new(),
            last_sweep: Instant::now(),
        })
    }

    pub(super) fn watches(&self, directory: u64) -> bool {
        self.watches.contains_key(&directory)
    }

    /// Returns whether the directory at `path` is now watched.
    pub(super) fn watch(&mut self, directory: u64, path: &str) -> bool {
        if self.watches.len() >= MAX_WATCHES {
            return false;
        }
        let outcome = inotify::add_watch(&self.inotify, path, ENTRIES | FILES);
        if outcome == Err(Errno::NOSPC) {
            warn_limited!(
                "the guest can't cache some directories; raise fs.inotify.max_user_watches"
            );
        }
        let Ok(watch) = outcome else { return false };
        self.watches.insert(directory, watch);
        self.directories.entry(watch).or_default().push(directory);
        true
    }

    pub(in crate::fs) fn unwatch(&mut self, directory: u64) {
        let Some(watch) = self.watches.remove(&directory) else { return };
        let directories = self.directories.entry(watch).or_default();
        directories.retain(|&other| other != directory);
        if directories.is_empty() {
            self.directories.remove(&watch);
            let _ = inotify::remove_watch(&self.inotify, watch);
        }
    }

    /// Announces every change that was made before this call.
    pub(super) fn catch_up(&mut self, nodes: &Mutex<Nodes>) {
        let mounts = self.mounts.as_ref().map_or(self.inotify.as_fd(), |file| file.as_fd());
        let mut sources =
            [PollFd::new(&self.inotify, PollFlags::IN), PollFd::new(&mounts, PollFlags::PRI)];
        let has_failed = poll(&mut sources, Some(&Timespec::default())).is_err();
        let [has_events, has_mounts] = sources.map(|fd| has_failed || !fd.revents().is_empty());
        if has_events {
            self.announce_events(&mut nodes.lock());
        }
        if has_mounts || self.last_sweep.elapsed() > SWEEP {
            self.last_sweep = Instant::now();
            nodes.lock().announce_all(false);
        }
    }

    fn announce_events(&mut self, nodes: &mut Nodes) {
        nodes.last_events = nodes.table.as_ref().map_or(0, |table| table.next());
        let mut were_lost = false;
        let mut count = 0;
        self.inotify.drain(|watch, flags, name| {
            count += 1;
            were_lost |= flags.contains(ReadFlags::QUEUE_OVERFLOW);
            for &directory in self.directories.get(&watch).into_iter().flatten() {
                announce(nodes, directory, flags, name);
            }
            // The kernel has ended this watch.
            if flags.contains(ReadFlags::IGNORED) {
                for directory in self.directories.remove(&watch).into_iter().flatten() {
                    self.watches.remove(&directory);
                    nodes.announce(directory, Change::Contents);
                }
            }
        });
        // With so many, some may be left for the next round.
        if were_lost || count >= MAX_EVENTS {
            nodes.announce_all(true);
        }
    }
}

fn announce(nodes: &mut Nodes, directory: u64, flags: ReadFlags, name: Option<&CStr>) {
    let Some(name) = name else { return nodes.announce(directory, Change::Attributes) };
    if flags.bits() & ENTRIES.bits() != 0 {
        nodes.announce(directory, Change::Contents);
    }
    if flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO)
        && !flags.contains(ReadFlags::ISDIR)
    {
        nodes.announce_link(directory, name);
    }
    let Some(id) = nodes.named(directory, name) else { return };
    if flags.intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM | ReadFlags::MOVED_TO) {
        nodes.leave_name(id);
    } else if flags.contains(ReadFlags::MODIFY) {
        nodes.announce(id, Change::Contents);
    } else {
        nodes.announce(id, Change::Attributes);
    }
}
