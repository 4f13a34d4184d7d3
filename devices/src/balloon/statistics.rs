//! The guest's memory statistics. The guest is asked on demand, and never polled.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use ringlet_sys::event::{self, EventFd};
use ringlet_virtqueue::{Chain, Readable, Ring};
use zerocopy::{FromBytes, IntoBytes};

use crate::runtime::{Fault, Queue};

/// The most entries that are read from one buffer. A later driver may send tags that are unknown
/// today.
const MAX_ENTRIES: usize = 256;

/// A guest's memory statistics, indexed by their `VIRTIO_BALLOON_S_*` tags.
pub type Statistics = [Option<u64>; 16];

#[derive(FromBytes, IntoBytes)]
#[repr(C, packed)]
struct Entry {
    tag: u16,
    value: u64,
}

fn parse(mut bytes: Readable) -> Statistics {
    let mut statistics = Statistics::default();
    for Entry { tag, value } in std::iter::from_fn(|| bytes.take()).take(MAX_ENTRIES) {
        if let Some(statistic) = statistics.get_mut(usize::from(tag)) {
            *statistic = Some(value);
        }
    }
    statistics
}

/// Passes queries from other threads to the worker, and the answers back. This survives a reset.
pub(super) struct Queries {
    state: Mutex<State>,
    answer: Condvar,
    pub(super) wake: Arc<EventFd>,
}

/// Queries are numbered from 1.
#[derive(Default)]
struct State {
    asked: u64,
    answered: u64,
    latest: Statistics,
}

impl Queries {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self { state: Mutex::default(), answer: Condvar::new(), wake: event::new()? })
    }

    pub(super) fn ask(&self, timeout: Duration) -> Option<Statistics> {
        let mut state = self.state.lock();
        state.asked += 1;
        let number = state.asked;
        event::signal(&self.wake).expect("an eventfd of our own takes a write");
        self.answer.wait_while_for(&mut state, |state| state.answered < number, timeout);
        (state.answered >= number).then_some(state.latest)
    }
}

/// Holds the driver's statistics buffer. Completing that buffer is how a device asks for fresh
/// statistics.
pub(super) struct Collector {
    pub(super) queries: Arc<Queries>,
    buffer: Chain,
    holds_buffer: bool,
    /// The latest query that the driver's next buffer will answer.
    forwarded: u64,
}

impl Collector {
    pub(super) fn new(queries: Arc<Queries>) -> Self {
        Self { queries, buffer: Chain::default(), holds_buffer: false, forwarded: 0 }
    }

    pub(super) fn process<R: Ring>(&mut self, queue: &mut Queue<R>) -> Result<(), Fault> {
        let mut state = self.queries.state.lock();
        loop {
            if !self.holds_buffer {
                if !queue.pop(&mut self.buffer)? {
                    return Ok(());
                }
                self.holds_buffer = true;
                if self.forwarded > state.answered {
                    state.latest = parse(self.buffer.readable());
                    state.answered = self.forwarded;
                    self.queries.answer.notify_all();
                }
            }
            if state.answered == state.asked {
                return Ok(());
            }
            self.forwarded = state.asked;
            self.holds_buffer = false;
            queue.complete(&self.buffer, 0);
        }
    }

    pub(super) fn finish<R: Ring>(&mut self, queue: &mut Queue<R>) {
        if std::mem::take(&mut self.holds_buffer) {
            queue.unpop(&self.buffer);
        }
    }
}
