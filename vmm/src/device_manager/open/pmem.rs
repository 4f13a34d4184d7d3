//! pmem devices.

use std::path::Path;
use std::sync::Arc;

use ringlet_devices::image::ImageOptions;
use ringlet_devices::pmem::{self, MappedImage, Writes};
use ringlet_virtqueue::DeviceMemory;

use super::DeviceOpener;
use crate::arch::layout::MIB;
use crate::config::Pmem;
use crate::error::{Error, Result, invalid};
use crate::guest;
use crate::memory::{PmemAllocator, PmemRange};

impl DeviceOpener {
    pub fn add_pmem(&mut self, pmem: &Pmem) -> Result<()> {
        const ROLE: &str = "pmem";
        let Pmem { path, size, raw, .. } = pmem;
        let writes = pmem.writes();
        let options =
            ImageOptions { read_only: writes != Writes::Kept, raw: *raw, ..Default::default() };
        let image = self.open_image(&pmem.id, ROLE, path, options)?;
        let is_known = self.placement.devices.contains_key(&pmem.id);
        let added = if is_known { 0 } else { size.unwrap_or(image.size()) };
        let cost = self.pmem_allocator().ram_overhead_with(added);
        if cost > self.ram_size / 2 {
            let cost = cost.div_ceil(MIB);
            invalid!(
                "keeping track of this much pmem takes the guest {cost} MiB; give it at least {} \
                 MiB of memory, or use a disk",
                2 * cost
            );
        }
        let image = MappedImage::new(image, *size, writes).map_err(Error::unusable(ROLE, path))?;
        self.add_mapped_image(&pmem.id, path, image)
    }

    pub fn pmem_allocator(&self) -> PmemAllocator<'_> {
        PmemAllocator {
            placement: &self.placement,
            ram_size: self.ram_size,
            start: self.pmem_start,
        }
    }

    pub(super) fn add_mapped_image(
        &mut self,
        id: &str,
        path: &Path,
        image: MappedImage,
    ) -> Result<()> {
        let address = self.pmem_allocator().address_for(id, image.size())?;
        let addresses = address..address + image.size();
        let image = Arc::new(image);
        let range = PmemRange { path: path.into(), address, image: image.clone() };
        self.add(id, pmem::Pmem::new(addresses.clone(), move || image.sync()))?.pmem = Some(range);
        self.placement.devices.entry(id.into()).and_modify(|placed| placed.pmem = Some(addresses));
        self.drivers.extend(guest::PMEM_DRIVERS);
        Ok(())
    }
}
