//! A record of the requests in flight, from which a successor goes on after a crash.
//!
//! A ring alone can't tell which requests are open: they complete in any order, and the slots that
//! announced them are reused. So each popped slot is copied to memory that outlives the process.
//! Recovery writes the open ones back into the ring, right after the last completion that the
//! driver can see, and they are popped like new ones.
//!
//! The process may die between any two stores. They are all `Release`, which keeps their order.

use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::{Area, Chain, Error, Memory, Position, Ring, RingConfig, Ticket, features};

// The header. Its three counts are of slots since the index in STATE.
const STATE: usize = 0;
const POPPED: usize = 8;
const SHOWN: usize = 16;
/// Ahead of SHOWN while a batch is being published.
const SHOWING: usize = 24;
const IDENTITY: usize = 32;
const FRONT_END: usize = 80;
const RECORDS: usize = 128;

/// Nothing is in flight, whatever the records say.
const SETTLED: u64 = 1 << 16;
const RECORDING: u64 = 2 << 16;

// A record: the slot's two words, POPPED before it, and the count that shows its completion.
const TAKEN: usize = 16;
const COMPLETED: usize = 24;
const RECORD_SIZE: usize = 32;
const OPEN: u64 = u64::MAX;

/// What a [`Journal`] needs of a ring. Indices are those of a [`Position`].
pub trait Slots {
    /// The index that lies `slots` after `index`.
    fn after(&self, index: u16, slots: u64) -> u16;

    /// What the driver put at `index`.
    fn read_slot(&self, index: u16) -> [u64; 2];

    /// Makes a slot that was read elsewhere available at `index`.
    fn rewrite_slot(&self, index: u16, slot: [u64; 2]);

    /// Whether a batch of completions that begins at `index` has been published.
    fn has_shown(&self, index: u16) -> bool;

    /// Whether no device has left a trace since the driver made the ring.
    fn is_pristine(&self) -> bool;

    /// Where the front end began to complete requests itself, if it did. The device had `shown`
    /// all before that index, and the front end's own index has gone from `before` to `now`.
    fn taken_over_at(&self, shown: u16, before: u16, now: u16) -> Option<u16>;
}

/// The place of one ring's record.
#[derive(Clone)]
pub struct Journal {
    /// Memory that outlives the process.
    pub store: Memory,
    /// Where in `store` this ring has [`Journal::size`] bytes.
    pub offset: u64,
    /// Tells this guest's memory from any other's.
    pub guest: [u64; 2],
    /// Whether a ring in use must have a record, because nobody else knows its position.
    pub required: bool,
    /// Where the front end thinks the ring stands, if it may discard requests while the device is
    /// away. QEMU does that with frames that the guest sends.
    pub front_end: Option<u16>,
}

impl Journal {
    /// The bytes needed for a ring of `size`.
    pub const fn size(size: u16) -> usize {
        RECORDS + size as usize * RECORD_SIZE
    }

    fn area(&self, size: u16) -> Result<Area, Error> {
        Area::new(&self.store, self.offset, Self::size(size), 8).map_err(|_| Error::Journal)
    }

    /// Drops the record, once the ring has stopped in order.
    pub fn clear(&self) {
        self.area(0).iter().for_each(|area| area.store_u64(STATE, 0, Release));
    }

    /// Whether there is no record.
    pub fn is_clear(&self) -> bool {
        self.area(0).is_ok_and(|area| area.load_u64(STATE, Relaxed) == 0)
    }

    /// Like [`Ring::new`], but a record of this very ring overrules `position`.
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
        let known = state != 0 && identity.clone().all(|(at, it)| area.load_u64(at, Relaxed) == it);
        let at = |index| Some(Position { next_available: index, next_used: index });
        let mut ring = R::new(memory, config, features, position)?;
        if !ring.is_pristine() && known {
            ring = R::new(memory, config, features, at(state as u16))?;
            let at_index = |index| R::new(memory, config, features, at(index));
            ring = self.recover(&area, ring, size, state & RECORDING != 0, at_index)?;
        } else if !ring.is_pristine() && self.required {
            return Err(Error::Journal);
        } else {
            area.store_u64(STATE, 0, Release);
            identity.for_each(|(at, word)| area.store_u64(at, word, Release));
        }
        // This leaves a trace in a packed ring before any of its slots is overwritten.
        ring.disable_kicks();

