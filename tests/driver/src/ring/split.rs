//! The driver's end of a split ring.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use ringlet_virtqueue::{Area, Memory, RingConfig, features, full_barrier};

use super::{Buffer, DriverRing, INDIRECT, Outstanding, Used, write_table};

pub(super) struct Split {
    memory: Memory,
    descriptors: Area,
    available: Area,
    used: Area,
    size: usize,
    event_index: bool,
    next_available: u16,
    available_at_kick: u16,
    next_used: u16,
    /// First in, first out, so that an in-order device sees descriptors in ring order.
    free: VecDeque<u16>,
    links: Vec<u16>,
    outstanding: Outstanding,
}

fn word(buffer: &Buffer, flags: u16, next: u16) -> u64 {
    u64::from(buffer.len) | u64::from(flags) << 32 | u64::from(next) << 48
}

impl Split {
    pub(super) fn new(memory: &Memory, config: &RingConfig, accepted: u64) -> Self {
        let size = usize::from(config.size);
        Self {
            memory: memory.clone(),
            descriptors: Area::new(memory, config.descriptors, 16 * size, 16).unwrap(),
            available: Area::new(memory, config.driver_area, 6 + 2 * size, 2).unwrap(),
            used: Area::new(memory, config.device_area, 6 + 8 * size, 4).unwrap(),
            size,
            event_index: accepted & features::EVENT_INDEX != 0,
            next_available: 0,
            available_at_kick: 0,
            next_used: 0,
            free: (0..config.size).collect(),
            links: vec![0; size],
            outstanding: Outstanding::new(config.size, accepted),
        }
    }

    fn entry(&self, index: u16) -> usize {
        usize::from(index) & (self.size - 1)
    }
}

impl DriverRing for Split {
    fn add(&mut self, buffers: &[Buffer], table: Option<u64>) -> Option<u16> {
        let count = if table.is_some() { 1 } else { buffers.len() };
        let head = *self.free.front().filter(|_| count <= self.free.len())?;
        self.outstanding.add(head, count, buffers);
        let pointer = table.map(|table| {
            [write_table(&self.memory, table, buffers, |index, buffer| {
                word(buffer, buffer.flags(index + 1 < buffers.len()), index as u16 + 1)
            })]
        });
        let indirect = if table.is_some() { INDIRECT } else { 0 };
        for (index, buffer) in
            pointer.as_ref().map_or(buffers, |pointer| pointer).iter().enumerate()
        {
            let descriptor = usize::from(self.free.pop_front().unwrap());
            let next = self.free.front().copied().unwrap_or(0);
            self.links[descriptor] = next;
            let word = word(buffer, buffer.flags(index + 1 < count) | indirect, next);
            self.descriptors.store_u64(16 * descriptor, buffer.address, Relaxed);
            self.descriptors.store_u64(16 * descriptor + 8, word, Relaxed);
        }
        self.available.store_u16(4 + 2 * self.entry(self.next_available), head, Relaxed);
        self.next_available = self.next_available.wrapping_add(1);
        self.available.store_u16(2, self.next_available, Release);
        Some(head)
    }

    fn needs_kick(&mut self) -> bool {
        let previous = std::mem::replace(&mut self.available_at_kick, self.next_available);
        let added = self.next_available.wrapping_sub(previous);
        full_barrier();
        if self.event_index {
            self.used.load_u16(4 + 8 * self.size, Relaxed).wrapping_sub(previous) < added
        } else {
            added > 0 && self.used.load_u16(0, Relaxed) & 1 == 0
        }
    }

    fn take_used(&mut self) -> Option<Used> {
        let offset = 4 + 8 * self.entry(self.next_used);
        let (used, count) = self.outstanding.take(|| {
            (self.used.load_u16(2, Acquire) != self.next_used).then(|| Used {
                id: self.used.load_u32(offset, Relaxed).try_into().unwrap(),
                len: self.used.load_u32(offset + 4, Relaxed),
            })
        })?;
        self.next_used = self.next_used.wrapping_add(1);
        let mut descriptor = used.id;
        for _ in 0..count {
            self.free.push_back(descriptor);
            descriptor = self.links[usize::from(descriptor)];
        }
        Some(used)
    }

    fn enable_interrupts(&mut self, skip: u16) -> bool {
        if self.event_index {
            self.available.store_u16(4 + 2 * self.size, self.next_used.wrapping_add(skip), Relaxed);
        } else {
            self.available.store_u16(0, 0, Relaxed);
        }
        full_barrier();
        self.used.load_u16(2, Acquire) != self.next_used
    }

    fn disable_interrupts(&mut self) {
        if self.event_index {
            self.available.store_u16(4 + 2 * self.size, self.next_used.wrapping_sub(1), Relaxed);
        } else {
            self.available.store_u16(0, 1, Relaxed);
        }
    }
}
