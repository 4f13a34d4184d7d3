//! inotify instances, and a thread that waits for their events.

use std::ffi::CStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, Reader};
use rustix::io::Errno;

use crate::event::{self, EventFd};

/// The pause between two rounds of a [`Listener`], during which the kernel merges a busy file's
/// repeated events.
const MIN_INTERVAL: Duration = Duration::from_millis(10);
/// The most events that one [`Inotify::drain`] reads, so that it returns even while events keep
/// coming. This is also the kernel's default queue length.
pub const MAX_EVENTS: usize = 16384;

static UNCLOSED: Mutex<Option<Vec<Arc<OwnedFd>>>> = Mutex::new(None);

/// An inotify instance.
pub struct Inotify(Arc<OwnedFd>);

/// A thread that waits for inotify events. Dropping this stops the thread.
pub struct Listener {
    stop: Arc<AtomicBool>,
    wake: Arc<EventFd>,
    thread: Option<JoinHandle<()>>,
}

impl Inotify {
    /// An instance without watches.
    pub fn new() -> io::Result<Self> {
        match inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK) {
            Err(Errno::MFILE) => Err(io::Error::other(
                "can't watch files; raise fs.inotify.max_user_instances, or the limit on open files",
            )),
            outcome => Ok(Self(Arc::new(outcome?))),
        }
    }

    /// Calls `each` with the watch descriptor, the flags and the file name of each queued event.
    pub fn drain(&self, mut each: impl FnMut(i32, ReadFlags, Option<&CStr>)) {
        self.drain_with_cookies(|watch, flags, name, _| each(watch, flags, name));
    }

    /// Like [`drain`](Self::drain), with the cookie that joins the two events of a rename.
    pub fn drain_with_cookies(&self, mut each: impl FnMut(i32, ReadFlags, Option<&CStr>, u32)) {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = Reader::new(&self.0, &mut buffer);
        let mut count = 0;
        while (count < MAX_EVENTS || !events.is_buffer_empty())
            && let Ok(event) = events.next()
        {
            each(event.wd(), event.events(), event.file_name(), event.cookie());
            count += 1;
        }
    }

    /// Has `spawn` start a thread that calls `round`: at once, whenever events are queued, and when
    /// the timeout that `round` last returned expires.
    pub fn listen(
        &self,
        spawn: impl FnOnce(Box<dyn FnOnce() + Send>) -> io::Result<JoinHandle<()>>,
        mut round: impl FnMut() -> Option<Duration> + Send + 'static,
    ) -> io::Result<Listener> {
        let stop = Arc::<AtomicBool>::default();
        let wake = event::new()?;
        let inotify = self.0.clone();
        let stopped = stop.clone();
        let woken = wake.clone();
        let thread = spawn(Box::new(move || {
            while !stopped.load(Relaxed) {
                let timeout = round();
                let mut sources =
                    [PollFd::new(&woken, PollFlags::IN), PollFd::new(&inotify, PollFlags::IN)];
                let _ = poll(&mut sources[..1], MIN_INTERVAL.try_into().ok().as_ref());
                let _ = poll(
                    &mut sources,
                    timeout.and_then(|timeout| timeout.try_into().ok()).as_ref(),
                );
                event::take(&woken);
            }
        }))?;
        Ok(Listener { stop, wake, thread: Some(thread) })
    }
}

impl Drop for Inotify {
    fn drop(&mut self) {
        if let Some(unclosed) = &mut *UNCLOSED.lock() {
            unclosed.push(self.0.clone());
        }
    }
}

/// From now on, dropping an instance leaves its fd open, for [`take_unclosed`] to collect. Closing
/// an instance that has had a watch waits for an SRCU grace period, which takes several timer
/// ticks.
pub fn defer_closing() {
    UNCLOSED.lock().get_or_insert_default();
}

/// The fds of the instances that were dropped since [`defer_closing`].
pub fn take_unclosed() -> Vec<Arc<OwnedFd>> {
    UNCLOSED.lock().as_mut().map(std::mem::take).unwrap_or_default()
}

impl AsFd for Inotify {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Listener {
    /// Makes the thread run a round now.
    pub fn wake(&self) {
        event::signal(&self.wake).expect("an eventfd of our own takes a write");
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        self.wake();
        // If the thread panicked, it has already reported that.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
