//! Passes inotify's events on to a guest that watches files of the share.
//!
//! The guest's kernel sends `WATCH` for each inode that gets a watch, and keeps one `WAIT_EVENTS`
//! request outstanding. It raises the events for its own changes by itself, so those are left out.

use std::collections::{HashMap, VecDeque};
use std::ffi::{CStr, CString};
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Mutex, MutexGuard};
use ringlet_sys::event::{self, EventFd};
use ringlet_sys::inotify::Inotify;
use ringlet_sys::warn_limited;
use ringlet_virtqueue::{Readable, Writable};
use rustix::event::epoll::EventFlags;
use rustix::fs::inotify::{self, ReadFlags, WatchFlags};
use rustix::io::{Errno, Result};
use zerocopy::IntoBytes;

use super::nodes::{Nodes, stat};
use super::protocol::{opcode::*, *};
use super::server::Server;
use crate::runtime::Poller;

/// As in Linux. Past this many events, the guest learns only that it has missed some.
const MAX_QUEUED: usize = 16384;
const EVENTS: WatchFlags = WatchFlags::ALL_EVENTS
    .difference(WatchFlags::ACCESS)
    .difference(WatchFlags::OPEN)
    .difference(WatchFlags::CLOSE_NOWRITE)
    .union(WatchFlags::EXCL_UNLINK);
/// Sets the cookies of the host's renames apart from the guest's, which count up from 1.
const HOST_COOKIE: u32 = 1 << 31;
/// Two names, or a name and as much of a symlink's target.
const MAX_NAMES_LEN: usize = 512;

#[derive(PartialEq)]
struct Event {
    node: u64,
    flags: ReadFlags,
    cookie: u32,
    /// Empty if the event is about the node itself.
    name: CString,
}

impl Event {
    fn about(node: u64, flags: ReadFlags) -> Self {
        Self { node, flags, cookie: 0, name: CString::default() }
    }

    fn encode(&self) -> Vec<u8> {
        let name = self.name.as_bytes_with_nul();
        let header = WatchEvent {
            nodeid: self.node,
            mask: self.flags.bits(),
            cookie: if self.cookie == 0 { 0 } else { self.cookie | HOST_COOKIE },
            namelen: name.len() as u32 - 1,
            padding: 0,
        };
        let mut bytes = [header.as_bytes(), name].concat();
        bytes.resize(bytes.len().next_multiple_of(8), 0);
        bytes
    }
}

/// The files that a request of the guest may change.
struct OwnChange {
    /// The file of the request, or else the directories of its `names`.
    nodes: Vec<u64>,
    names: Vec<CString>,
    /// The files that had those names, and the one that gets a link.
    named: Vec<u64>,
}

impl OwnChange {
    fn of(header: &InHeader, args: Readable, nodes: &Mutex<Nodes>) -> Option<Self> {
        let mut change = Self { nodes: vec![header.nodeid], names: Vec::new(), named: Vec::new() };
        let mut fields = args;
        let (fixed_len, count) = match header.opcode {
            SETATTR | WRITE | FALLOCATE | SETXATTR | REMOVEXATTR | FLUSH | RELEASE
            | SETUPMAPPING => {
                return Some(change);
            }
            COPY_FILE_RANGE => {
                change.nodes.push(fields.take::<CopyFileRangeIn>()?.nodeid_out);
                return Some(change);
            }
            SYMLINK | UNLINK | RMDIR => (0, 1),
            MKNOD => (size_of::<MknodIn>(), 1),
            MKDIR => (size_of::<MkdirIn>(), 1),
            CREATE => (size_of::<CreateIn>(), 1),
            LINK => (size_of::<u64>(), 1),
            RENAME => (size_of::<u64>(), 2),
            RENAME2 => (size_of::<Rename2In>(), 2),
            _ => return None,
        };
        match header.opcode {
            LINK => change.named.push(fields.take()?),
            RENAME | RENAME2 => change.nodes.push(fields.take()?),
            _ => {}
        }
        let mut bytes = [0; MAX_NAMES_LEN];
        args.skip(fixed_len).copy_to(&mut bytes);
        let names = bytes.split(|&byte| byte == 0).take(count);
        change.names = names.filter_map(|name| CString::new(name).ok()).collect();
        let nodes = nodes.lock();
        let places = change.nodes.iter().zip(&change.names);
        change.named.extend(places.filter_map(|(&parent, name)| nodes.named(parent, name)));
        Some(change)
    }

