//! The guest's physical address map and its GSIs. Each device has 64 KiB to itself, which is the largest
//! page of a guest.

use std::ops::Range;

use ringlet_bus::mmio;

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
const DEVICE_SIZE: u64 = 64 << 10;

const fn device(index: u64) -> Range<u64> {
    let start = 0x0100_0000 + index * DEVICE_SIZE;
    start..start + 0x1000
}

pub const SERIAL: Range<u64> = device(0);
pub const RTC: Range<u64> = device(1);
pub const PVPANIC: Range<u64> = device(2);
pub const HOTPLUG: Range<u64> = device(3);
/// Where virtio-mmio devices go, in a machine that has no PCI bus.
const VIRTIO_MMIO: u64 = 0x0200_0000;
pub const GIC_DISTRIBUTOR: Range<u64> = 0x0800_0000..0x0801_0000;
pub const GIC_ITS: Range<u64> = 0x0802_0000..0x0804_0000;
const GIC_REDISTRIBUTORS: u64 = 0x0810_0000;
/// The memory-mapped configuration spaces of bus 0.
pub const PCI_ECAM: Range<u64> = 0x0f00_0000..0x0f10_0000;
/// Where 32-bit and non-prefetchable BARs go.
pub const PCI_WINDOW_32: Range<u32> = 0x1000_0000..RAM_START as u32;

pub const RAM_START: u64 = GIB;
/// RAM that the guest isn't told about, since Linux maps the generation ID as a device's register.
pub const RESERVED_RAM: Range<u64> = RAM_START..RAM_START + DEVICE_SIZE;
/// The 16 bytes of the VM generation ID.
pub const VMGENID: u64 = RAM_START;
/// A byte that is 1 if the guest's ordinary reboots are warm ones.
pub const WARM_REBOOT_FLAG: u64 = RAM_START + 0x10;
pub const DEVICE_TREE: u64 = RESERVED_RAM.end;
/// An image lies at its own offset from such a multiple of 2 MiB.
pub const KERNEL_BASE: u64 = RAM_START + 2 * MIB;

// A GSI is the number of a shared peripheral interrupt (SPI).
pub const SERIAL_GSI: u32 = 0;
pub const POWER_BUTTON_GSI: u32 = 1;
pub const VMGENID_GSI: u32 = 2;
pub const HOTPLUG_GSI: u32 = 3;
/// Nothing raises this yet.
pub const CPU_HOTPLUG_GSI: u32 = 4;
pub const SPI_COUNT: u32 = 32;
const VIRTIO_MMIO_GSIS: Range<u32> = 5..SPI_COUNT;

pub fn gic_redistributors(vcpus: u32) -> Range<u64> {
    GIC_REDISTRIBUTORS..GIC_REDISTRIBUTORS + u64::from(vcpus) * 2 * DEVICE_SIZE
}

/// The registers and the GSI of the virtio-mmio device in `slot`. Past 27 devices, GSIs are shared.
pub fn virtio_mmio(slot: u8) -> (Range<u64>, u32) {
    let start = VIRTIO_MMIO + u64::from(slot) * DEVICE_SIZE;
    let gsi = VIRTIO_MMIO_GSIS.start + u32::from(slot) % VIRTIO_MMIO_GSIS.len() as u32;
    (start..start + mmio::SIZE, gsi)
}

/// The address ranges of `size` bytes of RAM.
pub fn ram(size: u64) -> impl Iterator<Item = Range<u64>> {
    std::iter::once(RAM_START..RAM_START + size)
}

/// The offset of a guest physical address in the host mapping of RAM.
pub fn offset_in_ram(address: u64) -> u64 {
    address - RAM_START
}

/// The first address above the initial RAM and above 4 GiB. virtio-mem's region and pmem follow.
pub fn above_ram(ram_size: u64) -> u64 {
    (RAM_START + ram_size).max(4 * GIB).next_multiple_of(GIB)
}

/// Where 64-bit prefetchable BARs go: from the end of pmem to the highest address that Linux maps.
pub fn pci_window_64(pmem_end: u64) -> Range<u64> {
    pmem_end.next_multiple_of(GIB)..1 << 46
}
