//! A link that connects two network devices in one process, or loops one back to itself.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use ringlet_sys::event::{self, EventFd};
use ringlet_virtqueue::Readable;

use super::{Header, Link, ReceiveSpace};
use crate::runtime::Poller;

/// The sender waits while this many bytes are queued.
const CAPACITY: usize = 256 << 10;

/// The frames that are queued for one end.
struct FrameQueue {
    state: Mutex<State>,
    /// The number of queued bytes, readable without the lock.
    queued: AtomicUsize,
    /// Wakes the worker of the receiving end.
    wake: Arc<EventFd>,
}

#[derive(Default)]
struct State {
    is_started: bool,
    lengths: VecDeque<usize>,
    frames: Vec<u8>,
    /// The offset of the oldest frame in `frames`.
    start: usize,
}

/// One end of a wire. Frames are dropped only if the other end isn't started.
pub struct Wire {
    incoming: Arc<FrameQueue>,
    outgoing: Arc<FrameQueue>,
    must_wake_peer: bool,
}

fn frame_queue() -> io::Result<Arc<FrameQueue>> {
    Ok(Arc::new(FrameQueue { state: Mutex::default(), queued: 0.into(), wake: event::new()? }))
}

impl Wire {
    /// Both ends of a wire.
    pub fn pair() -> io::Result<[Self; 2]> {
        let one = frame_queue()?;
        let other = frame_queue()?;
        Ok([(one.clone(), other.clone()), (other, one)].map(|(incoming, outgoing)| Self {
            incoming,
            outgoing,
            must_wake_peer: false,
        }))
    }

    /// An end that receives what it sends.
    pub fn echo() -> io::Result<Self> {
        let frame_queue = frame_queue()?;
        Ok(Self { incoming: frame_queue.clone(), outgoing: frame_queue, must_wake_peer: false })
    }
}

impl Link for Wire {
    fn start(&mut self, poller: &Poller, _features: u64) -> io::Result<()> {
        self.incoming.state.lock().is_started = true;
        poller.wake_on(&self.incoming.wake)
    }

    fn stop(&mut self) {
        let mut state = self.incoming.state.lock();
        *state = State::default();
        self.incoming.queued.store(0, Relaxed);
        drop(state);
        self.must_wake_peer = true;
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
        let frame = frame.skip(Header::SIZE);
        let mut state = self.outgoing.state.lock();
        if state.is_started {
            let end = state.frames.len();
            state.frames.resize(end + frame.len(), 0);
            frame.copy_to(&mut state.frames[end..]);
            state.lengths.push_back(frame.len());
            self.outgoing.queued.store(state.frames.len() - state.start, Relaxed);
            self.must_wake_peer = true;
        }
        Ok(())
    }

    fn receive(&mut self, space: ReceiveSpace) -> io::Result<(Header, usize)> {
        let state = &mut *self.incoming.state.lock();
        let len = state.lengths.pop_front().ok_or(io::ErrorKind::WouldBlock)?;
        let received = space.copy_from(&state.frames[state.start..][..len]);
        self.must_wake_peer |= state.frames.len() - state.start >= CAPACITY;
        state.start += len;
        if 2 * state.start >= state.frames.len() {
            state.frames.drain(..std::mem::take(&mut state.start));
        }
        self.incoming.queued.store(state.frames.len() - state.start, Relaxed);
        Ok(received)
    }

    fn flush(&mut self) {
        if std::mem::take(&mut self.must_wake_peer) && !Arc::ptr_eq(&self.incoming, &self.outgoing)
        {
            event::signal(&self.outgoing.wake).expect("an eventfd of our own takes a write");
        }
    }
}
