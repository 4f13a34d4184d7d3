//! A cable between two cards in one process, or from one back to itself.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use ringlet_sys::event;
use ringlet_sys::event::EventFd;
use ringlet_virtqueue::Readable;

use super::{Header, Link, Room};
use crate::runtime::Poller;

/// With this many bytes on their way, the sender waits.
const CAPACITY: usize = 256 << 10;

/// The frames on their way to one end.
struct Mailbox {
    state: Mutex<State>,
    /// The bytes in `frames`, for a look without the lock.
    queued: AtomicUsize,
    /// Wakes that end.
    wake: Arc<EventFd>,
}

#[derive(Default)]
struct State {
    plugged_in: bool,
    lengths: VecDeque<usize>,
    frames: Vec<u8>,
    /// Where the oldest of `frames` begins.
    start: usize,
}

/// One end of a cable. Frames for an end that isn't started are dropped; none other is lost.
pub struct Wire {
    incoming: Arc<Mailbox>,
    outgoing: Arc<Mailbox>,
    has_news: bool,
}

fn mailbox() -> io::Result<Arc<Mailbox>> {
    Ok(Arc::new(Mailbox { state: Mutex::default(), queued: 0.into(), wake: event::new()? }))
}

impl Wire {
    /// Both ends of a cable.
    pub fn pair() -> io::Result<[Self; 2]> {
        let (one, other) = (mailbox()?, mailbox()?);
        Ok([(one.clone(), other.clone()), (other, one)].map(|(incoming, outgoing)| Self {
            incoming,
            outgoing,
            has_news: false,
        }))
    }

    /// An end that receives what it sends.
    pub fn echo() -> io::Result<Self> {
        let mailbox = mailbox()?;
        Ok(Self { incoming: mailbox.clone(), outgoing: mailbox, has_news: false })
    }
}

impl Link for Wire {
    fn start(&mut self, poller: &Poller, _features: u64) -> io::Result<()> {
        self.incoming.state.lock().plugged_in = true;
        poller.wake_on(&self.incoming.wake)
    }

    fn stop(&mut self) {
        let mut state = self.incoming.state.lock();
        *state = State::default();
        self.incoming.queued.store(0, Relaxed);
        drop(state);
        self.has_news = true;
        self.flush();
    }

    fn can_send(&self) -> bool {
        self.outgoing.queued.load(Relaxed) < CAPACITY
    }

    fn can_receive(&self) -> bool {
        self.incoming.queued.load(Relaxed) > 0
    }

    fn send(&mut self, frame: Readable) -> io::Result<()> {
        if !self.can_send() {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let (frame, mut state) = (frame.skip(Header::SIZE), self.outgoing.state.lock());
        if state.plugged_in {
            let end = state.frames.len();
            state.frames.resize(end + frame.len(), 0);
            frame.copy_to(&mut state.frames[end..]);
            state.lengths.push_back(frame.len());
            self.outgoing.queued.store(state.frames.len() - state.start, Relaxed);
            self.has_news = true;
        }
        Ok(())
    }

    fn receive(&mut self, room: Room) -> io::Result<(Header, usize)> {
        let state = &mut *self.incoming.state.lock();
        let len = state.lengths.pop_front().ok_or(io::ErrorKind::WouldBlock)?;
        let received = room.copy_from(&state.frames[state.start..][..len]);
        self.has_news |= state.frames.len() - state.start >= CAPACITY;
        state.start += len;
        if 2 * state.start >= state.frames.len() {
            state.frames.drain(..std::mem::take(&mut state.start));
        }
        self.incoming.queued.store(state.frames.len() - state.start, Relaxed);
        Ok(received)
    }

    fn flush(&mut self) {
        if std::mem::take(&mut self.has_news) && !Arc::ptr_eq(&self.incoming, &self.outgoing) {
            event::signal(&self.outgoing.wake).expect("an eventfd of our own takes a write");
        }
    }
}