        let origin = u64::from(ring.position().next_used);
        area.store_u64(STATE, SETTLED | origin, Release);
        area.store_u64(FRONT_END, self.front_end.unwrap_or(0).into(), Release);
        let completions = (0..size).map(|index| record(index) + COMPLETED);
        completions.chain([POPPED, SHOWN, SHOWING]).for_each(|at| area.store_u64(at, 0, Release));
        area.store_u64(STATE, RECORDING | origin, Release);
        let (links, free) = (vec![0; size.into()], (0..size).rev().collect());
        Ok((ring, Recorder { area, links, free, unpublished: Vec::new(), popped: 0, completed: 0 }))
    }

    /// Returns a ring in which the open requests come next. `ring` stands at the record's origin.
    /// Doing this twice does no harm.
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
        let shown = count(if ring.has_shown(index(count(SHOWN))) { SHOWING } else { SHOWN });
        let before = area.load_u64(FRONT_END, Relaxed) as u16;
        let takeover = (self.front_end)
            .and_then(|now| ring.taken_over_at(index(shown), before, now).zip(Some(now)));
        if let Some((began, now)) = takeover
            && [shown, count(SHOWN)].map(index).contains(&began)
        {
            return ring_at(now);
        }

        let is_open =
            |&at: &usize| count(at + TAKEN) < count(POPPED) && count(at + COMPLETED) > shown;
        let mut open: Vec<_> = (0..size).map(record).filter(is_open).collect();
        if count(POPPED).checked_sub(shown) != Some(open.len() as u64) {
            return Err(Error::Journal);
        }
        open.sort_by_key(|at| count(at + TAKEN));
        for (slot, at) in (shown..count(POPPED)).zip(open) {
            ring.rewrite_slot(index(slot), [0, 8].map(|word| area.load_u64(at + word, Relaxed)));
        }
        let mut ring = ring_at(index(shown))?;
        let Some((_, now)) = takeover else { return Ok(ring) };
        // The front end began further on, and the driver can't get past the gap.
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

/// Keeps a [`Journal`]. Its methods stand in for those of the ring that came with it.
pub struct Recorder {
    area: Area,
    /// By record: that of the request's previous slot. A ticket names the last.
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
        for slot in 0..ticket.slots.into() {
            let index = self.free.pop().ok_or(Error::Overrun)?;
            let (at, words) = (record(index), ring.read_slot(ring.after(first, slot)));
            self.area.store_u64(at + TAKEN, self.popped + slot, Release);
            self.area.store_u64(at, words[0], Release);
            self.area.store_u64(at + 8, words[1], Release);
            self.area.store_u64(at + COMPLETED, OPEN, Release);
            self.links[usize::from(index)] = std::mem::replace(&mut ticket.record, index);
        }
        self.popped += u64::from(ticket.slots);
        self.area.store_u64(POPPED, self.popped, Release);
        Ok(true)
    }

    /// [`Ring::unpop`].
    pub fn unpop(&mut self, ring: &mut impl Ring, ticket: Ticket) {
        ring.unpop(ticket);
        self.popped -= u64::from(ticket.slots);
        self.area.store_u64(POPPED, self.popped, Release);
        let kept = self.unpublished.len();
        self.close(ticket, 0);
        self.free.extend(self.unpublished.drain(kept..));
    }

    /// [`Ring::complete`].
    #[inline(always)]
    pub fn complete(&mut self, ring: &mut impl Ring, ticket: Ticket, written: u32) {
        self.completed += u64::from(ticket.slots);
        self.close(ticket, self.completed);
        ring.complete(ticket, written);
    }

    #[inline(always)]
    fn close(&mut self, ticket: Ticket, completed: u64) {
        let mut index = ticket.record;
        for _ in 0..ticket.slots {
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
        self.area.store_u64(SHOWING, self.completed, Release);
        let interrupt = ring.publish();
        self.area.store_u64(SHOWN, self.completed, Release);
        self.free.append(&mut self.unpublished);
        interrupt
    }
}
