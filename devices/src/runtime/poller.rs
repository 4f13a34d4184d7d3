//! What a worker sleeps on.

use std::cell::Cell;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};

/// The token of events that only serve to start a round. No handler's is this large.
const WAKE: u64 = u64::MAX;

const NO_WAIT: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

/// Wakes a worker for its handler's descriptors. Closing a descriptor ends its watch.
pub struct Poller {
    epoll: OwnedFd,
    has_watches: Cell<bool>,
}

impl Poller {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self { epoll: epoll::create(CreateFlags::CLOEXEC)?, has_watches: Cell::new(false) })
    }

    /// Passes each change of `fd`'s state to [`Handler::on_event`](crate::runtime::Handler::on_event).
    /// This is edge-triggered: nothing more comes until `fd` would block. It replaces an earlier
    /// watch.
    pub fn watch(&self, fd: impl AsFd, token: u32, interest: EventFlags) -> io::Result<()> {
        self.set(fd, token.into(), interest | EventFlags::ET)
    }

    /// Ends the worker's sleep whenever `fd` is signalled, which takes no read to clear. A worker
    /// that is awake doesn't look: it relies on [`Handler::has_work`](crate::runtime::Handler::has_work).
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

    /// Whether there may be events that only a system call reveals.
    pub(crate) fn has_watches(&self) -> bool {
        self.has_watches.get()
    }

    /// Whether `fd` is ready. If not, the worker runs a round once it is.
    ///
    /// This suits any kind of file, also one that others share and that must stay blocking.
    pub fn is_ready(&self, fd: impl AsFd, interest: PollFlags) -> io::Result<bool> {
        if retry_on_intr(|| poll(&mut [PollFd::new(&fd, interest)], Some(&NO_WAIT)))? > 0 {
            return Ok(true);
        }
        let interest = EventFlags::from_bits_retain(interest.bits().into());
        self.set(fd, WAKE, interest | EventFlags::ONESHOT)?;
        Ok(false)
    }

    pub(crate) fn wait<'a>(
        &self,
        events: &'a mut [MaybeUninit<Event>],
        sleep: bool,
    ) -> io::Result<&'a [Event]> {
        match epoll::wait(&self.epoll, events, (!sleep).then_some(&NO_WAIT)) {
            Ok((events, _)) => Ok(events),
            Err(Errno::INTR) => Ok(&[]),
            Err(error) => Err(error.into()),
        }
    }
}
