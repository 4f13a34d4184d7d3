//! A ring as a handler sees it, with notifications taken care of.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ringlet_virtqueue::{Chain, Ring};

use crate::{Fault, event};

/// A virtqueue during a round of [`Handler::process`](crate::Handler::process).
///
/// Completions reach the driver together when the round ends. Kicks are asked for only if the
/// handler found the queue empty, so a queue of spare receive buffers wakes nobody.
pub struct Queue<R> {
    ring: R,
    interrupt: Arc<OwnedFd>,
    size: u16,
    /// Pops left in this round, so that a busy queue can't starve the others.
    budget: u16,
    demand: Demand,
    kicks_enabled: bool,
}

/// What came of the handler's last pop.
#[derive(Clone, Copy)]
enum Demand {
    Met,
    RingEmpty,
    BudgetSpent,
}

impl<R: Ring> Queue<R> {
    pub(crate) fn new(ring: R, size: u16, interrupt: Arc<OwnedFd>) -> Self {
        Self { ring, interrupt, size, budget: size, demand: Demand::Met, kicks_enabled: false }
    }

    /// Takes the next request. After a false, another round comes as soon as there is one.
    #[inline]
    pub fn pop(&mut self, chain: &mut Chain) -> Result<bool, Fault> {
        if self.budget == 0 {
            self.demand = Demand::BudgetSpent;
            return Ok(false);
        }
        if !self.ring.pop(chain)? {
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

    /// Hands back the request popped last.
    #[inline]
    pub fn unpop(&mut self, chain: &Chain) {
        self.ring.unpop(chain.ticket());
    }

    /// Completes a request, with `written` bytes in its writable buffers.
    #[inline]
    pub fn complete(&mut self, chain: &Chain, written: usize) {
        debug_assert!(written <= chain.writable().len());
        self.ring.complete(chain.ticket(), written as u32);
    }

    /// Publishes the round's work, and returns whether another round must follow at once.
    pub(crate) fn end_round(&mut self) -> io::Result<bool> {
        if self.ring.publish() {
            event::signal(&self.interrupt)?;
        }
        self.budget = self.size;
        Ok(match std::mem::replace(&mut self.demand, Demand::Met) {
            Demand::Met => false,
            Demand::BudgetSpent => true,
            Demand::RingEmpty => {
                !std::mem::replace(&mut self.kicks_enabled, true) && self.ring.enable_kicks()
            }
        })
    }
}
