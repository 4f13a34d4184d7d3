//! The guest's physical address map, its I/O ports and its GSIs.

use std::ops::Range;

use ringlet_bus::mmio;

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

pub const RAM_START: u64 = 0;
/// The word in the BIOS data area that says whether a reset is warm.
pub const RESET_FLAG: u64 = 0x472;
pub const GDT: u64 = 0x500;
/// The PVH start info or the Linux zero page, and then a page for what that points to.
pub const BOOT_INFO: u64 = 0x7000;
/// The boot page tables, which take six pages.
pub const PAGE_TABLES: u64 = 0x9000;
pub const COMMAND_LINE: u64 = 0x2_0000;
/// The VGA and BIOS area, which the E820 map reserves.
pub const LEGACY: Range<u64> = 0xa_0000..MIB;
/// The 16 bytes of the VM generation ID.
pub const VMGENID: u64 = 0xd_fff0;
/// In the BIOS area, so that a guest that scans for the RSDP finds it too.
pub const ACPI: u64 = 0xe_0000;
/// At the start of the largest area that Linux scans for the MP table, so that the scan ends at once.
pub const MP_TABLE: u64 = 0xf_0000;
/// Where EDK2 looks for SMBIOS. A machine that has those tables has the MP table behind them.
pub const SMBIOS: u64 = 0xf_0000;
pub const MP_TABLE_AFTER_SMBIOS: u64 = 0xf_8000;

/// The 32-bit MMIO hole. RAM that would lie here continues at 4 GiB.
const MMIO_HOLE: Range<u64> = 0xc000_0000..1 << 32;
/// Where 32-bit and non-prefetchable BARs go.
pub const PCI_WINDOW_32: Range<u32> = 0xc000_0000..0xfec0_0000;
/// Where virtio-mmio devices go, in a machine that has no PCI bus.
const VIRTIO_MMIO: u64 = 0xd000_0000;
pub const IO_APIC: u32 = 0xfec0_0000;
pub const LOCAL_APIC: u32 = 0xfee0_0000;
/// The memory-mapped configuration spaces of bus 0.
pub const PCI_ECAM: Range<u64> = 0xfef0_0000..0xff00_0000;
/// With the TSS, four pages that KVM needs on Intel CPUs.
pub const KVM_IDENTITY_MAP: u64 = 0xfffb_c000;
pub const KVM_TSS: usize = 0xfffb_d000;

pub const I8042_COMMAND_PORT: u16 = 0x64;
pub const CMOS_PORTS: Range<u16> = 0x70..0x72;
pub const SERIAL_PORTS: Range<u16> = 0x3f8..0x400;
pub const PVPANIC_PORT: u16 = 0x505;
pub const SLEEP_PORT: u16 = 0x600;
pub const RESET_PORT: u16 = 0x601;
/// EDK2 has this port built in.
pub const PM_TIMER_PORTS: Range<u16> = 0x608..0x60c;
pub const HOTPLUG_PORTS: Range<u16> = 0x610..0x61c;
pub const CPU_HOTPLUG_PORTS: Range<u16> = 0x620..0x643;
pub const WATCHDOG_PORTS: Range<u16> = 0x650..0x65c;
pub const PCI_CONFIG_PORTS: Range<u16> = 0xcf8..0xd00;

pub const CPU_HOTPLUG_GSI: u32 = 3;
pub const SERIAL_GSI: u32 = 4;
pub const POWER_BUTTON_GSI: u32 = 5;
pub const VMGENID_GSI: u32 = 6;
pub const HOTPLUG_GSI: u32 = 7;
/// The I/O APIC's other pins, except for 8, which KVM takes for an RTC's.
const VIRTIO_MMIO_GSIS: Range<u32> = 9..24;

/// The registers and the GSI of the virtio-mmio device in `slot`. Past 15 devices, GSIs are shared.
pub fn virtio_mmio(slot: u8) -> (Range<u64>, u32) {
    let start = VIRTIO_MMIO + u64::from(slot) * mmio::SIZE;
    let gsi = VIRTIO_MMIO_GSIS.start + u32::from(slot) % VIRTIO_MMIO_GSIS.len() as u32;
    (start..start + mmio::SIZE, gsi)
}

/// The address ranges of `size` bytes of RAM.
pub fn ram(size: u64) -> impl Iterator<Item = Range<u64>> {
    let low = size.min(MMIO_HOLE.start);
    [0..low, MMIO_HOLE.end..MMIO_HOLE.end + size - low]
        .into_iter()
        .filter(|range| !range.is_empty())
}

/// The offset of a guest physical address in the host mapping of RAM, which has no hole.
pub fn offset_in_ram(address: u64) -> u64 {
    if address < MMIO_HOLE.end { address } else { address - (MMIO_HOLE.end - MMIO_HOLE.start) }
}

/// The first address above the initial RAM and the MMIO hole. virtio-mem's region and pmem follow.
pub fn above_ram(ram_size: u64) -> u64 {
    let end_of_ram = ram(ram_size).last().map_or(0, |range| range.end);
    end_of_ram.max(MMIO_HOLE.end).next_multiple_of(GIB)
}

/// Where 64-bit prefetchable BARs go: from the end of pmem to the highest address that Linux maps.
pub fn pci_window_64(pmem_end: u64) -> Range<u64> {
    pmem_end.next_multiple_of(GIB)..1 << 46
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ram_continues_past_the_hole() {
        let ends = |mib| {
            ram(mib * MIB).map(|range| (range.start / MIB, range.end / MIB)).collect::<Vec<_>>()
        };
        assert_eq!(ends(3072), [(0, 3072)]);
        assert_eq!(ends(3073), [(0, 3072), (4096, 4097)]);
    }
}
