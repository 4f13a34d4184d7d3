//! The split ring (virtio 1.2, section 2.7).
//!
//! `virtio-queue` checks the layout, and has the descriptor's type. The rings are accessed here,
//! because that crate translates an address for each access, publishes each completion separately,
//! has no in-order batches, and ignores the driver's NO_INTERRUPT flag.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use virtio_bindings::virtio_ring::{VRING_AVAIL_F_NO_INTERRUPT, VRING_USED_F_NO_NOTIFY};
use virtio_queue::desc::split::Descriptor;
use virtio_queue::{Queue, QueueState};

use crate::area::{Area, DESCRIPTOR_SIZE, Table, full_barrier};
use crate::chain::{Chain, Ticket};
use crate::error::Error;
use crate::features;
use crate::memory::Memory;
use crate::ring::{Position, Ring, RingConfig, RingEntries};

// The available and the used ring each consist of flags, an index, the entries, and the other
// ring's event index.
const FLAGS: usize = 0;
const INDEX: usize = 2;
const ENTRIES: usize = 4;
const AVAILABLE_ENTRY_SIZE: usize = 2;
const USED_ENTRY_SIZE: usize = 8;

/// The device's end of a split virtqueue.
pub struct SplitRing {
    descriptors: Area,
    available: Area,
    used: Area,
    size: u16,
    /// `size - 1`. A load of `size` itself may be merged with that of an index beside it, and then
    /// waits for the last store to that index.
    index_mask: usize,
    features: u64,
    next_available: u16,
    /// The driver's available index when it was last read. Reading it for each request would take
    /// its cache line away from the driver.
    available_end: u16,
    next_used: u16,
    published: u16,
    /// The last used entry, if the next completion may overwrite it to form an in-order batch.
    mergeable: Option<u16>,
}

fn event_offset(size: u16, entry_size: usize) -> usize {
    ENTRIES + usize::from(size) * entry_size
}

#[inline(always)]
fn read_descriptor(table: Table, index: u16) -> Result<Descriptor, Error> {
    let [address, word] = table.get(index.into()).ok_or(Error::Chain)?;
    Ok(Descriptor::new(address, word as u32, (word >> 32) as u16, (word >> 48) as u16))
}

impl SplitRing {
    /// Pops a request of any shape, whose head descriptor is `descriptor`.
    fn pop_chain(
        &self,
        chain: &mut Chain,
        id: u16,
        mut descriptor: Descriptor,
    ) -> Result<(), Error> {
        let memory = self.descriptors.memory();
        let mut chain = chain.build(memory);
        let mut table = self.descriptors.as_table();
        // A chain with more descriptors than its table has loops.
        let mut entries_left = table.entries();
        let mut is_indirect = false;
        loop {
            let buffer = (descriptor.addr().0, descriptor.len());
            if descriptor.refers_to_indirect_table() {
                if is_indirect || descriptor.has_next() {
                    return Err(Error::Indirect);
                }
                table = Table::indirect(memory, buffer, self.size, self.features)?;
                (entries_left, is_indirect) = (table.entries(), true);
                descriptor = read_descriptor(table, 0)?;
                continue;
            }
            chain.push(buffer.0, buffer.1, descriptor.is_write_only())?;
            if !descriptor.has_next() {
                return chain.finish(id, 1);
            }
            entries_left -= 1;
            if entries_left == 0 {
                return Err(Error::Chain);
            }
            descriptor = read_descriptor(table, descriptor.next())?;
        }
    }

    #[inline]
    fn entry_offset(&self, index: u16, entry_size: usize) -> usize {
        ENTRIES + (usize::from(index) & self.index_mask) * entry_size
    }
}

impl RingEntries for SplitRing {
    #[inline]
    fn after(&self, index: u16, count: u64) -> u16 {
        index.wrapping_add(count as u16)
    }

    #[inline]
    fn read_entry(&self, index: u16) -> [u64; 2] {
        [self.available.load_u16(self.entry_offset(index, AVAILABLE_ENTRY_SIZE), Relaxed).into(), 0]
    }

    fn rewrite_entry(&self, index: u16, [head, _]: [u64; 2]) {
        let offset = self.entry_offset(index, AVAILABLE_ENTRY_SIZE);
        self.available.store_u16(offset, head as u16, Release);
    }

    fn has_published(&self, index: u16) -> bool {
        self.used.load_u16(INDEX, Relaxed) != index
    }

    fn is_pristine(&self) -> bool {
        let mut words = (0..=event_offset(self.size, USED_ENTRY_SIZE)).step_by(2);
        words.all(|offset| self.used.load_u16(offset, Relaxed) == 0)
    }

    fn taken_over_at(&self, published: u16, _: u16, now: u16) -> Option<u16> {
        (now != published && now == self.used.load_u16(INDEX, Relaxed)).then_some(published)
    }
}

