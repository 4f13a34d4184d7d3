//! A function's configuration space. All its BARs are memory BARs.

use std::ops::Range;

/// Without the extended configuration space.
pub const SIZE: usize = 256;
pub const NUM_BARS: usize = 6;

const VENDOR: usize = 0x00;
pub const COMMAND: usize = 0x04;
const STATUS: usize = 0x06;
const REVISION_AND_CLASS: usize = 0x08;
const HEADER_TYPE: usize = 0x0e;
pub const BAR0: usize = 0x10;
const SUBSYSTEM_VENDOR: usize = 0x2c;
const CAPABILITIES_POINTER: usize = 0x34;
const FIRST_CAPABILITY: usize = 0x40;

const COMMAND_MEMORY: u8 = 1 << 1;
const COMMAND_BUS_MASTER: u8 = 1 << 2;
const STATUS_CAPABILITIES: u8 = 1 << 4;
const MULTIFUNCTION: u8 = 1 << 7;
const BAR_IO: u8 = 0b1;
const BAR_64_BIT: u8 = 0b100;
const BAR_PREFETCHABLE: u8 = 0b1000;

/// A BAR, whose size is a power of two. A 64-bit BAR also takes the next register.
#[derive(Clone, Copy)]
pub struct Bar {
    size: u64,
    /// The low four bits of the register.
    flags: u8,
}

impl Bar {
    /// A 64-bit BAR for registers.
    pub fn non_prefetchable(size: u64) -> Self {
        Self { size, flags: BAR_64_BIT }
    }

    /// A 32-bit BAR for registers.
    pub fn below_4_gib(size: u64) -> Self {
        Self { size, flags: 0 }
    }

    /// A 64-bit BAR for plain memory.
    pub fn prefetchable(size: u64) -> Self {
        Self { size, flags: BAR_64_BIT | BAR_PREFETCHABLE }
    }

    /// A copy of a host device's BAR, given the low byte of its register. Returns `None` for an I/O
    /// BAR or an unused one.
    pub fn from_register(register: u8, size: u64) -> Option<Self> {
        (register & BAR_IO == 0 && size >= 16).then_some(Self { size, flags: register & 0xf })
    }

    /// In bytes.
    fn register_len(self) -> usize {
        if self.flags & BAR_64_BIT == 0 { 4 } else { 8 }
    }

