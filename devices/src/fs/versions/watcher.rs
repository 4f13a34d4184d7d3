//! Records the changes to the host's files in the version table, whoever has made them.
//!
//! Linux queues an inotify event before the call that caused it returns. So once the event queue
//! has been drained, the table has every change so far. The server drains it before each reply and
//! at no other time, so a busy host never wakes an idle VM.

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

use super::table::Change;
use crate::fs::nodes::Nodes;
use crate::fs::options::MountTable;

/// How often the guest revalidates everything, to see the changes that inotify doesn't report.
const REVALIDATION_INTERVAL: Duration = Duration::from_secs(10);
/// The most watches of one share. The kernel's limit is per user, and other programs need watches
/// too.
const MAX_WATCHES: usize = 1 << 15;
const ENTRY_EVENTS: WatchFlags =
    WatchFlags::CREATE.union(WatchFlags::DELETE).union(WatchFlags::MOVE);
const FILE_EVENTS: WatchFlags =
    WatchFlags::MODIFY.union(WatchFlags::ATTRIB).union(WatchFlags::CLOSE_WRITE);

pub(in crate::fs) struct Watcher {
    inotify: Inotify,
    mounts: Option<MountTable>,
    watches: HashMap<u64, i32>,
    /// A directory that two mounts show is two nodes with one watch.
    directories: HashMap<i32, Vec<u64>>,
    last_revalidation: Instant,
}

impl Watcher {
    pub(super) fn new(mounts: Option<MountTable>) -> std::io::Result<Self> {
        Ok(Self {
            inotify: Inotify::new()?,
            mounts,
            watches: HashMap::new(),
            directories: HashMap::new(),
            last_revalidation: Instant::now(),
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
        let result = inotify::add_watch(&self.inotify, path, ENTRY_EVENTS | FILE_EVENTS);
        if result == Err(Errno::NOSPC) {
            warn_limited!(
                "the guest can't cache some directories; raise fs.inotify.max_user_watches"
            );
        }
        let Ok(watch) = result else { return false };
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

    /// Records every change that was made before this call.
    pub(super) fn record_changes(&mut self, nodes: &Mutex<Nodes>) {
        let mounts = self.mounts.as_ref().map_or(self.inotify.as_fd(), |file| file.as_fd());
        let mut sources =
            [PollFd::new(&self.inotify, PollFlags::IN), PollFd::new(&mounts, PollFlags::PRI)];
        let has_failed = poll(&mut sources, Some(&Timespec::default())).is_err();
        let [has_events, has_mounts] = sources.map(|fd| has_failed || !fd.revents().is_empty());
        if has_events {
            self.read_events(&mut nodes.lock());
        }
        if has_mounts || self.last_revalidation.elapsed() > REVALIDATION_INTERVAL {
            self.last_revalidation = Instant::now();
            nodes.lock().invalidate_all(false);
        }
    }

    fn read_events(&mut self, nodes: &mut Nodes) {
        nodes.last_events_version = nodes.table.as_ref().map_or(0, |table| table.next());
        let mut were_lost = false;
        let mut count = 0;
        self.inotify.drain(|watch, flags, name| {
            count += 1;
            were_lost |= flags.contains(ReadFlags::QUEUE_OVERFLOW);
            for &directory in self.directories.get(&watch).into_iter().flatten() {
                apply_event(nodes, directory, flags, name);
            }
            // The kernel has removed this watch.
            if flags.contains(ReadFlags::IGNORED) {
                for directory in self.directories.remove(&watch).into_iter().flatten() {
                    self.watches.remove(&directory);
                    nodes.invalidate(directory, Change::Contents);
                }
            }
        });
        // After this many events, `drain` may have left some unread.
        if were_lost || count >= MAX_EVENTS {
            nodes.invalidate_all(true);
        }
    }
}

fn apply_event(nodes: &mut Nodes, directory: u64, flags: ReadFlags, name: Option<&CStr>) {
    let Some(name) = name else { return nodes.invalidate(directory, Change::Attributes) };
    if flags.bits() & ENTRY_EVENTS.bits() != 0 {
        nodes.invalidate(directory, Change::Contents);
    }
    if flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO)
        && !flags.contains(ReadFlags::ISDIR)
    {
        nodes.invalidate_link_target(directory, name);
    }
    let Some(id) = nodes.named(directory, name) else { return };
    if flags.intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM | ReadFlags::MOVED_TO) {
        nodes.mark_name_unverified(id);
    } else if flags.contains(ReadFlags::MODIFY) {
        nodes.invalidate(id, Change::Contents);
    } else {
        nodes.invalidate(id, Change::Attributes);
    }
}