    fn has_caused(&self, event: &Event, nodes: &Nodes) -> bool {
        let files = if self.names.is_empty() { &self.nodes } else { &self.named };
        if event.name.is_empty() {
            return files.contains(&event.node);
        }
        self.nodes.iter().zip(&self.names).any(|place| place == (&event.node, &event.name))
            || nodes.named(event.node, &event.name).is_some_and(|file| files.contains(&file))
    }
}

#[derive(Default)]
struct Watches {
    by_node: HashMap<u64, i32>,
    /// A file that two mounts show is two nodes with one watch.
    nodes: HashMap<i32, Vec<u64>>,
    queue: VecDeque<Event>,
    has_overflowed: bool,
}

impl Watches {
    fn push(&mut self, event: Event) {
        if self.queue.len() >= MAX_QUEUED {
            self.has_overflowed = true;
        } else if self.queue.back() != Some(&event) {
            self.queue.push_back(event);
        }
    }
}

pub(super) struct HostEvents {
    inotify: Inotify,
    /// Lock this before the server's `nodes`.
    watches: Mutex<Watches>,
    /// Signalled when a waiting request has something to learn that `inotify` no longer shows.
    wake: Arc<EventFd>,
}

impl HostEvents {
    /// Wakes the worker of `poller` when its waiting request may have an answer.
    pub(super) fn wake_worker(&self, poller: &Poller) -> io::Result<()> {
        poller.watch(&self.inotify, 0, EventFlags::IN)?;
        poller.watch(&*self.wake, 0, EventFlags::IN)
    }

    fn announce(&self) {
        let _ = event::signal(&self.wake);
    }

    pub(super) fn unwatch(&self, node: u64) {
        let mut watches = self.watches.lock();
        let Some(watch) = watches.by_node.remove(&node) else { return };
        let nodes = watches.nodes.entry(watch).or_default();
        nodes.retain(|&other| other != node);
        if nodes.is_empty() {
            watches.nodes.remove(&watch);
            let _ = inotify::remove_watch(&self.inotify, watch);
        }
    }

    pub(super) fn watched_nodes(&self) -> Vec<u64> {
        self.watches.lock().by_node.keys().copied().collect()
    }
}

impl Server {
    pub(super) fn host_events(&self) -> Option<&HostEvents> {
        self.host_events.get()
    }

    fn start_host_events(&self) -> io::Result<&HostEvents> {
        if let Some(events) = self.host_events() {
            return Ok(events);
        }
        let events =
            HostEvents { inotify: Inotify::new()?, watches: Mutex::default(), wake: event::new()? };
        Ok(self.host_events.get_or_init(|| events))
    }

    /// Reports the changes to `node` from now on, until the guest forgets the node.
    pub(super) fn watch_for_guest(&self, node: u64) -> Result<()> {
        let events = self.start_host_events().map_err(|error| {
            warn_limited!("the guest won't hear of changes to a share: {error}");
            Errno::MFILE
        })?;
        let mut watches = events.watches.lock();
        if watches.by_node.contains_key(&node) {
            return Ok(());
        }
        let watch = inotify::add_watch(&events.inotify, self.proc_path(&*self.fd(node)?), EVENTS);
        if watch == Err(Errno::NOSPC) {
            warn_limited!(
                "the guest won't hear of some changes; raise fs.inotify.max_user_watches"
            );
        }
        watches.by_node.insert(node, watch?);
        watches.nodes.entry(watch?).or_default().push(node);
        Ok(())
    }

    /// Ends all watches of this mount for good, and has the waiting request fail.
    pub(super) fn stop_watching(&self) {
        self.features.fetch_and(!init::WATCHES, Relaxed);
        let Some(events) = self.host_events() else { return };
        for watch in std::mem::take(&mut *events.watches.lock()).nodes.into_keys() {
            let _ = inotify::remove_watch(&events.inotify, watch);
        }
        events.announce();
    }

