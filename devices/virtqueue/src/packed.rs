//! The packed ring (virtio 1.2, section 2.8).

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::area::{Area, DESCRIPTOR_SIZE, Table, full_barrier};
use crate::chain::{Chain, ChainBuilder, Ticket};
use crate::error::Error;
use crate::features;
use crate::memory::Memory;
use crate::ring::{MAX_RING_SIZE, Position, Ring, RingConfig, RingEntries};

const NEXT: u16 = 1 << 0;
const WRITE: u16 = 1 << 1;
const INDIRECT: u16 = 1 << 2;
const AVAILABLE: u16 = 1 << 7;
const USED: u16 = 1 << 15;

const EVENTS_ENABLED: u32 = 0;
const EVENTS_DISABLED: u32 = 1;
const EVENT_AT_POSITION: u32 = 2;

/// The second half of a descriptor: its length, buffer ID and flags. That is one aligned word, so
/// it is read and written atomically.
#[derive(Clone, Copy)]
struct Control(u64);

impl Control {
    #[inline]
    fn new(len: u32, id: u16, flags: u16) -> Self {
        Self(u64::from(len) | u64::from(id) << 32 | u64::from(flags) << 48)
    }

    #[inline]
    fn len(self) -> u32 {
        self.0 as u32
    }

    #[inline]
    fn id(self) -> u16 {
        (self.0 >> 32) as u16
    }

    #[inline]
    fn flags(self) -> u16 {
        (self.0 >> 48) as u16
    }

    #[inline]
    fn has(self, flag: u16) -> bool {
        self.flags() & flag != 0
    }
}

/// An index into the descriptor ring, with its wrap counter in bit 15. It is one word, because a load
/// of two fields together has to wait until the stores to each have reached the cache.
#[derive(Clone, Copy, PartialEq)]
struct Cursor(u32);

impl Cursor {
    const WRAP: u32 = 1 << 15;
    const START: Self = Self(Self::WRAP);

    #[inline]
    fn from_index(word: u16) -> Self {
        Self(word.into())
    }

    #[inline]
    fn decode(word: u16, size: u16) -> Option<Self> {
        Some(Self::from_index(word)).filter(|cursor| cursor.entry() < size.into())
    }

    #[inline]
    fn encode(self) -> u16 {
        self.0 as u16
    }

    #[inline]
    fn entry(self) -> u32 {
        self.0 & (Self::WRAP - 1)
    }

    #[inline]
    fn wrap(self) -> bool {
        self.0 & Self::WRAP != 0
    }

    /// The same entry in the next lap.
    #[inline]
    fn flipped(self) -> Self {
        Self(self.0 ^ Self::WRAP)
    }

    /// The flags of a descriptor that is available in this lap.
    #[inline]
    fn available_flags(self) -> u16 {
        if self.wrap() { AVAILABLE } else { USED }
    }

    /// Advances by `entries`, which is at most the ring's size.
    #[inline]
    fn advanced(self, entries: u16, size: u16) -> Self {
        let ahead = self.0 + u32::from(entries);
        if self.entry() + u32::from(entries) < size.into() {
            Self(ahead)
        } else {
            Self(ahead - u32::from(size)).flipped()
        }
    }

    /// How many entries this cursor is ahead of `earlier`, modulo two laps.
    #[inline]
    fn since(self, earlier: Self, size: u16) -> u32 {
        let laps = match (self.wrap() == earlier.wrap(), self.entry() >= earlier.entry()) {
            (true, true) => 0,
            (false, _) => 1,
            (true, false) => 2,
        };
        laps * u32::from(size) + self.entry() - earlier.entry()
    }

    #[inline]
    fn offset(self) -> usize {
        self.entry() as usize * DESCRIPTOR_SIZE
    }
}

/// The device's end of a packed virtqueue.
pub struct PackedRing {
    descriptors: Area,
    driver_events: Area,
    device_events: Area,
    size: u16,
    features: u64,
    next_available: Cursor,
    next_used: Cursor,
    /// The number of entries that are popped and not yet published, which the driver must not
    /// reuse.
    held_entries: u32,
    /// The first completion since the last publish, not yet written. The driver reads used
    /// descriptors in order, so delaying this store hides the whole batch.
    batch_head: Option<(Cursor, Control)>,
    /// The last used descriptor, if the next completion may overwrite it to form an in-order batch.
    mergeable: Option<Cursor>,
}