impl Ring for SplitRing {
    fn new(
        memory: &Memory,
        config: &RingConfig,
        features: u64,
        position: Option<Position>,
    ) -> Result<Self, Error> {
        let size = config.size;
        let position = position.unwrap_or(Position { next_available: 0, next_used: 0 });
        if position.next_available.wrapping_sub(position.next_used) > size {
            return Err(Error::Position);
        }
        let table_len = usize::from(size) * DESCRIPTOR_SIZE;
        let descriptors = Area::new(memory, config.descriptors, table_len, 16)?;
        let available_len = event_offset(size, AVAILABLE_ENTRY_SIZE) + 2;
        let available = Area::new(memory, config.driver_area, available_len, 2)?;
        let used_len = event_offset(size, USED_ENTRY_SIZE) + 2;
        let used = Area::new(memory, config.device_area, used_len, 4)?;
        let layout = Queue::try_from(QueueState {
            max_size: size,
            size,
            ready: true,
            desc_table: config.descriptors,
            avail_ring: config.driver_area,
            used_ring: config.device_area,
            ..QueueState::default()
        });
        layout.map_err(|_| Error::Size(size))?;
        Ok(Self {
            descriptors,
            available,
            used,
            size,
            index_mask: usize::from(size) - 1,
            features,
            next_available: position.next_available,
            available_end: position.next_available,
            next_used: position.next_used,
            published: position.next_used,
            mergeable: None,
        })
    }

    #[inline]
    fn has_available(&self) -> bool {
        self.next_available != self.available_end
            || self.next_available != self.available.load_u16(INDEX, Acquire)
    }

    #[inline(always)]
    fn pop(&mut self, chain: &mut Chain) -> Result<bool, Error> {
        if self.next_available == self.available_end {
            // Acquire: the driver writes the index last, so the requests are visible once it is.
            let end = self.available.load_u16(INDEX, Acquire);
            if end == self.next_available {
                return Ok(false);
            }
            let room = self.size.saturating_sub(self.next_available.wrapping_sub(self.published));
            if end.wrapping_sub(self.next_available) > room {
                return Err(Error::Overrun);
            }
            self.available_end = end;
        }
        let offset = self.entry_offset(self.next_available, AVAILABLE_ENTRY_SIZE);
        let id = self.available.load_u16(offset, Relaxed);
        let head = read_descriptor(self.descriptors.as_table(), id)?;
        if head.has_next() || head.refers_to_indirect_table() {
            self.pop_chain(chain, id, head)?;
        } else {
            chain.set_single(
                self.descriptors.memory(),
                id,
                (head.addr().0, head.len()),
                head.is_write_only(),
            )?;
        }
        self.next_available = self.next_available.wrapping_add(1);
        Ok(true)
    }

    #[inline]
    fn unpop(&mut self, _: Ticket) {
        self.next_available = self.next_available.wrapping_sub(1);
    }

    #[inline(always)]
    fn complete(&mut self, ticket: Ticket, written: u32) {
        let at = self.mergeable.unwrap_or(self.next_used);
        let offset = self.entry_offset(at, USED_ENTRY_SIZE);
        self.used.store_u32(offset, ticket.id.into(), Relaxed);
        self.used.store_u32(offset + 4, written, Relaxed);
        let in_order = self.features & features::IN_ORDER != 0;
        self.mergeable = (in_order && ticket.can_share_used_entry()).then_some(at);
        self.next_used = self.next_used.wrapping_add(1);
    }

    #[inline]
    fn publish(&mut self) -> bool {
        let previous = std::mem::replace(&mut self.published, self.next_used);
        if previous == self.next_used {
            return false;
        }
        // Release: the batch's data and entries become visible with the index.
        self.used.store_u16(INDEX, self.next_used, Release);
        self.mergeable = None;

        full_barrier();
        if self.features & features::EVENT_INDEX != 0 {
            let offset = event_offset(self.size, AVAILABLE_ENTRY_SIZE);
            let event = self.available.load_u16(offset, Relaxed);
            event.wrapping_sub(previous) < self.next_used.wrapping_sub(previous)
        } else {
            self.available.load_u16(FLAGS, Relaxed) & VRING_AVAIL_F_NO_INTERRUPT as u16 == 0
        }
    }

    fn enable_kicks(&mut self) -> bool {
        if self.features & features::EVENT_INDEX != 0 {
            let offset = event_offset(self.size, USED_ENTRY_SIZE);
            self.used.store_u16(offset, self.next_available, Relaxed);
        } else {
            self.used.store_u16(FLAGS, 0, Relaxed);
        }
        full_barrier();
        self.has_available()
    }

    fn disable_kicks(&mut self) {
        // With EVENT_INDEX there is nothing to disable: the driver kicks only when it passes the
        // event index.
        if self.features & features::EVENT_INDEX == 0 {
            self.used.store_u16(FLAGS, VRING_USED_F_NO_NOTIFY as u16, Relaxed);
        }
    }

    fn position(&self) -> Position {
        Position { next_available: self.next_available, next_used: self.next_used }
    }
}
