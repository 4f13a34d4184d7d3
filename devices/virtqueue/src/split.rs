//! The split ring (virtio 1.2, section 2.7).
//!
//! `virtio-queue` checks the layout and walks the descriptor chains. The used ring is written here,
//! because that crate publishes each completion separately, has no in-order batches, and ignores
//! the driver's NO_INTERRUPT flag.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use virtio_bindings::virtio_ring::{VRING_AVAIL_F_NO_INTERRUPT, VRING_USED_F_NO_NOTIFY};
use virtio_queue::{Queue, QueueOwnedT, QueueState, QueueT};

use crate::area::{Area, full_barrier};
use crate::chain::{Chain, Ticket, descriptor_limit};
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
    queue: Queue,
    available: Area,
    used: Area,
    features: u64,
    next_used: u16,
    published: u16,
    /// The last used entry, if the next completion may overwrite it to form an in-order batch.
    mergeable: Option<u16>,
}

fn event_offset(size: u16, entry_size: usize) -> usize {
    ENTRIES + usize::from(size) * entry_size
}

impl SplitRing {
    #[inline]
    fn entry_offset(&self, index: u16, entry_size: usize) -> usize {
        ENTRIES + usize::from(index & (self.queue.size() - 1)) * entry_size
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
        let mut words = (0..=event_offset(self.queue.size(), USED_ENTRY_SIZE)).step_by(2);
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
        Area::new(memory, config.descriptors, usize::from(size) * 16, 16)?;
        let available_len = event_offset(size, AVAILABLE_ENTRY_SIZE) + 2;
        let available = Area::new(memory, config.driver_area, available_len, 2)?;
        let used_len = event_offset(size, USED_ENTRY_SIZE) + 2;
        let used = Area::new(memory, config.device_area, used_len, 4)?;
        let queue = Queue::try_from(QueueState {
            max_size: size,
            size,
            ready: true,
            next_avail: position.next_available,
            desc_table: config.descriptors,
            avail_ring: config.driver_area,
            used_ring: config.device_area,
            ..QueueState::default()
        });
        Ok(Self {
            queue: queue.map_err(|_| Error::Size(size))?,
            available,
            used,
            features,
            next_used: position.next_used,
            published: position.next_used,
            mergeable: None,
        })
    }

    #[inline]
    fn has_available(&self) -> bool {
        self.available.load_u16(INDEX, Acquire) != self.queue.next_avail()
    }

    #[inline]
    fn pop(&mut self, chain: &mut Chain) -> Result<bool, Error> {
        if !self.has_available() {
            return Ok(false);
        }
        let size = self.queue.size();
        if self.queue.next_avail().wrapping_sub(self.published) >= size {
            return Err(Error::Overrun);
        }
        let memory = self.available.memory();
        let mut requests = self.queue.iter(memory.mapping()).map_err(|_| Error::Overrun)?;
        let Some(descriptors) = requests.next() else {
            return Ok(false);
        };
        let id = descriptors.head_index();
        let mut chain = chain.build(memory);
        // The iterator stops silently at a malformed descriptor, so check that the last one has no
        // NEXT flag.
        let mut ended = false;
        for descriptor in descriptors.take(descriptor_limit(size)) {
            chain.push(descriptor.addr().0, descriptor.len(), descriptor.is_write_only())?;
            ended = !descriptor.has_next();
        }
        if !ended {
            return Err(Error::Chain);
        }
        chain.finish(id, 1)?;
        Ok(true)
    }

    #[inline]
    fn unpop(&mut self, _: Ticket) {
        self.queue.go_to_previous_position();
    }

    #[inline]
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
            let offset = event_offset(self.queue.size(), AVAILABLE_ENTRY_SIZE);
            let event = self.available.load_u16(offset, Relaxed);
            event.wrapping_sub(previous) < self.next_used.wrapping_sub(previous)
        } else {
            self.available.load_u16(FLAGS, Relaxed) & VRING_AVAIL_F_NO_INTERRUPT as u16 == 0
        }
    }

    fn enable_kicks(&mut self) -> bool {
        if self.features & features::EVENT_INDEX != 0 {
            let offset = event_offset(self.queue.size(), USED_ENTRY_SIZE);
            self.used.store_u16(offset, self.queue.next_avail(), Relaxed);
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
        Position { next_available: self.queue.next_avail(), next_used: self.next_used }
    }
}