    fn is_64_bit_prefetchable(self) -> bool {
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

/// The emulated configuration space of a function.
#[derive(Clone)]
pub struct ConfigSpace {
    bytes: [u8; SIZE],
    /// The bits that the guest may change. This mask also makes BAR sizing work.
    writable: [u8; SIZE],
    bars: [Option<Bar>; NUM_BARS],
    /// The offset of the null pointer that ends the capability list.
    last_pointer: usize,
    next_capability: usize,
}

impl ConfigSpace {
    /// A function without BARs or capabilities.
    pub(super) fn new(identity: &Identity) -> Self {
        let mut space = Self {
            bytes: [0; SIZE],
            writable: [0; SIZE],
            bars: [None; NUM_BARS],
            last_pointer: CAPABILITIES_POINTER,
            next_capability: FIRST_CAPABILITY,
        };
        let ids = u32::from(identity.vendor) | u32::from(identity.device) << 16;
        let revision_and_class = identity.class << 8 | u32::from(identity.revision);
        space.set(VENDOR, &ids.to_le_bytes());
        space.set(SUBSYSTEM_VENDOR, &ids.to_le_bytes());
        space.set(REVISION_AND_CLASS, &revision_and_class.to_le_bytes());
        space.writable[COMMAND] = COMMAND_MEMORY | COMMAND_BUS_MASTER;
        space
    }

    pub(super) fn set_multifunction(&mut self) {
        self.bytes[HEADER_TYPE] |= MULTIFUNCTION;
    }

    pub(super) fn add_bar(&mut self, index: usize, bar: Bar) {
        if let Some(replaced) = self.bars[index] {
            self.set_writable(BAR0 + 4 * index, &[0; 8][..replaced.register_len()]);
        }
        self.bars[index] = Some(bar);
        let address_mask = bar.size.wrapping_neg().to_le_bytes();
        self.set_writable(BAR0 + 4 * index, &address_mask[..bar.register_len()]);
        self.set_bar_address(index, bar, 0);
    }

    fn set_bar_address(&mut self, index: usize, bar: Bar, address: u64) {
        let register = (address | u64::from(bar.flags)).to_le_bytes();
        self.set(BAR0 + 4 * index, &register[..bar.register_len()]);
    }

    /// Puts 64-bit prefetchable BARs at or above `high` and the others at or above `low`, and
    /// advances both past them.
    pub(super) fn assign_bars(&mut self, low: &mut u64, high: &mut u64) {
        for (index, bar) in self.bars.into_iter().enumerate() {
            let Some(bar) = bar else { continue };
            let next = if bar.is_64_bit_prefetchable() { &mut *high } else { &mut *low };
            let address = next.next_multiple_of(bar.size);
            self.set_bar_address(index, bar, address);
            *next = address + bar.size;
        }
    }

    /// Turns off memory decoding and bus mastering.
    pub(super) fn disable(&mut self) {
        self.bytes[COMMAND] = 0;
    }

    /// The addresses of a BAR, if the guest has turned memory decoding on.
    pub(super) fn enabled_bar(&self, index: usize) -> Option<Range<u64>> {
        let bar = self.bars[index]?;
        let mut register = [0; 8];
        self.read(BAR0 + 4 * index, &mut register[..bar.register_len()]);
        let start = u64::from_le_bytes(register) & !0xf;
        let end = start.checked_add(bar.size)?;
        (self.bytes[COMMAND] & COMMAND_MEMORY != 0).then_some(start..end)
    }

    pub(super) fn has_prefetchable_bar(&self) -> bool {
        self.bars.iter().flatten().any(|bar| bar.is_64_bit_prefetchable())
    }

    /// Appends a capability, and returns its offset. `body` and the mask of its `writable` bits
    /// start after the capability's id and next pointer.
    pub(super) fn add_capability(&mut self, id: u8, body: &[u8], writable: &[u8]) -> usize {
        let offset = self.next_capability;
        self.bytes[STATUS] |= STATUS_CAPABILITIES;
        self.bytes[self.last_pointer] = offset as u8;
        self.bytes[offset] = id;
        self.set(offset + 2, body);
        self.set_writable(offset + 2, writable);
        self.last_pointer = offset + 1;
        self.next_capability = (offset + 2 + body.len()).next_multiple_of(4);
        offset
    }

    /// Lets the guest change the bits of `mask`.
    pub(super) fn set_writable(&mut self, offset: usize, mask: &[u8]) {
        self.writable[offset..][..mask.len()].copy_from_slice(mask);
    }

    pub(super) fn get<const N: usize>(&self, offset: usize) -> [u8; N] {
        std::array::from_fn(|index| self.bytes[offset + index])
    }

    /// Sets bytes, whether or not the guest could.
    pub(super) fn set(&mut self, offset: usize, data: &[u8]) {
        self.bytes[offset..][..data.len()].copy_from_slice(data);
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// A read by the guest.
    pub(super) fn read(&self, offset: usize, data: &mut [u8]) {
        crate::bus::read_registers(&self.bytes, offset, data);
    }

    /// A write by the guest, which changes only writable bits.
    pub(super) fn write(&mut self, offset: usize, data: &[u8]) {
        for ((byte, mask), new) in self.bytes.iter_mut().zip(self.writable).skip(offset).zip(data) {
            *byte = *byte & !mask | new & mask;
        }
    }
}

/// The offset of the capability `id` in a host device's configuration space, if `len` bytes fit there.
pub fn find_capability(space: &[u8; SIZE], id: u8, len: usize) -> Option<usize> {
    if space[STATUS] & STATUS_CAPABILITIES == 0 {
        return None;
    }
    let mut pointer = CAPABILITIES_POINTER;
    // The bound ends a list that loops.
    for _ in 0..SIZE / 4 {
        let offset = usize::from(space[pointer] & !3);
        if offset < FIRST_CAPABILITY {
            break;
        }
        if space[offset] == id {
            return (offset + len <= SIZE).then_some(offset);
        }
        pointer = offset + 1;
    }
    None
}
