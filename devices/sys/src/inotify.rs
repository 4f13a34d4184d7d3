//! Hears of changes to the host's files.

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

/// The rest between two rounds, in which the kernel merges the events of a busy file.
const REST: Duration = Duration::from_millis(10);
/// The kernel queues this many by default, so a round ends even while they keep coming.
pub const MAX_EVENTS: usize = 16384;

static UNCLOSED: Mutex<Option<Vec<Arc<OwnedFd>>>> = Mutex::new(None);

/// An inotify instance.
pub struct Inotify(Arc<OwnedFd>);

/// A thread that waits for events, until this is dropped.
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

    /// Passes on the watch, the flags and the name of each event that has come.
    pub fn drain(&self, mut each: impl FnMut(i32, ReadFlags, Option<&CStr>)) {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let (mut events, mut count) = (Reader::new(&self.0, &mut buffer), 0);
        while (count < MAX_EVENTS || !events.is_buffer_empty())
            && let Ok(event) = events.next()
        {
            each(event.wd(), event.events(), event.file_name());
            count += 1;
        }
    }

    /// Runs `round` on a thread: at once, after events, and when the time that it returns is up.
    pub fn listen(
        &self,
        spawn: impl FnOnce(Box<dyn FnOnce() + Send>) -> io::Result<JoinHandle<()>>,
        mut round: impl FnMut() -> Option<Duration> + Send + 'static,
    ) -> io::Result<Listener> {
        let (stop, wake) = (Arc::<AtomicBool>::default(), event::new()?);
        let (inotify, stopped, woken) = (self.0.clone(), stop.clone(), wake.clone());
        let thread = spawn(Box::new(move || {
            while !stopped.load(Relaxed) {
                let timeout = round();
                let mut sources =
                    [PollFd::new(&woken, PollFlags::IN), PollFd::new(&inotify, PollFlags::IN)];
                let _ = poll(&mut sources[..1], REST.try_into().ok().as_ref());
                let _ = poll(&mut sources, timeout.and_then(|it| it.try_into().ok()).as_ref());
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

/// From now on, an instance that is dropped stays open until [`take_unclosed`]. Closing one that has
/// had a watch waits for an SRCU grace period, which takes several ticks.
pub fn defer_closing() {
    UNCLOSED.lock().get_or_insert_default();
}

/// The instances that were dropped since [`defer_closing`].
pub fn take_unclosed() -> Vec<Arc<OwnedFd>> {
    UNCLOSED.lock().as_mut().map(std::mem::take).unwrap_or_default()
}

impl AsFd for Inotify {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Listener {
    /// Has a round run now.
    pub fn wake(&self) {
        event::signal(&self.wake).expect("an eventfd of our own takes a write");
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        self.wake();
        // A panic has been reported by its thread already.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
