//! A record of the requests in flight, from which a restarted daemon recovers.
//!
//! A ring alone doesn't show which requests are in flight: they complete in any order, and their
//! ring entries are reused. So each popped entry is copied to memory that outlives the process.
//! Recovery writes the unfinished entries back into the ring, right after the last published
//! completion, and they are popped again like new requests.
//!
//! The process may die between any two stores. Those that it has made still reach memory, on
//! a weakly ordered processor too, so only the compiler's order matters. Every store is `Release`,
//! which keeps earlier ones before it.

use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use crate::area::Area;
use crate::chain::{Chain, Ticket};
use crate::error::Error;
use crate::features;
use crate::memory::Memory;
use crate::ring::{Position, Ring, RingConfig};

// Offsets in the header. STATE holds a ring index, the origin, and IDLE or RECORDING. POPPED,
// PUBLISHED and PUBLISHING count ring entries since the origin.
const STATE: usize = 0;
const POPPED: usize = 8;
const PUBLISHED: usize = 16;
/// Ahead of PUBLISHED while a batch is being published.
const PUBLISHING: usize = 24;
const IDENTITY: usize = 32;
const FRONTEND_INDEX: usize = 80;
const RECORDS: usize = 128;

/// Nothing is in flight, whatever the records say.
const IDLE: u64 = 1 << 16;
const RECORDING: u64 = 2 << 16;

// Offsets in a record. After the ring entry's two words come the value of POPPED before the entry
// was popped, and the value that PUBLISHED reaches when its completion is visible.
const POPPED_BEFORE: usize = 16;
const COMPLETED: usize = 24;
const RECORD_SIZE: usize = 32;
const IN_FLIGHT: u64 = u64::MAX;

/// Where one virtqueue's journal is kept, and how to recover from it.
#[derive(Clone)]
pub struct Journal {
    /// Memory that outlives the process.
    pub store: Memory,
    /// Where in `store` this ring has [`Journal::size`] bytes.
    pub offset: u64,
    /// Identifies the guest's memory, so that another guest's journal is not applied.
    pub guest: [u64; 2],
    /// Whether a ring that has been used must have a journal, because nothing else knows its
    /// position.
    pub required: bool,
    /// The frontend's index into the ring, if the frontend may discard requests while the backend
    /// is disconnected. QEMU does that with the frames that a guest transmits.
    pub frontend_index: Option<u16>,
}

impl Journal {
    /// The bytes needed for a ring of `size`.
    pub const fn size(size: u16) -> usize {
        RECORDS + size as usize * RECORD_SIZE
    }

    fn area(&self, size: u16) -> Result<Area, Error> {
        Area::new(&self.store, self.offset, Self::size(size), 8).map_err(|_| Error::Journal)
    }

    /// Empties the journal, after the ring has stopped cleanly.
    pub fn clear(&self) {
        if let Ok(area) = self.area(0) {
            area.store_u64(STATE, 0, Release);
        }
    }

    /// Whether the journal is empty.
    pub fn is_clear(&self) -> bool {
        self.area(0).is_ok_and(|area| area.load_u64(STATE, Relaxed) == 0)
    }

    /// Like [`Ring::new`], but if the journal is of this same ring, it overrides `position`.
    pub fn attach<R: Ring>(
        &self,
        memory: &Memory,
        config: &RingConfig,
        features: u64,
        position: Option<Position>,
    ) -> Result<(R, Recorder), Error> {
        let area = self.area(config.size)?;
        let RingConfig { size, descriptors, driver_area, device_area } = *config;
        let shape = features & features::PACKED | u64::from(size);
        let identity = [self.guest[0], self.guest[1], shape, descriptors, driver_area, device_area];
        let identity = (IDENTITY..).step_by(8).zip(identity);

        let state = area.load_u64(STATE, Relaxed);
        let is_same_ring =
            state != 0 && identity.clone().all(|(at, word)| area.load_u64(at, Relaxed) == word);
        let at = |index| Some(Position { next_available: index, next_used: index });
        let mut ring = R::new(memory, config, features, position)?;
        if !ring.is_pristine() && is_same_ring {
            ring = R::new(memory, config, features, at(state as u16))?;
            let at_index = |index| R::new(memory, config, features, at(index));
            ring = self.recover(&area, ring, size, state & RECORDING != 0, at_index)?;
        } else if !ring.is_pristine() && self.required {
            return Err(Error::Journal);
        } else {
            area.store_u64(STATE, 0, Release);
            for (at, word) in identity {
                area.store_u64(at, word, Release);
            }
        }
        // This marks a packed ring as used, which must happen before any descriptor is overwritten.
        ring.disable_kicks();

        let origin = u64::from(ring.position().next_used);
        area.store_u64(STATE, IDLE | origin, Release);
        area.store_u64(FRONTEND_INDEX, self.frontend_index.unwrap_or(0).into(), Release);
        let completions = (0..size).map(|index| record(index) + COMPLETED);
        for at in completions.chain([POPPED, PUBLISHED, PUBLISHING]) {
            area.store_u64(at, 0, Release);
        }
        area.store_u64(STATE, RECORDING | origin, Release);
        let links = vec![0; size.into()];
        let free = (0..size).rev().collect();
        Ok((ring, Recorder { area, links, free, unpublished: Vec::new(), popped: 0, completed: 0 }))
    }