impl PackedRing {
    #[inline]
    fn available_control(&self, at: Cursor) -> Option<Control> {
        // Acquire: the driver writes the head descriptor's flags last, so the rest of the chain is
        // visible once they are.
        let control = Control(self.descriptors.load_u64(at.offset() + 8, Acquire));
        (control.flags() & (AVAILABLE | USED) == at.available_flags()).then_some(control)
    }

    /// Pops a request of any shape. `control` is from its head descriptor.
    fn pop_chain(&mut self, chain: &mut Chain, mut control: Control) -> Result<(), Error> {
        let mut chain = chain.build(self.descriptors.memory());
        let free_entries = u32::from(self.size) - self.held_entries;
        let mut cursor = self.next_available;
        let mut entries = 0;
        loop {
            if u32::from(entries) == free_entries {
                return Err(if entries == 0 { Error::Overrun } else { Error::Chain });
            }
            let address = self.descriptors.load_u64(cursor.offset(), Relaxed);
            cursor = cursor.advanced(1, self.size);
            entries += 1;
            if control.has(INDIRECT) {
                if entries > 1 || control.has(NEXT) {
                    return Err(Error::Indirect);
                }
                self.push_table(&mut chain, address, control.len())?;
                break;
            }
            chain.push(address, control.len(), control.has(WRITE))?;
            if !control.has(NEXT) {
                break;
            }
            control = Control(self.descriptors.load_u64(cursor.offset() + 8, Relaxed));
        }
        chain.finish(control.id(), entries)?;
        self.next_available = cursor;
        self.held_entries += u32::from(entries);
        Ok(())
    }

    #[inline]
    fn push_table(&self, chain: &mut ChainBuilder, address: u64, len: u32) -> Result<(), Error> {
        let memory = self.descriptors.memory();
        let table = Table::indirect(memory, (address, len), self.size, self.features)?;
        // In an indirect table, only the WRITE flag has a meaning.
        for [address, word] in (0..).map_while(|index| table.get(index)) {
            chain.push(address, Control(word).len(), Control(word).has(WRITE))?;
        }
        Ok(())
    }

    fn set_kick_mode(&self, mode: u32) {
        // The other modes ignore the position. START keeps the word from being zero, which
        // `is_pristine` takes for a new ring.
        let position = if mode == EVENT_AT_POSITION { self.next_available } else { Cursor::START };
        self.device_events.store_u32(0, u32::from(position.encode()) | mode << 16, Relaxed);
    }
}

impl RingEntries for PackedRing {
    #[inline]
    fn after(&self, index: u16, entries: u64) -> u16 {
        let mut cursor = Cursor::from_index(index);
        let size = u64::from(self.size);
        let mut rest = entries;
        if entries > size {
            if entries / size % 2 == 1 {
                cursor = cursor.flipped();
            }
            rest = entries % size;
        }
        cursor.advanced(rest as u16, self.size).encode()
    }

    #[inline]
    fn read_entry(&self, index: u16) -> [u64; 2] {
        [0, 8].map(|at| self.descriptors.load_u64(Cursor::from_index(index).offset() + at, Relaxed))
    }

    fn rewrite_entry(&self, index: u16, [address, control]: [u64; 2]) {
        let at = Cursor::from_index(index);
        let old = Control(control);
        let flags = old.flags() & !(AVAILABLE | USED) | at.available_flags();
        self.descriptors.store_u64(at.offset(), address, Relaxed);
        let control = Control::new(old.len(), old.id(), flags);
        self.descriptors.store_u64(at.offset() + 8, control.0, Release);
    }

    fn has_published(&self, index: u16) -> bool {
        self.available_control(Cursor::from_index(index)).is_none()
    }

    fn is_pristine(&self) -> bool {
        self.device_events.load_u32(0, Relaxed) == 0
    }

    /// A frontend can't tell how far the device got in a packed ring, so it continues from its own
    /// stale index.
    fn taken_over_at(&self, _: u16, before: u16, now: u16) -> Option<u16> {
        (now != before).then_some(before)
    }
}

