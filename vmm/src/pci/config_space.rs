//! A function's configuration space, whose BARs are all memory.

use std::ops::Range;

/// Without the extended part.
pub const SIZE: usize = 256;

const VENDOR: usize = 0x00;
pub const COMMAND: usize = 0x04;
const STATUS: usize = 0x06;
const REVISION_AND_CLASS: usize = 0x08;
pub const BAR: usize = 0x10;
const SUBSYSTEM_VENDOR: usize = 0x2c;
const CAPABILITIES: usize = 0x34;
const FIRST_CAPABILITY: usize = 0x40;

const COMMAND_MEMORY: u8 = 1 << 1;
const COMMAND_BUS_MASTER: u8 = 1 << 2;
const STATUS_CAPABILITIES: u8 = 1 << 4;
const BAR_IO: u8 = 0b1;
const BAR_64_BIT: u8 = 0b100;
const BAR_PREFETCHABLE: u8 = 0b1000;

pub const BARS: usize = 6;

/// A BAR, whose size is a power of two. One of 64 bits also takes the next register.
#[derive(Clone, Copy)]
pub struct Bar {
    pub size: u64,
    /// The low bits of its register.
    flags: u8,
}

impl Bar {
    pub fn of_registers(size: u64) -> Self {
        Self { size, flags: BAR_64_BIT }
    }

    pub fn of_memory(size: u64) -> Self {
        Self { size, flags: BAR_64_BIT | BAR_PREFETCHABLE }
    }

    /// One like that of another function's `register`, unless that is for I/O ports or unused.
    pub fn like(register: u8, size: u64) -> Option<Self> {
        (register & BAR_IO == 0 && size >= 16).then_some(Self { size, flags: register & 0xf })
    }

    fn width(self) -> usize {
        if self.flags & BAR_64_BIT == 0 { 4 } else { 8 }
    }

    fn is_plain_memory(self) -> bool {
        self.flags == BAR_64_BIT | BAR_PREFETCHABLE
    }
}

#[derive(Default)]
pub struct Identity {
    pub vendor: u16,
    pub device: u16,
    pub class: u32,
    pub revision: u8,
}

#[derive(Clone)]
pub struct ConfigSpace {
    bytes: [u8; SIZE],
    /// The bits that the guest may change. This also makes BAR sizing work.
    writable: [u8; SIZE],
    bars: [Option<Bar>; BARS],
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
            bars: [None; BARS],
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

    pub fn add_bar(&mut self, index: usize, bar: Bar) {
        self.bars[index] = Some(bar);
        self.allow(BAR + 4 * index, &bar.size.wrapping_neg().to_le_bytes()[..bar.width()]);
        self.place_bar(index, bar, 0);
    }

    fn place_bar(&mut self, index: usize, bar: Bar, start: u64) {
        self.set(BAR + 4 * index, &(start | u64::from(bar.flags)).to_le_bytes()[..bar.width()]);
    }

    /// Puts plain memory at or after `high` and the other BARs at or after `low`, and moves both on.
    pub fn place_bars(&mut self, low: &mut u64, high: &mut u64) {
        for (index, bar) in self.bars.into_iter().enumerate() {
            let Some(bar) = bar else { continue };
            let next = if bar.is_plain_memory() { &mut *high } else { &mut *low };
            let start = next.next_multiple_of(bar.size);
            self.place_bar(index, bar, start);
            *next = start + bar.size;
        }
    }

    pub fn turn_off(&mut self) {
        self.bytes[COMMAND] = 0;
    }

    /// Where a BAR answers, if the guest has turned it on.
    pub fn decoded(&self, index: usize) -> Option<Range<u64>> {
        let (bar, mut register) = (self.bars[index]?, [0; 8]);
        self.read(BAR + 4 * index, &mut register[..bar.width()]);
        let start = u64::from_le_bytes(register) & !0xf;
        let end = start.checked_add(bar.size)?;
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
        self.allow(offset + 2, writable);
        (self.last_link, self.free) = (offset + 1, (offset + 2 + body.len()).next_multiple_of(4));
        offset
    }

    /// Lets the guest change the bits of `mask`.
    pub fn allow(&mut self, offset: usize, mask: &[u8]) {
        self.writable[offset..][..mask.len()].copy_from_slice(mask);
    }

    pub fn get<const N: usize>(&self, offset: usize) -> [u8; N] {
        std::array::from_fn(|index| self.bytes[offset + index])
    }

    pub fn set(&mut self, offset: usize, data: &[u8]) {
        self.bytes[offset..][..data.len()].copy_from_slice(data);
    }

    pub fn has_regions(&self) -> bool {
        self.bars.iter().flatten().any(|bar| bar.is_plain_memory())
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

/// The offset of the capability `id` in a real function's `space`, if its first `len` bytes fit.
pub fn find_capability(space: &[u8; SIZE], id: u8, len: usize) -> Option<usize> {
    let follow =
        |link: usize| Some(usize::from(space[link] & !3)).filter(|&it| it >= FIRST_CAPABILITY);
    let first = follow(CAPABILITIES).filter(|_| space[STATUS] & STATUS_CAPABILITIES != 0);
    let mut chain = std::iter::successors(first, |offset| follow(offset + 1)).take(SIZE / 4);
    chain.find(|&offset| space[offset] == id).filter(|offset| offset + len <= SIZE)
}
