//! What a worker sleeps on.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};

/// The token of events that only serve to start a round.
pub(crate) const WAKE: u64 = u64::MAX;
/// The token of the event that ends a worker.
pub(crate) const STOP: u64 = u64::MAX - 1;

const NO_WAIT: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

/// Wakes a worker for its handler's descriptors. Closing a descriptor ends its watch.
pub struct Poller(OwnedFd);

impl Poller {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(CreateFlags::CLOEXEC)?))
    }

    /// Passes each change of `fd`'s state to [`Handler::on_event`](crate::Handler::on_event).
    /// This is edge-triggered: nothing more comes until `fd` would block.
    pub fn watch(&self, fd: impl AsFd, token: u32, interest: EventFlags) -> io::Result<()> {
        self.add(fd, token.into(), interest)
    }

    pub(crate) fn add(&self, fd: impl AsFd, token: u64, interest: EventFlags) -> io::Result<()> {
        Ok(epoll::add(&self.0, fd, EventData::new_u64(token), interest | EventFlags::ET)?)
    }

    /// Whether `fd` is ready. If not, the worker runs a round once it is.
    ///
    /// This suits any kind of file, also one that others share and that must stay blocking.
    pub fn is_ready(&self, fd: impl AsFd, interest: PollFlags) -> io::Result<bool> {
        if retry_on_intr(|| poll(&mut [PollFd::new(&fd, interest)], Some(&NO_WAIT)))? > 0 {
            return Ok(true);
        }
        let once = EventFlags::from_bits_retain(interest.bits().into()) | EventFlags::ONESHOT;
        match epoll::modify(&self.0, &fd, EventData::new_u64(WAKE), once) {
            Err(Errno::NOENT) => epoll::add(&self.0, &fd, EventData::new_u64(WAKE), once)?,
            result => result?,
        }
        Ok(false)
    }

    pub(crate) fn wait<'a>(
        &self,
        events: &'a mut [MaybeUninit<Event>],
        sleep: bool,
    ) -> io::Result<&'a [Event]> {
        match epoll::wait(&self.0, events, (!sleep).then_some(&NO_WAIT)) {
            Ok((events, _)) => Ok(events),
            Err(Errno::INTR) => Ok(&[]),
            Err(error) => Err(error.into()),
        }
    }
}
