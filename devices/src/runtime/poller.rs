//! The epoll instance that a worker sleeps on.

use std::cell::Cell;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};

/// The token of events that only wake the worker. A handler's tokens are `u32`, so none collides
/// with it.
const WAKE: u64 = u64::MAX;

const NO_WAIT: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };
/// `epoll_wait` takes no more than 24 days. A worker that wakes early just sleeps again.
const MAX_WAIT: Duration = Duration::from_secs(3600);

/// Wakes a worker when its handler's fds become ready. Closing an fd ends its watch.
pub struct Poller {
    epoll: OwnedFd,
    has_watches: Cell<bool>,
}

impl Poller {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self { epoll: epoll::create(CreateFlags::CLOEXEC)?, has_watches: Cell::new(false) })
    }

    /// Reports events on `fd` to [`Handler::on_event`](super::Handler::on_event), replacing any
    /// earlier watch of `fd`. The watch is edge-triggered: the handler must use `fd` until it would
    /// block before it can expect another event.
    pub fn watch(&self, fd: impl AsFd, token: u32, interest: EventFlags) -> io::Result<()> {
        self.set(fd, token.into(), interest | EventFlags::ET)
    }

    /// Wakes the worker whenever the eventfd `fd` is signalled, with no need to read it. A worker
    /// that is awake doesn't check the fd, and relies on
    /// [`Handler::has_work`](super::Handler::has_work) instead.
    pub fn wake_on(&self, fd: impl AsFd) -> io::Result<()> {
        let data = EventData::new_u64(WAKE);
        Ok(epoll::add(&self.epoll, fd, data, EventFlags::IN | EventFlags::ET)?)
    }

    fn set(&self, fd: impl AsFd, token: u64, flags: EventFlags) -> io::Result<()> {
        self.has_watches.set(true);
        let data = EventData::new_u64(token);
        match epoll::modify(&self.epoll, &fd, data, flags) {
            Err(Errno::NOENT) => Ok(epoll::add(&self.epoll, &fd, data, flags)?),
            result => Ok(result?),
        }
    }

    /// Whether the handler watches any fd, so that even a busy worker must call `epoll_wait`.
    pub(crate) fn has_watches(&self) -> bool {
        self.has_watches.get()
    }

    /// Whether `fd` is ready. If it is not, the worker runs a round when it becomes ready.
    ///
    /// This works for any kind of file, including one that is shared with other processes and must
    /// stay in blocking mode.
    pub fn is_ready(&self, fd: impl AsFd, interest: PollFlags) -> io::Result<bool> {
        if retry_on_intr(|| poll(&mut [PollFd::new(&fd, interest)], Some(&NO_WAIT)))? > 0 {
            return Ok(true);
        }
        let interest = EventFlags::from_bits_retain(interest.bits().into());
        self.set(fd, WAKE, interest | EventFlags::ONESHOT)?;
        Ok(false)
    }

    /// Returns when there is an event, or after `timeout`, which `epoll_wait` would round up to a
    /// millisecond.
    pub(crate) fn wait_up_to(&self, timeout: Duration) -> io::Result<()> {
        let timeout = Timespec::try_from(timeout).map_err(io::Error::other)?;
        match poll(&mut [PollFd::new(&self.epoll, PollFlags::IN)], Some(&timeout)) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    pub(crate) fn wait<'a>(
        &self,
        events: &'a mut [MaybeUninit<Event>],
        timeout: Option<Duration>,
    ) -> io::Result<&'a [Event]> {
        let timeout = timeout.map(|time| Timespec::try_from(time.min(MAX_WAIT)).unwrap_or(NO_WAIT));
        match epoll::wait(&self.epoll, events, timeout.as_ref()) {
            Ok((events, _)) => Ok(events),
            Err(Errno::INTR) => Ok(&[]),
            Err(error) => Err(error.into()),
        }
    }
}
