//! The driver's end of a packed ring.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use ringlet_virtqueue::{Area, Memory, RingConfig, features, full_barrier};

use super::{Buffer, DriverRing, INDIRECT, Outstanding, Used, WRITE, write_table};

const AVAILABLE: u16 = 1 << 7;
const USED: u16 = 1 << 15;

/// A position counts through two laps of the ring. The wrap counter is 1 in the first lap and 0 in
/// the second.
pub(super) struct Packed {
    memory: Memory,
    descriptors: Area,
    driver_events: Area,
    device_events: Area,
    size: usize,
    event_index: bool,
    next_available: usize,
    next_used: usize,
    free_descriptors: usize,
    added_since_kick: usize,
    free_ids: Vec<u16>,
    outstanding: Outstanding,
}

fn word(buffer: &Buffer, id: u16, flags: u16) -> u64 {
    u64::from(buffer.len) | u64::from(id) << 32 | u64::from(flags) << 48
}

impl Packed {
    pub(super) fn new(memory: &Memory, config: &RingConfig, accepted: u64) -> Self {
        let size = usize::from(config.size);
        Self {
            memory: memory.clone(),
            descriptors: Area::new(memory, config.descriptors, 16 * size, 16).unwrap(),
            driver_events: Area::new(memory, config.driver_area, 4, 4).unwrap(),
            device_events: Area::new(memory, config.device_area, 4, 4).unwrap(),
            size,
            event_index: accepted & features::EVENT_INDEX != 0,
            next_available: 0,
            next_used: 0,
            free_descriptors: size,
            added_since_kick: 0,
            free_ids: (0..config.size).collect(),
            outstanding: Outstanding::new(config.size, accepted),
        }
    }

    fn after(&self, position: usize, count: usize) -> usize {
        (position + count).checked_sub(2 * self.size).unwrap_or(position + count)
    }

    fn index_and_wrap(&self, position: usize) -> (usize, bool) {
        position.checked_sub(self.size).map_or((position, true), |index| (index, false))
    }

    fn used_entry(descriptors: &Area, (index, wrap): (usize, bool)) -> Option<Used> {
        let word = descriptors.load_u64(16 * index + 8, Acquire);
        let flags = (word >> 48) as u16;
        let len = if flags & WRITE != 0 { word as u32 } else { 0 };
        ((flags & AVAILABLE != 0, flags & USED != 0) == (wrap, wrap))
            .then_some(Used { id: (word >> 32) as u16, len })
    }
}

impl DriverRing for Packed {
    fn add(&mut self, buffers: &[Buffer], table: Option<u64>) -> Option<u16> {
        let count = if table.is_some() { 1 } else { buffers.len() };
        self.free_descriptors = self.free_descriptors.checked_sub(count)?;
        let id = self.free_ids.pop().unwrap();
        self.outstanding.add(id, count, buffers);
        let pointer = table.map(|table| {
            [write_table(&self.memory, table, buffers, |_, buffer| {
                word(buffer, 0, buffer.flags(false))
            })]
        });
        let indirect = if table.is_some() { INDIRECT } else { 0 };
        let mut head = None;
        for (link, buffer) in pointer.as_ref().map_or(buffers, |pointer| pointer).iter().enumerate()
        {
            let (index, wrap) = self.index_and_wrap(self.next_available);
            let is_last = link + 1 == count;
            let flags = buffer.flags(!is_last) | indirect | if wrap { AVAILABLE } else { USED };
            // Only the last descriptor's id is valid. The others get a wrong id, to catch a device
            // that reads them.
            let word = word(buffer, if is_last { id } else { !id }, flags);
            self.descriptors.store_u64(16 * index, buffer.address, Relaxed);
            match head {
                None => head = Some((index, word)),
                Some(_) => self.descriptors.store_u64(16 * index + 8, word, Relaxed),
            }
            self.next_available = self.after(self.next_available, 1);
        }
        let (index, word) = head.unwrap();
        self.descriptors.store_u64(16 * index + 8, word, Release);
        self.added_since_kick += count;
        Some(id)
    }

    fn needs_kick(&mut self) -> bool {
        let added = std::mem::take(&mut self.added_since_kick);
        full_barrier();
        let events = self.device_events.load_u32(0, Relaxed) as usize;
        match events >> 16 {
            0 => added > 0,
            1 => false,
            mode => {
                assert!(mode == 2 && self.event_index, "the device asked for kicks in mode {mode}");
                let event = (events & 0x7fff) + if events & 0x8000 != 0 { 0 } else { self.size };
                self.after(self.next_available, 2 * self.size - 1 - event) < added
            }
        }
    }

    fn take_used(&mut self) -> Option<Used> {
        let at = self.index_and_wrap(self.next_used);
        let (used, count) = self.outstanding.take(|| Self::used_entry(&self.descriptors, at))?;
        self.next_used = self.after(self.next_used, count.into());
        self.free_descriptors += usize::from(count);
        self.free_ids.push(used.id);
        Some(used)
    }

    fn enable_interrupts(&mut self, skip: u16) -> bool {
        let (index, wrap) = self.index_and_wrap(self.after(self.next_used, skip.into()));
        let at_position = index as u32 | u32::from(wrap) << 15 | 2 << 16;
        self.driver_events.store_u32(0, if self.event_index { at_position } else { 0 }, Relaxed);
        full_barrier();
        self.outstanding.batch.is_some()
            || Self::used_entry(&self.descriptors, self.index_and_wrap(self.next_used)).is_some()
    }

    fn disable_interrupts(&mut self) {
        self.driver_events.store_u32(0, 1 << 16, Relaxed);
    }
}