impl Ring for PackedRing {
    fn new(
        memory: &Memory,
        config: &RingConfig,
        features: u64,
        position: Option<Position>,
    ) -> Result<Self, Error> {
        let size = config.size;
        if !(1..=MAX_RING_SIZE).contains(&size) {
            return Err(Error::Size(size));
        }
        let cursor = |word| Cursor::decode(word, size).ok_or(Error::Position);
        let (next_available, next_used) = match position {
            Some(position) => (cursor(position.next_available)?, cursor(position.next_used)?),
            None => (Cursor::START, Cursor::START),
        };
        let held_entries = next_available.since(next_used, size);
        if held_entries > size.into() {
            return Err(Error::Position);
        }
        let ring_len = usize::from(size) * DESCRIPTOR_SIZE;
        Ok(Self {
            descriptors: Area::new(memory, config.descriptors, ring_len, 16)?,
            driver_events: Area::new(memory, config.driver_area, 4, 4)?,
            device_events: Area::new(memory, config.device_area, 4, 4)?,
            size,
            features,
            next_available,
            next_used,
            held_entries,
            batch_head: None,
            mergeable: None,
        })
    }

    #[inline]
    fn has_available(&self) -> bool {
        self.available_control(self.next_available).is_some()
    }

    #[inline(always)]
    fn pop(&mut self, chain: &mut Chain) -> Result<bool, Error> {
        let Some(control) = self.available_control(self.next_available) else {
            return Ok(false);
        };
        if control.has(NEXT | INDIRECT) || self.held_entries == u32::from(self.size) {
            return self.pop_chain(chain, control).map(|()| true);
        }
        let address = self.descriptors.load_u64(self.next_available.offset(), Relaxed);
        chain.set_single(
            self.descriptors.memory(),
            control.id(),
            (address, control.len()),
            control.has(WRITE),
        )?;
        self.next_available = self.next_available.advanced(1, self.size);
        self.held_entries += 1;
        Ok(true)
    }

    #[inline]
    fn unpop(&mut self, ticket: Ticket) {
        // Going back by n entries is going forward by `size - n`, with the wrap counter flipped.
        let ahead = self.next_available.advanced(self.size - ticket.entries, self.size);
        self.next_available = ahead.flipped();
        self.held_entries -= u32::from(ticket.entries);
    }

    #[inline(always)]
    fn complete(&mut self, ticket: Ticket, written: u32) {
        let at = self.mergeable.unwrap_or(self.next_used);
        let lap = if at.wrap() { AVAILABLE | USED } else { 0 };
        let control = Control::new(written, ticket.id, if written > 0 { lap | WRITE } else { lap });
        match self.batch_head {
            Some((head, _)) if head != at => {
                self.descriptors.store_u64(at.offset() + 8, control.0, Relaxed);
            }
            _ => self.batch_head = Some((at, control)),
        }
        let in_order = self.features & features::IN_ORDER != 0;
        self.mergeable = (in_order && ticket.can_share_used_entry()).then_some(at);
        self.next_used = self.next_used.advanced(ticket.entries, self.size);
    }

    #[inline]
    fn publish(&mut self) -> bool {
        let Some((head, control)) = self.batch_head.take() else {
            return false;
        };
        // Release: the batch's data and its other descriptors become visible with this one.
        self.descriptors.store_u64(head.offset() + 8, control.0, Release);
        let published = self.next_used.since(head, self.size);
        self.held_entries -= published;
        self.mergeable = None;

        full_barrier();
        // A single load, so that the position and the mode come from the same store by the driver.
        let word = self.driver_events.load_u32(0, Relaxed);
        match word >> 16 & 3 {
            EVENTS_DISABLED => false,
            EVENT_AT_POSITION if self.features & features::EVENT_INDEX != 0 => {
                Cursor::decode(word as u16, self.size)
                    .is_none_or(|event| event.since(head, self.size) < published)
            }
            _ => true,
        }
    }

    fn enable_kicks(&mut self) -> bool {
        let by_position = self.features & features::EVENT_INDEX != 0;
        self.set_kick_mode(if by_position { EVENT_AT_POSITION } else { EVENTS_ENABLED });
        full_barrier();
        self.has_available()
    }

    fn disable_kicks(&mut self) {
        self.set_kick_mode(EVENTS_DISABLED);
    }

    fn position(&self) -> Position {
        Position {
            next_available: self.next_available.encode(),
            next_used: self.next_used.encode(),
        }
    }
}
