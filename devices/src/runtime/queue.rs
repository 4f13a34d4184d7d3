//! A ring as a handler sees it, with notifications and the journal taken care of.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ringlet_sys::event;
use ringlet_sys::event::EventFd;
use ringlet_virtqueue::{Chain, Memory, Position, Recorder, Ring};

use crate::runtime::{Fault, QueueCounts, QueueSetup};

/// A virtqueue during a round of [`Handler::process`](crate::runtime::Handler::process).
///
/// Completions reach the driver together when the round ends. Kicks are asked for only if the
/// handler found the queue empty, so a queue of spare receive buffers wakes nobody.
pub struct Queue<R> {
    ring: R,
    recorder: Option<Recorder>,
    interrupt: Arc<EventFd>,
    size: u16,
    /// Pops left in this round, so that a busy queue can't starve the others.
    budget: u16,
    demand: Demand,
    kicks_enabled: bool,
    counts: Arc<QueueCounts>,
    /// The requests and bytes since the last publication.
    uncounted: (usize, usize),
}

/// The slots in which a request was made, which later completions will overwrite.
#[derive(Default)]
pub struct Bookmark(Vec<[u64; 2]>);

/// What came of the handler's last pop.
#[derive(Clone, Copy, PartialEq)]
enum Demand {
    Met,
    RingEmpty,
    BudgetSpent,
}

impl<R: Ring> Queue<R> {
    pub(crate) fn new(memory: &Memory, features: u64, setup: &QueueSetup) -> Result<Self, Fault> {
        let QueueSetup { ring: config, position, journal, interrupt, counts, .. } = setup;
        counts.is_served.store(true, Relaxed);
        let (mut ring, recorder) = match journal {
            Some(journal) => {
                let (ring, recorder) = journal.attach(memory, config, features, *position)?;
                (ring, Some(recorder))
            }
            None => (R::new(memory, config, features, *position)?, None),
        };
        ring.disable_kicks();
        Ok(Self {
            ring,
            recorder,
            interrupt: interrupt.clone(),
            size: config.size,
            budget: config.size,
            demand: Demand::Met,
            kicks_enabled: false,
            counts: counts.clone(),
            uncounted: (0, 0),
        })
    }

    /// Whether these popped requests leave the driver no slots for another like them.
    pub fn is_exhausted_by<'a>(&self, held: impl Iterator<Item = &'a Chain> + Clone) -> bool {
        let slots = held.map(|chain| usize::from(chain.ticket().slots()));
        slots.clone().sum::<usize>() + slots.max().unwrap_or(0) > self.size.into()
    }

    /// Takes the next request. After a false, another round comes as soon as there is one.
    #[inline(always)]
    pub fn pop(&mut self, chain: &mut Chain) -> Result<bool, Fault> {
        if self.budget == 0 {
            self.demand = Demand::BudgetSpent;
            return Ok(false);
        }
        let popped = match &mut self.recorder {
            Some(recorder) => recorder.pop(&mut self.ring, chain),
            None => self.ring.pop(chain),
        };
        if !popped? {
            self.demand = Demand::RingEmpty;
            return Ok(false);
        }
        if std::mem::take(&mut self.kicks_enabled) {
            self.ring.disable_kicks();
        }
        self.budget -= 1;
        self.demand = Demand::Met;
        Ok(true)
    }

    /// Hands back the last of the requests that are popped.
    pub fn unpop(&mut self, chain: &Chain) {
        self.demand = Demand::Met;
        match &mut self.recorder {
            Some(recorder) => recorder.unpop(&mut self.ring, chain.ticket()),
            None => self.ring.unpop(chain.ticket()),
        }
    }

    /// What [`put_back`](Self::put_back) needs of the request that was just popped.
    pub fn bookmark(&self, chain: &Chain) -> Bookmark {
        // So many slots on, an index of either layout is the same again.
        let period = u64::from(self.size) << 16;
        let end = self.ring.position().next_available;
        let indices = (period - u64::from(chain.ticket().slots())..period)
            .map(|distance| self.ring.after(end, distance));
        Bookmark(indices.map(|index| self.ring.read_slot(index)).collect())
    }

    /// Hands back a request although later ones have been completed. All other open requests must
    /// follow it, the oldest last, before the queue is used again.
    pub fn put_back(&mut self, chain: &Chain, Bookmark(slots): &Bookmark) {
        self.unpop(chain);
        let start = self.ring.position().next_available;
        for (distance, &slot) in (0..).zip(slots) {
            self.ring.rewrite_slot(self.ring.after(start, distance), slot);
        }
    }

    /// Completes a request, with `written` bytes in its writable buffers.
    #[inline(always)]
    pub fn complete(&mut self, chain: &Chain, written: usize) {
        debug_assert!(written <= chain.writable().len());
        self.uncounted.0 += 1;
        self.uncounted.1 += chain.readable().len() + written;
        match &mut self.recorder {
            Some(recorder) => recorder.complete(&mut self.ring, chain.ticket(), written as u32),
            None => self.ring.complete(chain.ticket(), written as u32),
        }
    }

    /// Notes that a request has failed, or was dropped.
    #[cold]
    pub fn count_error(&self) {
        self.counts.errors.fetch_add(1, Relaxed);
    }

    /// Shows the driver the completions so far, so that it can work while the round goes on.
    #[inline]
    pub fn publish(&mut self) -> io::Result<()> {
        let (requests, bytes) = std::mem::take(&mut self.uncounted);
        self.counts.requests.add(requests, bytes);
        let interrupt = match &mut self.recorder {
            Some(recorder) => recorder.publish(&mut self.ring),
            None => self.ring.publish(),
        };
        if interrupt {
            self.counts.interrupts.fetch_add(1, Relaxed);
            event::signal(&self.interrupt)?;
        }
        Ok(())
    }

    pub(crate) fn begin_round(&mut self) {
        (self.budget, self.demand) = (self.size, Demand::Met);
    }

    /// Whether the handler asked for a request that it could now have.
    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        match self.demand {
            Demand::Met => false,
            Demand::BudgetSpent => true,
            Demand::RingEmpty => self.ring.has_available(),
        }
    }

    /// Asks for a kick if the handler wants a request. Returns true if one has come meanwhile.
    pub(crate) fn prepare_to_sleep(&mut self) -> bool {
        self.demand == Demand::RingEmpty
            && !std::mem::replace(&mut self.kicks_enabled, true)
            && self.ring.enable_kicks()
    }

    /// Leaves the ring as the next device expects to find it.
    pub(crate) fn detach(mut self) -> Position {
        let _ = self.ring.enable_kicks();
        self.ring.position()
    }
}
