//! The guest's figures, which are asked for only when somebody wants them.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use ringlet_sys::event;
use ringlet_sys::event::EventFd;
use ringlet_virtqueue::{Chain, Readable, Ring};
use zerocopy::{FromBytes, IntoBytes};

use crate::runtime::{Fault, Queue};

/// A driver may send more, of kinds that don't exist yet.
const MAX_ENTRIES: usize = 256;

/// What a guest says of its memory, by the specification's tags.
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
        statistics.get_mut(usize::from(tag)).into_iter().for_each(|known| *known = Some(value));
    }
    statistics
}

/// Where those who ask meet the worker. It outlasts a reset.
pub(super) struct Inquiries {
    state: Mutex<State>,
    answer: Condvar,
    pub(super) wake: Arc<EventFd>,
}

/// Inquiries are numbered from 1.
#[derive(Default)]
struct State {
    asked: u64,
    answered: u64,
    latest: Statistics,
}

impl Inquiries {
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

/// Keeps the driver's buffer, since handing it back is what asks for new figures.
pub(super) struct Collector {
    pub(super) inquiries: Arc<Inquiries>,
    buffer: Chain,
    holds_buffer: bool,
    /// The last inquiry that the next buffer answers.
    passed_on: u64,
}

impl Collector {
    pub(super) fn new(inquiries: Arc<Inquiries>) -> Self {
        Self { inquiries, buffer: Chain::default(), holds_buffer: false, passed_on: 0 }
    }

    pub(super) fn process<R: Ring>(&mut self, queue: &mut Queue<R>) -> Result<(), Fault> {
        let mut state = self.inquiries.state.lock();
        loop {
            if !self.holds_buffer {
                if !queue.pop(&mut self.buffer)? {
                    return Ok(());
                }
                self.holds_buffer = true;
                if self.passed_on > state.answered {
                    (state.latest, state.answered) =
                        (parse(self.buffer.readable()), self.passed_on);
                    self.inquiries.answer.notify_all();
                }
            }
            if state.answered == state.asked {
                return Ok(());
            }
            (self.passed_on, self.holds_buffer) = (state.asked, false);
            queue.complete(&self.buffer, 0);
        }
    }

    pub(super) fn finish<R: Ring>(&mut self, queue: &mut Queue<R>) {
        if std::mem::take(&mut self.holds_buffer) {
            queue.unpop(&self.buffer);
        }
    }
}
