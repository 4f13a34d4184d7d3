//! pmem devices, and their addresses in the guest.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use rangemap::RangeSet;
use ringlet_devices::image::ImageOptions;
use ringlet_devices::pmem::{self, MappedImage, Writes};
use ringlet_virtqueue::DeviceMemory;

use super::Devices;
use super::storage::open_image;
use crate::error::invalid;
use crate::machine::PmemRange;
use crate::machine::layout::{self, GIB, MIB};
use crate::{Error, Pmem, Result, guest};

/// Linux spends a byte of RAM on keeping track of this many bytes of pmem.
const PMEM_PER_RAM: u64 = 64;
/// The most room that is kept for pmem to come, since a guest's addresses are limited.
const MAX_SPARE_PMEM: u64 = 64 * GIB;

impl Devices {
    pub fn add_pmem(&mut self, pmem: &Pmem) -> Result<()> {
        const ROLE: &str = "pmem";
        let (Pmem { path, size, raw, .. }, writes) = (pmem, pmem.writes());
        let options = ImageOptions { read_only: writes != Writes::Kept, direct: false, raw: *raw };
        let image = open_image(ROLE, path, options)?;
        let is_known = self.places.contains_key(&pmem.id);
        let cost = self.cost_of_pmem_with(if is_known { 0 } else { size.unwrap_or(image.size()) });
        if cost > self.ram_size / 2 {
            let cost = cost.div_ceil(MIB);
            invalid!(
                "keeping track of this much pmem takes the guest {cost} MiB; give it at least {} \
                 MiB of memory, or use a disk",
                2 * cost
            );
        }
        let image = MappedImage::new(image, *size, writes).map_err(Error::unusable(ROLE, path))?;
        self.place(&pmem.id, path, image)
    }

    fn pmem_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.places.values().filter_map(|it| it.memory.clone()).filter(|it| !it.is_empty())
    }

    /// The RAM that the guest would spend on the pmem so far, and `size` more.
    pub(super) fn cost_of_pmem_with(&self, size: u64) -> u64 {
        (self.pmem_ranges().map(|it| it.end - it.start).chain([size]))
            .map(|it| it / PMEM_PER_RAM)
            .sum()
    }

    /// With hotplug, this leaves room for as much pmem as the guest could keep track of.
    pub fn end_of_pmem(&self, hotplug: bool) -> u64 {
        let spare = if hotplug { MAX_SPARE_PMEM.min(self.ram_size / 2 * PMEM_PER_RAM) } else { 0 };
        let used = self.pmem_ranges().map(|it| it.end).max();
        self.end_of_pmem
            .unwrap_or_else(|| used.unwrap_or(layout::pmem_start(self.ram_size)) + spare)
    }

    pub(super) fn place(&mut self, id: &str, path: &Path, image: MappedImage) -> Result<()> {
        let room = layout::pmem_start(self.ram_size)..self.end_of_pmem.unwrap_or(u64::MAX);
        let (size, taken) = (image.size(), self.pmem_ranges().collect::<RangeSet<_>>());
        let known = self.places.get(id).and_then(|it| it.memory.clone());
        let known = known.filter(|it| room.contains(&it.start) && it.start < 1 << 52);
        let Some(Range { start: address, .. }) =
            known.or_else(|| taken.gaps(&room).find(|gap| gap.end - gap.start >= size))
        else {
            invalid!(
                "the guest has no addresses left for this pmem; remove some, or start with it"
            );
        };
        let (image, memory) = (Arc::new(image), address..address + size);
        let range = PmemRange { path: path.into(), address, image: image.clone() };
        self.add(id, pmem::Pmem::new(memory.clone(), move || image.sync()))?.pmem = Some(range);
        self.places.entry(id.into()).and_modify(|place| place.memory = Some(memory));
        self.drivers.extend(guest::PMEM_DRIVERS);
        Ok(())
    }
}
