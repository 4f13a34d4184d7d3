//! What the firmware tables or the device tree tell a guest about its machine.

use uuid::Uuid;

use super::Topology;

/// The parts in which machines differ.
#[derive(Clone, Copy)]
pub struct Board {
    pub devices: DeviceLayout,
    /// It counts the vCPUs that may be added later.
    pub topology: Topology,
    pub has_cpu_hotplug: bool,
    pub has_watchdog: bool,
    /// Whether the guest boots through firmware, and so has a CMOS clock.
    pub has_firmware: bool,
}

/// Where the guest is told to find its virtio devices.
#[derive(Clone, Copy)]
pub enum DeviceLayout {
    Pci(PciLayout),
    /// The slots from 1 to this one have a virtio-mmio device.
    Mmio {
        last_slot: u8,
    },
}

/// What the guest is told about the PCI bus.
#[derive(Clone, Copy)]
pub struct PciLayout {
    /// The 64-bit BAR window starts after pmem.
    pub pmem_end: u64,
    pub hotplug: bool,
    /// Whether to describe the ECAM. Only passed-through devices have an extended configuration space.
    pub has_ecam: bool,
}

/// The machine's name and serial number. An empty string is left out.
#[derive(Clone)]
pub struct SystemInfo {
    pub manufacturer: String,
    pub product_name: String,
    pub version: String,
    pub serial_number: String,
    pub sku_number: String,
    pub family: String,
    pub asset_tag: String,
    pub uuid: Uuid,
    pub oem_strings: Vec<String>,
}

impl SystemInfo {
    pub fn strings(&self) -> impl Iterator<Item = &String> {
        let Self { manufacturer, product_name, version, serial_number, sku_number, .. } = self;
        [manufacturer, product_name, version, serial_number, sku_number]
            .into_iter()
            .chain([&self.family, &self.asset_tag])
            .chain(&self.oem_strings)
    }
}
