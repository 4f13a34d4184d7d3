//! Tells a stock guest that uses DAX when the size of a file that it has open changes.
//!
//! A DAX read sends no request, so the guest would stop at the old end of the file for ever, and
//! Linux's virtio-fs driver takes no notifications. So a thread watches the open files with inotify,
//! and has the agent `stat` those whose size has changed.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use ringlet_sys::event::{self, EventFd};
use ringlet_sys::inotify::Inotify;
use ringlet_sys::{threads, warn_limited};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, ReadFlags, WatchFlags};
use rustix::fs::{FileType, fstat};

use super::agent::AgentClient;
use super::files::OpenFile;
use super::nodes::{kind, stat};
use super::protocol::init;
use super::server::Server;

/// The pause between two rounds, in which the kernel merges the events of a busy file.
const ROUND_INTERVAL: Duration = Duration::from_millis(10);
/// The pause after a round in which the agent didn't reply.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

struct WatchedFile {
    /// The host's file descriptor for each of the guest's handles.
    fds: Vec<Arc<OwnedFd>>,
    watch: i32,
    /// The inode number that the guest sees.
    inode: u64,
    /// The size that the guest is known to have.
    guest_size: u64,
    /// Whether the host's size may differ from `guest_size`.
    needs_check: bool,
}

impl WatchedFile {
    /// The host's size, if the guest has another.
    fn new_size(&self) -> Option<u64> {
        let size = fstat(self.fds.first()?).ok()?.st_size as u64;
        (size != self.guest_size).then_some(size)
    }
}

/// What the thread shares with the server.
struct Shared {
    inotify: Inotify,
    /// Starts a round.
    wake: Arc<EventFd>,
    must_stop: AtomicBool,
    agent: Arc<AgentClient>,
    /// By node id.
    files: Mutex<HashMap<u64, WatchedFile>>,
}

impl Shared {
    fn wake(&self) {
        event::signal(&self.wake).expect("an eventfd of our own takes a write");
    }

    /// Has the guest fetch the new size of each file that `select` picks. Returns false if the agent
    /// didn't reply.
    fn refresh(&self, select: impl Fn(u64, &WatchedFile) -> bool) -> bool {
        let mut sizes = Vec::new();
        let mut inodes = Vec::new();
        for (&node, file) in self.files.lock().iter_mut() {
            if select(node, file) {
                file.needs_check = false;
                if let Some(size) = file.new_size() {
                    sizes.push((node, size));
                    inodes.push(file.inode);
                }
            }
        }
        let is_done = inodes.is_empty() || self.agent.refresh_inodes(inodes);
        let mut files = self.files.lock();
        for (node, size) in sizes {
            match files.get_mut(&node) {
                Some(file) if is_done => file.guest_size = size,
                Some(file) => file.needs_check = true,
                None => {}
            }
        }
        is_done
    }

    fn read_events(&self) {
        let mut watches = HashSet::new();
        let mut has_overflowed = false;
        self.inotify.drain(|watch, flags, _| {
            watches.insert(watch);
            has_overflowed |= flags.contains(ReadFlags::QUEUE_OVERFLOW);
        });
        for file in self.files.lock().values_mut() {
            file.needs_check |= has_overflowed || watches.contains(&file.watch);
        }
    }

    fn run(&self) {
        while !self.must_stop.load(Relaxed) {
            self.read_events();
            let is_done = self.refresh(|_, file| file.needs_check);
            let pause = if is_done { ROUND_INTERVAL } else { RETRY_INTERVAL };
            let mut sources =
                [PollFd::new(&self.wake, PollFlags::IN), PollFd::new(&self.inotify, PollFlags::IN)];
            let _ = poll(&mut sources[..1], pause.try_into().ok().as_ref());
            if is_done {
                let _ = poll(&mut sources, None);
            }
            event::take(&self.wake);
        }
    }
}

