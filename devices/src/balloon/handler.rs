//! Serves all of the balloon's virtqueues on one thread, so that a page is never released after it
//! has been deflated.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ringlet_sys::{event, page_size};
use ringlet_virtqueue::{Chain, Ring};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use super::fragments::Fragments;
use super::ram::{ExpectedContents, Ram, Reclaim};
use super::statistics::{Collector, Queries};
use super::{MUST_TELL_HOST, PAGE, PAGE_POISON, REPORTING, STATISTICS};
use crate::runtime::{Activation, Fault, Handler, Poller, Queue};

const INFLATE: usize = 0;
const DEFLATE: usize = 1;
/// The most pages in one request. Linux sends 256.
const MAX_PAGES: usize = 1 << 16;
/// After this long without inflation, the deferred pages are released without waiting for the rest
/// of their huge pages.
const FRAGMENT_TIMEOUT: Itimerspec = Itimerspec {
    it_value: Timespec { tv_sec: 0, tv_nsec: 100_000_000 },
    it_interval: Timespec { tv_sec: 0, tv_nsec: 0 },
};

pub(super) struct BalloonHandler {
    ram: Ram,
    features: u64,
    after_report: ExpectedContents,
    statistics: Collector,
    fragments: Fragments,
    fragment_timer: Option<OwnedFd>,
    chain: Chain,
    ranges: Vec<Range<u64>>,
}

/// The guest addresses of the pages that an inflate or deflate request lists.
fn pages(chain: &Chain) -> Result<impl Iterator<Item = u64>, Fault> {
    let mut numbers = chain.readable();
    if numbers.len() > MAX_PAGES * size_of::<u32>() {
        return Err(Fault::Driver("a request names too many pages"));
    }
    Ok(std::iter::from_fn(move || numbers.take::<u32>()).map(|number| u64::from(number) * PAGE))
}

impl BalloonHandler {
    pub(super) fn new(
        &Activation { ref memory, features, .. }: &Activation,
        reclaim: Reclaim,
        poison: u32,
        queries: &Arc<Queries>,
    ) -> Self {
        Self {
            ram: Ram { memory: memory.clone(), reclaim },
            features,
            after_report: match poison {
                _ if features & PAGE_POISON == 0 => ExpectedContents::Anything,
                0 => ExpectedContents::Zeroes,
                _ => ExpectedContents::Poison,
            },
            statistics: Collector::new(queries.clone()),
            fragments: Fragments::default(),
            fragment_timer: None,
            chain: Chain::default(),
            ranges: Vec::new(),
        }
    }

    fn inflate<R: Ring>(&mut self, queue: &mut Queue<R>) -> Result<(), Fault> {
        while queue.pop(&mut self.chain)? {
            let pages = pages(&self.chain)?.filter(|&page| self.ram.contains(page));
            self.ranges.extend(pages.filter_map(|page| self.fragments.insert(page)));
            self.ram.release(&mut self.ranges, ExpectedContents::Anything);
            // Without MUST_TELL_HOST the driver may reuse a page at any time after this request, so
            // its release can't be deferred.
            if self.features & MUST_TELL_HOST == 0 {
                self.release_fragments();
                self.fragments = Fragments::default();
            } else if let Some(timer) = &self.fragment_timer {
                timerfd_settime(timer, TimerfdTimerFlags::empty(), &FRAGMENT_TIMEOUT)
                    .map_err(io::Error::from)?;
            }
            queue.complete(&self.chain, 0);
        }
        Ok(())
    }

    fn deflate<R: Ring>(&mut self, queue: &mut Queue<R>) -> Result<(), Fault> {
        while queue.pop(&mut self.chain)? {
            for page in pages(&self.chain)? {
                self.fragments.remove(page);
            }
            queue.complete(&self.chain, 0);
        }
        Ok(())
    }

    fn release_fragments(&mut self) {
        let release = |ranges: &mut _| self.ram.release(ranges, ExpectedContents::Anything);
        self.fragments.take_whole(page_size(), release);
    }

    fn take_reports<R: Ring>(&mut self, queue: &mut Queue<R>) -> Result<(), Fault> {
        while queue.pop(&mut self.chain)? {
            if self.after_report != ExpectedContents::Poison {
                let buffers = self.chain.writable().vectors();
                self.ranges.extend(buffers.filter_map(|buffer| self.ram.locate(buffer)));
                self.ram.release(&mut self.ranges, self.after_report);
            }
            queue.complete(&self.chain, 0);
        }
        Ok(())
    }
}

impl<const N: usize> Handler<N> for BalloonHandler {
    fn start(&mut self, poller: &Poller) -> io::Result<()> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        poller.wake_on(
            self.fragment_timer.insert(timerfd_create(TimerfdClockId::Monotonic, flags)?),
        )?;
        poller.wake_on(&self.statistics.queries.wake)
    }

    fn process<R: Ring>(&mut self, queues: &mut [Queue<R>; N], _: &Poller) -> Result<(), Fault> {
        self.inflate(&mut queues[INFLATE])?;
        self.deflate(&mut queues[DEFLATE])?;
        if !self.fragments.is_empty() && self.fragment_timer.as_ref().is_some_and(event::take) {
            self.release_fragments();
        }
        if self.features & STATISTICS != 0 {
            self.statistics.process(&mut queues[DEFLATE + 1])?;
        }
        if self.features & REPORTING != 0 {
            self.take_reports(&mut queues[N - 1])?;
        }
        Ok(())
    }

    fn finish<R: Ring>(&mut self, queues: &mut [Queue<R>; N]) {
        self.release_fragments();
        if let Some(queue) = queues.get_mut(DEFLATE + 1) {
            self.statistics.finish(queue);
        }
    }
}
