//! A function's configuration space, whose BARs are all 64-bit memory.

use std::ops::Range;

const SIZE: usize = 256;

const VENDOR: usize = 0x00;
const COMMAND: usize = 0x04;
const STATUS: usize = 0x06;
const REVISION_AND_CLASS: usize = 0x08;
const BAR: usize = 0x10;
const SUBSYSTEM_VENDOR: usize = 0x2c;
const CAPABILITIES: usize = 0x34;
const FIRST_CAPABILITY: usize = 0x40;

const COMMAND_MEMORY: u8 = 1 << 1;
const COMMAND_BUS_MASTER: u8 = 1 << 2;
const STATUS_CAPABILITIES: u8 = 1 << 4;
const BAR_64_BIT: u64 = 0b100;
const BAR_PREFETCHABLE: u64 = 0b1000;

/// The first BAR has registers. The others are plain memory.
pub const REGISTERS: usize = 0;
const BARS: usize = 3;

pub struct Identity {
    pub vendor: u16,
    pub device: u16,
    pub class: u32,
    pub revision: u8,
}

pub struct ConfigSpace {
    bytes: [u8; SIZE],
    /// The bits that the guest may change. This also makes BAR sizing work.
    writable: [u8; SIZE],
    bar_sizes: [u64; BARS],
    /// The pointer that ends the list of capabilities, and where the next one goes.
    last_link: usize,
    free: usize,
}

impl ConfigSpace {
    /// A function without BARs.
    pub fn new(identity: &Identity) -> Self {
        let mut space = Self {
            bytes: [0; SIZE],
            writable: [0; SIZE],
            bar_sizes: [0; BARS],
            last_link: CAPABILITIES,
            free: FIRST_CAPABILITY,
        };
        let ids = (u32::from(identity.vendor) | u32::from(identity.device) << 16).to_le_bytes();
        space.set(VENDOR, &ids);
        space.set(SUBSYSTEM_VENDOR, &ids);
        space.set(
            REVISION_AND_CLASS,
            &(identity.class << 8 | u32::from(identity.revision)).to_le_bytes(),
        );
        space.writable[COMMAND] = COMMAND_MEMORY | COMMAND_BUS_MASTER;
        space
    }

    /// Adds a BAR whose size is a power of two, and returns its index. Each takes two registers.
    pub fn add_bar(&mut self, size: u64) -> usize {
        let index = self.bar_sizes.iter().position(|&it| it == 0).expect("there are few regions");
        self.bar_sizes[index] = size;
        self.writable[BAR + 8 * index..][..8].copy_from_slice(&size.wrapping_neg().to_le_bytes());
        self.place_bar(index, 0);
        index
    }

    fn place_bar(&mut self, index: usize, start: u64) {
        let flags = if index == REGISTERS { BAR_64_BIT } else { BAR_64_BIT | BAR_PREFETCHABLE };
        self.set(BAR + 8 * index, &(start | flags).to_le_bytes());
    }

    /// Puts the registers at or after `low` and the other BARs at or after `high`, and moves both on.
    pub fn place_bars(&mut self, low: &mut u64, high: &mut u64) {
        for (index, size) in self.bar_sizes.into_iter().enumerate().filter(|(_, size)| *size > 0) {
            let next = if index == REGISTERS { &mut *low } else { &mut *high };
            let start = next.next_multiple_of(size);
            self.place_bar(index, start);
            *next = start + size;
        }
    }

    pub fn turn_off(&mut self) {
        self.bytes[COMMAND] = 0;
    }

    /// Where a BAR answers, if the guest has turned it on.
    pub fn decoded(&self, index: usize) -> Option<Range<u64>> {
        let start = u64::from_le_bytes(self.get(BAR + 8 * index)) & !0xf;
        let end = start.checked_add(self.bar_sizes[index])?;
        (self.bytes[COMMAND] & COMMAND_MEMORY != 0).then_some(start..end)
    }

    /// Appends a capability, and returns its offset. `body` and the mask of its `writable` bits
    /// start after the id and the link.
    pub fn add_capability(&mut self, id: u8, body: &[u8], writable: &[u8]) -> usize {
        let offset = self.free;
        self.bytes[STATUS] |= STATUS_CAPABILITIES;
        self.bytes[self.last_link] = offset as u8;
        self.bytes[offset] = id;
        self.set(offset + 2, body);
        self.writable[offset + 2..][..writable.len()].copy_from_slice(writable);
        (self.last_link, self.free) = (offset + 1, (offset + 2 + body.len()).next_multiple_of(4));
        offset
    }

    pub fn get<const N: usize>(&self, offset: usize) -> [u8; N] {
        std::array::from_fn(|index| self.bytes[offset + index])
    }

    pub fn set(&mut self, offset: usize, data: &[u8]) {
        self.bytes[offset..][..data.len()].copy_from_slice(data);
    }

    pub fn has_regions(&self) -> bool {
        self.bar_sizes[REGISTERS + 1] > 0
    }

    pub fn save(&self) -> Vec<u8> {
        self.bytes.into()
    }

    /// A read by the guest.
    pub fn read(&self, offset: usize, data: &mut [u8]) {
        super::read_registers(&self.bytes, offset, data);
    }

    /// A write by the guest.
    pub fn write(&mut self, offset: usize, data: &[u8]) {
        for ((byte, mask), new) in self.bytes.iter_mut().zip(self.writable).skip(offset).zip(data) {
            *byte = *byte & !mask | new & mask;
        }
    }
}
