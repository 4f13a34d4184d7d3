//! A virtqueue as a handler uses it, with notifications, counters and the journal built in.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ringlet_sys::event;
use ringlet_sys::event::EventFd;
use ringlet_virtqueue::{Chain, Memory, Position, Recorder, Ring};

use super::write_log::WriteLog;
use crate::runtime::{Fault, QueueCounts, QueueSetup};

/// A virtqueue during a round of [`Handler::process`](super::Handler::process).
///
/// Completions are published together when the round ends. Kicks are enabled only if the handler
/// found the virtqueue empty, so adding receive buffers to a virtqueue that has spare ones wakes no
/// thread.
pub struct Queue<R> {
    ring: R,
    recorder: Option<Recorder>,
    /// Present during a live migration.
    write_log: Option<Box<WriteLog>>,
    interrupt: Arc<EventFd>,
    size: u16,
    /// Pops left in this round, so that a busy queue can't starve the others.
    budget: u16,
    last_pop: LastPop,
    kicks_enabled: bool,
    counts: Arc<QueueCounts>,
    /// The requests and bytes that were completed since the last publish.
    uncounted: (usize, usize),
}

/// A copy of a request's ring entries, which later completions may overwrite in the ring.
#[derive(Default)]
pub struct Bookmark(Vec<[u64; 2]>);

/// The result of the handler's last pop in this round. Making no pop counts as success.
#[derive(Clone, Copy, PartialEq)]
enum LastPop {
    Succeeded,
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
            write_log: WriteLog::new(memory, config, features),
            interrupt: interrupt.clone(),
            size: config.size,
            budget: config.size,
            last_pop: LastPop::Succeeded,
            kicks_enabled: false,
            counts: counts.clone(),
            uncounted: (0, 0),
        })
    }

    /// Whether the `held` requests leave the driver too few ring entries for another request as
    /// large as the largest of them.
    pub fn is_exhausted_by<'a>(&self, held: impl Iterator<Item = &'a Chain> + Clone) -> bool {
        let entries = held.map(|chain| usize::from(chain.ticket().entries()));
        entries.clone().sum::<usize>() + entries.max().unwrap_or(0) > self.size.into()
    }

    /// Pops the next request. After this returns false, the worker runs another round as soon as a
    /// request is available.
    #[inline(always)]
    pub fn pop(&mut self, chain: &mut Chain) -> Result<bool, Fault> {
        if self.budget == 0 {
            self.last_pop = LastPop::BudgetSpent;
            return Ok(false);
        }
        let popped = match &mut self.recorder {
            Some(recorder) => recorder.pop(&mut self.ring, chain),
            None => self.ring.pop(chain),
        };
        if !popped? {
            self.last_pop = LastPop::RingEmpty;
            return Ok(false);
        }
        if std::mem::take(&mut self.kicks_enabled) {
            self.ring.disable_kicks();
        }
        self.budget -= 1;
        self.last_pop = LastPop::Succeeded;
        Ok(true)
    }

    /// Undoes the pop of `chain`, which must be the latest request that is still popped.
    pub fn unpop(&mut self, chain: &Chain) {
        self.last_pop = LastPop::Succeeded;
        match &mut self.recorder {
            Some(recorder) => recorder.unpop(&mut self.ring, chain.ticket()),
            None => self.ring.unpop(chain.ticket()),
        }
    }

    /// Saves what [`put_back`](Self::put_back) needs. Call this right after popping `chain`.
    pub fn bookmark(&self, chain: &Chain) -> Bookmark {
        // In both layouts, indices repeat after this many entries. So going forward by `period - n`
        // goes back by n.
        let period = u64::from(self.size) << 16;
        let end = self.ring.position().next_available;
        let indices = (period - u64::from(chain.ticket().entries())..period)
            .map(|distance| self.ring.after(end, distance));
        Bookmark(indices.map(|index| self.ring.read_entry(index)).collect())
    }

    /// Returns a request to the ring, even though later requests have been completed. Every other
    /// request in flight must be put back too, from newest to oldest, before the virtqueue is used
    /// again.
    pub fn put_back(&mut self, chain: &Chain, Bookmark(entries): &Bookmark) {
        self.unpop(chain);
        let start = self.ring.position().next_available;
        for (distance, &entry) in (0..).zip(entries) {
            self.ring.rewrite_entry(self.ring.after(start, distance), entry);
        }
    }

    /// Completes a request, with `written` bytes in its writable buffers.
    #[inline(always)]
    pub fn complete(&mut self, chain: &Chain, written: usize) {
        debug_assert!(written <= chain.writable().len());
        self.uncounted.0 += 1;
        self.uncounted.1 += chain.readable().len() + written;
        if let Some(write_log) = &mut self.write_log {
            write_log.complete(chain, written);
        }
        match &mut self.recorder {
            Some(recorder) => recorder.complete(&mut self.ring, chain.ticket(), written as u32),
            None => self.ring.complete(chain.ticket(), written as u32),
        }
    }

    /// Counts a request that failed or was dropped.
    #[cold]
    pub fn count_error(&self) {
        self.counts.errors.fetch_add(1, Relaxed);
    }

    /// Publishes the completions so far, so that the driver can process them while the round
    /// continues.
    #[inline]
    pub fn publish(&mut self) -> io::Result<()> {
        let (requests, bytes) = std::mem::take(&mut self.uncounted);
        self.counts.requests.add(requests, bytes);
        if let Some(write_log) = &mut self.write_log {
            write_log.mark_buffers();
        }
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
        self.budget = self.size;
        self.last_pop = LastPop::Succeeded;
    }

    /// Whether the handler's last pop failed, and would now succeed.
    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        match self.last_pop {
            LastPop::Succeeded => false,
            LastPop::BudgetSpent => true,
            LastPop::RingEmpty => self.ring.has_available(),
        }
    }

    /// Enables kicks if the handler is waiting for a request. Returns true if a request has arrived
    /// in the meantime.
    pub(crate) fn prepare_to_sleep(&mut self) -> bool {
        self.last_pop == LastPop::RingEmpty
            && !std::mem::replace(&mut self.kicks_enabled, true)
            && self.ring.enable_kicks()
    }

    /// Enables kicks, as the next user of the ring expects, and returns the ring's position.
    pub(crate) fn detach(mut self) -> Position {
        let _ = self.ring.enable_kicks();
        if let Some(write_log) = &self.write_log {
            write_log.mark_ring();
        }
        self.ring.position()
    }
}