    /// Returns a ring whose next requests are those that were in flight. `ring` must be at the
    /// journal's origin. Recovery is idempotent, so a crash during it does no harm.
    fn recover<R: Ring>(
        &self,
        area: &Area,
        ring: R,
        size: u16,
        recording: bool,
        ring_at: impl Fn(u16) -> Result<R, Error>,
    ) -> Result<R, Error> {
        let count = |at| if recording { area.load_u64(at, Relaxed) } else { 0 };
        let index = |count| ring.after(ring.position().next_used, count);
        let published =
            count(if ring.has_published(index(count(PUBLISHED))) { PUBLISHING } else { PUBLISHED });
        let before = area.load_u64(FRONTEND_INDEX, Relaxed) as u16;
        let takeover = (self.frontend_index)
            .and_then(|now| ring.taken_over_at(index(published), before, now).zip(Some(now)));
        if let Some((began, now)) = takeover
            && [published, count(PUBLISHED)].map(index).contains(&began)
        {
            return ring_at(now);
        }

        let is_in_flight = |&at: &usize| {
            count(at + POPPED_BEFORE) < count(POPPED) && count(at + COMPLETED) > published
        };
        let mut in_flight: Vec<_> = (0..size).map(record).filter(is_in_flight).collect();
        if count(POPPED).checked_sub(published) != Some(in_flight.len() as u64) {
            return Err(Error::Journal);
        }
        in_flight.sort_by_key(|at| count(at + POPPED_BEFORE));
        for (entry, at) in (published..count(POPPED)).zip(in_flight) {
            ring.rewrite_entry(index(entry), [0, 8].map(|word| area.load_u64(at + word, Relaxed)));
        }
        let mut ring = ring_at(index(published))?;
        let Some((_, now)) = takeover else { return Ok(ring) };
        // The frontend began to complete requests at a later index. The driver reads in order, so
        // the requests before that index must be completed too.
        let mut chain = Chain::all_readable();
        while ring.position().next_available != now && ring.pop(&mut chain)? {
            ring.complete(chain.ticket(), 0);
        }
        let _ = ring.publish();
        ring_at(now)
    }
}

#[inline]
fn record(index: u16) -> usize {
    RECORDS + usize::from(index) * RECORD_SIZE
}

/// Writes a [`Journal`]. Call its methods instead of the ring's own.
pub struct Recorder {
    area: Area,
    /// For each record, the record of the same request's previous entry. A ticket has the last
    /// record.
    links: Vec<u16>,
    free: Vec<u16>,
    unpublished: Vec<u16>,
    popped: u64,
    completed: u64,
}

impl Recorder {
    /// [`Ring::pop`].
    #[inline(always)]
    pub fn pop(&mut self, ring: &mut impl Ring, chain: &mut Chain) -> Result<bool, Error> {
        let first = ring.position().next_available;
        if !ring.pop(chain)? {
            return Ok(false);
        }
        let ticket = chain.ticket_mut();
        for entry in 0..ticket.entries.into() {
            let index = self.free.pop().ok_or(Error::Overrun)?;
            let at = record(index);
            let words = ring.read_entry(ring.after(first, entry));
            self.area.store_u64(at + POPPED_BEFORE, self.popped + entry, Release);
            self.area.store_u64(at, words[0], Release);
            self.area.store_u64(at + 8, words[1], Release);
            self.area.store_u64(at + COMPLETED, IN_FLIGHT, Release);
            self.links[usize::from(index)] = std::mem::replace(&mut ticket.record, index);
        }
        self.popped += u64::from(ticket.entries);
        self.area.store_u64(POPPED, self.popped, Release);
        // A completion overwrites a packed ring's entry with a relaxed store, which must come later.
        compiler_fence(SeqCst);
        Ok(true)
    }

    /// [`Ring::unpop`].
    pub fn unpop(&mut self, ring: &mut impl Ring, ticket: Ticket) {
        ring.unpop(ticket);
        self.popped -= u64::from(ticket.entries);
        self.area.store_u64(POPPED, self.popped, Release);
        let kept = self.unpublished.len();
        self.close(ticket, 0);
        self.free.extend(self.unpublished.drain(kept..));
    }

    /// [`Ring::complete`].
    #[inline(always)]
    pub fn complete(&mut self, ring: &mut impl Ring, ticket: Ticket, written: u32) {
        self.completed += u64::from(ticket.entries);
        self.close(ticket, self.completed);
        ring.complete(ticket, written);
    }

    #[inline(always)]
    fn close(&mut self, ticket: Ticket, completed: u64) {
        let mut index = ticket.record;
        for _ in 0..ticket.entries {
            self.area.store_u64(record(index) + COMPLETED, completed, Release);
            self.unpublished.push(index);
            index = self.links[usize::from(index)];
        }
    }

    /// [`Ring::publish`].
    #[inline]
    #[must_use]
    pub fn publish(&mut self, ring: &mut impl Ring) -> bool {
        if self.unpublished.is_empty() {
            return false;
        }
        self.area.store_u64(PUBLISHING, self.completed, Release);
        let interrupt = ring.publish();
        self.area.store_u64(PUBLISHED, self.completed, Release);
        self.free.append(&mut self.unpublished);
        interrupt
    }
}