    /// Gives a restored guest its watches again, and tells it that it may have missed changes.
    pub(super) fn resume_watches(&self, nodes: Vec<u64>) -> io::Result<()> {
        self.start_host_events()?.watches.lock().has_overflowed = true;
        for node in nodes {
            let _ = self.watch_for_guest(node);
        }
        Ok(())
    }

    /// Queues what inotify has, except for the effects of `own`.
    fn collect_events(&self, events: &HostEvents, watches: &mut Watches, own: Option<&OwnChange>) {
        let mut found = Vec::new();
        events.inotify.drain_with_cookies(|watch, flags, name, cookie| {
            watches.has_overflowed |= flags.contains(ReadFlags::QUEUE_OVERFLOW);
            if flags.contains(ReadFlags::IGNORED) {
                for node in watches.nodes.remove(&watch).into_iter().flatten() {
                    watches.by_node.remove(&node);
                }
            } else if name.is_none_or(|name| self.options.filter.shows(name)) {
                let name = name.map(CStr::to_owned).unwrap_or_default();
                let event = |&node| Event { node, flags, cookie, name: name.clone() };
                found.extend(watches.nodes.get(&watch).into_iter().flatten().map(event));
            }
        });
        for event in found {
            if own.is_some_and(|own| own.has_caused(&event, &self.nodes.lock())) {
                continue;
            }
            let deleted = self.deleted_by(&event).filter(|node| watches.by_node.contains_key(node));
            watches.push(event);
            if let Some(node) = deleted {
                watches.push(Event::about(node, ReadFlags::DELETE_SELF));
            }
        }
    }

    /// The node that has just lost its last name. Linux sends no `DELETE_SELF` for as long as the
    /// server has a file descriptor for it.
    fn deleted_by(&self, event: &Event) -> Option<u64> {
        let node = match event.flags - ReadFlags::ISDIR {
            ReadFlags::ATTRIB if event.name.is_empty() => event.node,
            ReadFlags::DELETE => self.nodes.lock().named(event.node, &event.name)?,
            _ => return None,
        };
        let fd = self.nodes.lock().get(node).ok()?.fd()?;
        (stat(fd, c"").ok()?.stx_nlink == 0).then_some(node)
    }

    /// Serves a request with `serve`, and keeps the events that this causes from the guest.
    pub(super) fn without_echo(
        &self,
        header: &InHeader,
        args: Readable,
        serve: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        let Some(events) = self.host_events() else { return serve() };
        let Some(own) = OwnChange::of(header, args, &self.nodes) else { return serve() };
        // Another queue's request must not collect the events meanwhile, unless that would make it wait
        // for a disk. An echo does less harm than that.
        let mut watches = events.watches.lock();
        self.collect_events(events, &mut watches, None);
        let result = match header.opcode {
            FALLOCATE | COPY_FILE_RANGE => MutexGuard::unlocked(&mut watches, serve),
            _ => serve(),
        };
        self.collect_events(events, &mut watches, result.is_ok().then_some(&own));
        if !watches.queue.is_empty() || watches.has_overflowed {
            events.announce();
        }
        result
    }

    /// Answers `WAIT_EVENTS`, or fails with EAGAIN while there is no event.
    pub(super) fn take_events(&self, mut out: Writable) -> Result<usize> {
        let events = self.host_events().ok_or(Errno::INVAL)?;
        event::take(&events.wake);
        if !self.has_feature(init::WATCHES) {
            return Err(Errno::NOTCONN);
        }
        let mut watches = events.watches.lock();
        self.collect_events(events, &mut watches, None);
        if watches.queue.is_empty() && std::mem::take(&mut watches.has_overflowed) {
            let overflow = |&node| Event::about(node, ReadFlags::QUEUE_OVERFLOW);
            watches.queue = watches.by_node.keys().map(overflow).collect();
        }
        let mut len = 0;
        while let Some(bytes) = watches.queue.front().map(Event::encode) {
            if bytes.len() > out.len() {
                return if len == 0 { Err(Errno::INVAL) } else { Ok(len) };
            }
            out.put(&bytes[..]).ok_or(Errno::INVAL)?;
            len += bytes.len();
            watches.queue.pop_front();
        }
        if len == 0 { Err(Errno::AGAIN) } else { Ok(len) }
    }
}
