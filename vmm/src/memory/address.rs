//! Allocates guest physical addresses for pmem, which lies between RAM and the 64-bit BAR window.

use std::ops::Range;

use rangemap::RangeSet;
use ringlet_state::snapshot::Placement;

use crate::arch::MAX_ADDRESS_BITS;
use crate::arch::layout::GIB;
use crate::error::{Result, invalid};

/// Linux spends a byte of RAM on `struct page`s for this many bytes of pmem.
const PMEM_PER_RAM: u64 = 64;
/// The most address space that is reserved for hot-added pmem, since a guest has only so much.
const MAX_HOTPLUG_RESERVE: u64 = 64 * GIB;

/// A view of the addresses that a VM's pmem devices have so far.
pub struct PmemAllocator<'a> {
    pub placement: &'a Placement,
    pub ram_size: u64,
    /// The first address for pmem.
    pub start: u64,
}

impl PmemAllocator<'_> {
    fn allocated(&self) -> impl Iterator<Item = Range<u64>> {
        let ranges = self.placement.devices.values().filter_map(|device| device.pmem.clone());
        ranges.filter(|range| !range.is_empty())
    }

    /// The RAM that the guest would spend on `struct page`s with `size` more bytes of pmem.
    pub fn ram_overhead_with(&self, size: u64) -> u64 {
        let sizes = self.allocated().map(|range| range.end - range.start).chain([size]);
        sizes.map(|size| size / PMEM_PER_RAM).sum()
    }

    /// The end of the addresses for pmem. With hotplug, it leaves room for as much pmem as the guest
    /// has RAM for.
    pub fn end(&self, hotplug: bool) -> u64 {
        if let Some(end) = self.placement.pmem_end {
            return end;
        }
        let used = self.allocated().map(|range| range.end).max();
        let reserve = MAX_HOTPLUG_RESERVE.min(self.ram_size / 2 * PMEM_PER_RAM);
        used.unwrap_or(self.start) + if hotplug { reserve } else { 0 }
    }

    /// The address that the guest knows for the device `id`, or else the lowest that is free.
    pub fn address_for(&self, id: &str, size: u64) -> Result<u64> {
        let space = self.start..self.placement.pmem_end.unwrap_or(u64::MAX);
        if let Some(device) = self.placement.devices.get(id)
            && let Some(Range { start, .. }) = device.pmem
            && space.contains(&start)
            && start < 1 << MAX_ADDRESS_BITS
        {
            return Ok(start);
        }
        let allocated: RangeSet<_> = self.allocated().collect();
        match allocated.gaps(&space).find(|gap| gap.end - gap.start >= size) {
            Some(gap) => Ok(gap.start),
            None => invalid!(
                "the guest has no addresses left for this pmem; remove some, or start with it"
            ),
        }
    }
}
