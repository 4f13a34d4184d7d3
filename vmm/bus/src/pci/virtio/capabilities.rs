//! The layout of BAR 0, and the vendor-specific capabilities that describe it to the driver.

use ringlet_devices::regions::Region;

use crate::pci::config_space::{Bar, ConfigSpace};

/// The BAR that has all registers. Each shared memory region has a later one.
pub const REGISTER_BAR: usize = 0;

// That BAR has a page for each of these.
pub const PAGE: u32 = 0x1000;
pub const COMMON_CONFIG: u32 = 0;
pub const ISR_STATUS: u32 = PAGE;
pub const DEVICE_CONFIG: u32 = 2 * PAGE;
pub const NOTIFY: u32 = 3 * PAGE;
pub const MSIX_TABLE: u32 = 4 * PAGE;
pub const MSIX_PBA: u32 = 5 * PAGE;
pub const REGISTER_BAR_SIZE: u32 = 8 * PAGE;

/// The distance between the notification addresses of two queues.
pub const NOTIFY_OFF_MULTIPLIER: u32 = 4;

const VENDOR_SPECIFIC_ID: u8 = 0x09;

// The offsets of fields in a `virtio_pci_cap`.
pub const CAP_BAR: usize = 4;
pub const CAP_OFFSET: usize = 8;
pub const CAP_LENGTH: usize = 12;
/// `pci_cfg_data`, which only [`CapType::PciConfig`] has.
pub const CAP_DATA: usize = 16;

#[derive(Clone, Copy)]
pub enum CapType {
    CommonConfig = 1,
    Notify = 2,
    IsrStatus = 3,
    DeviceConfig = 4,
    /// Reaches the BAR through the configuration space.
    PciConfig = 5,
    SharedMemory = 8,
}

/// Adds a `virtio_pci_cap` for a structure in BAR 0, followed by `extra`. Returns its offset.
pub fn add(space: &mut ConfigSpace, kind: CapType, offset: u32, len: usize, extra: &[u8]) -> usize {
    let header = [16 + extra.len() as u8, kind as u8, REGISTER_BAR as u8, 0, 0, 0];
    let body = [&header[..], &offset.to_le_bytes(), &(len as u32).to_le_bytes(), extra].concat();
    let writable = match kind {
        // The driver sets the BAR, the offset, the length and the data.
        CapType::PciConfig => [&[0, 0, 0xff, 0, 0, 0][..], &[0xff; 12]].concat(),
        _ => Vec::new(),
    };
    space.add_capability(VENDOR_SPECIFIC_ID, &body, &writable)
}

/// Each region with the index of its BAR. A 64-bit BAR takes two indices.
pub fn region_bars(regions: &[Region]) -> impl Iterator<Item = (usize, &Region)> {
    (REGISTER_BAR + 2..).step_by(2).zip(regions)
}

/// A copy of `base` with a BAR and a capability for each shared memory region.
pub fn with_regions(base: &ConfigSpace, regions: &[Region]) -> ConfigSpace {
    let mut space = base.clone();
    for (bar, &Region { id, size, .. }) in region_bars(regions) {
        space.add_bar(bar, Bar::prefetchable(size));
        let header = [24, CapType::SharedMemory as u8, bar as u8, id, 0, 0];
        // The low halves of the offset and the length come first, and then the high halves.
        let range = [0, size as u32, 0, (size >> 32) as u32].map(u32::to_le_bytes);
        space.add_capability(VENDOR_SPECIFIC_ID, &[&header, range.as_flattened()].concat(), &[]);
    }
    space
}