/// The thread and its watches. A server makes this when it first has a file to watch.
pub(super) struct SizeWatcher {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl SizeWatcher {
    fn start(agent: Arc<AgentClient>) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            inotify: Inotify::new()?,
            wake: event::new()?,
            must_stop: false.into(),
            agent,
            files: Mutex::default(),
        });
        let for_thread = shared.clone();
        let thread = threads::spawn("virtio-fs-sizes", move || for_thread.run())?;
        Ok(Self { shared, thread: Some(thread) })
    }

    fn opened(&self, open: &OpenFile, path: &str, inode: u64, guest_size: u64) -> io::Result<()> {
        let mut files = self.shared.files.lock();
        let watch = inotify::add_watch(&self.shared.inotify, path, WatchFlags::MODIFY)?;
        let new = WatchedFile { fds: Vec::new(), watch, inode, guest_size, needs_check: false };
        let file = files.entry(open.node).or_insert(new);
        file.fds.push(open.fd.clone());
        // The file may have changed between the guest's lookup and the watch.
        if file.new_size().is_some() {
            file.needs_check = true;
            self.shared.wake();
        }
        Ok(())
    }

    pub(super) fn closed(&self, open: &OpenFile) {
        let mut files = self.shared.files.lock();
        let Some(file) = files.get_mut(&open.node) else { return };
        file.fds.retain(|fd| !Arc::ptr_eq(fd, &open.fd));
        if file.fds.is_empty() {
            let watch = file.watch;
            files.remove(&open.node);
            // A file that two mounts show is two nodes with one watch.
            if files.values().all(|other| other.watch != watch) {
                let _ = inotify::remove_watch(&self.shared.inotify, watch);
            }
        }
    }

    pub(super) fn clear(&self) {
        for (_, file) in self.shared.files.lock().drain() {
            let _ = inotify::remove_watch(&self.shared.inotify, file.watch);
        }
    }

    /// Records a change of size that the guest has made itself, and so needn't be told of.
    pub(super) fn resized_by_guest(&self, node: u64, new_size: impl FnOnce(u64) -> u64) {
        if let Some(file) = self.shared.files.lock().get_mut(&node) {
            file.guest_size = new_size(file.guest_size);
        }
    }

    pub(super) fn is_outdated(&self, node: u64) -> bool {
        self.shared.files.lock().get(&node).is_some_and(|file| file.new_size().is_some())
    }

    /// Waits until the guest has the size of `node`, or the agent has failed to reply.
    pub(super) fn refresh(&self, node: u64) {
        if !self.shared.refresh(|other, _| other == node) {
            self.shared.wake();
        }
    }
}

impl Drop for SizeWatcher {
    fn drop(&mut self) {
        self.shared.must_stop.store(true, Relaxed);
        self.shared.agent.set_stopping(true);
        self.shared.wake();
        if let Some(thread) = self.thread.take() {
            // The thread has reported its own panic.
            let _ = thread.join();
        }
    }
}

impl Server {
    /// Whether the guest has a stock kernel, and has mounted a coherent share with `-o dax`. In
    /// its other DAX modes, Linux offers `HAS_INODE_DAX` or no `MAP_ALIGNMENT`.
    fn needs_size_watcher(&self) -> bool {
        self.has_feature(init::MAP_ALIGNMENT)
            && !self.has_feature(init::HAS_INODE_DAX | init::FLOCK_DIRS)
            && self.options.is_coherent()
            && self.agent.is_present()
    }

    /// Starts to watch the size of a file that the guest has opened, if the guest needs that.
    pub(super) fn watch_size(&self, file: &OpenFile) {
        if !self.needs_size_watcher() {
            return;
        }
        let guest_size = match self.nodes.lock().get(file.node) {
            // After a restore, the server doesn't know which attributes the guest has.
            Ok(node) if node.attr.ctime == 0 => u64::MAX,
            Ok(node) => node.attr.size,
            Err(_) => return,
        };
        let inode = match stat(&file.fd, c"") {
            Ok(stat) if kind(&stat) == FileType::RegularFile => self.real_attr(&stat).ino,
            _ => return,
        };
        let warn = |error: &io::Error| {
            warn_limited!("the guest may not see a shared file's size change: {error}");
        };
        let start = || SizeWatcher::start(self.agent.clone()).inspect_err(warn).ok();
        if let Some(watcher) = self.size_watcher.get_or_init(start)
            && let Err(error) = watcher.opened(file, &self.proc_path(&file.fd), inode, guest_size)
        {
            warn(&error);
        }
    }

    pub(super) fn size_watcher(&self) -> Option<&SizeWatcher> {
        self.size_watcher.get()?.as_ref()
    }
}
