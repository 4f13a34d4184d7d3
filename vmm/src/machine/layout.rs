//! Where things are in a guest's physical address space, its ports and its interrupt lines.

use std::ops::Range;

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// Where the BIOS data area says whether a reset is warm.
pub const RESET_FLAG: u64 = 0x472;
pub const GDT: u64 = 0x500;
/// The PVH start info or the Linux zero page, with a page after it for what it points to.
pub const BOOT_INFO: u64 = 0x7000;
/// Six pages.
pub const PAGE_TABLES: u64 = 0x9000;
pub const COMMAND_LINE: u64 = 0x2_0000;
/// The legacy area, which is reserved in the memory map.
pub const LEGACY: Range<u64> = 0xa_0000..MIB;
/// 16 bytes.
pub const GENERATION_ID: u64 = 0xd_fff0;
/// Where a guest that isn't told finds the ACPI root pointer too.
pub const ACPI: u64 = 0xe_0000;
/// The start of the one large area that Linux searches for it.
pub const MP_TABLE: u64 = 0xf_0000;

/// RAM that would lie here continues at its end.
const HOLE: Range<u64> = 0xc000_0000..1 << 32;
pub const PCI_WINDOW: Range<u32> = 0xc000_0000..0xfec0_0000;
pub const IO_APIC: u32 = 0xfec0_0000;
pub const LOCAL_APIC: u32 = 0xfee0_0000;
/// The configuration spaces of bus 0, whole.
pub const PCI_CONFIG_WINDOW: Range<u64> = 0xfef0_0000..0xff00_0000;
/// Four pages that KVM needs on Intel processors.
pub const KVM_IDENTITY_MAP: u64 = 0xfffb_c000;
pub const KVM_TSS: usize = 0xfffb_d000;

pub const KEYBOARD_COMMAND_PORT: u16 = 0x64;
pub const SERIAL_PORTS: Range<u16> = 0x3f8..0x400;
pub const PANIC_PORT: u16 = 0x505;
pub const SLEEP_PORT: u16 = 0x600;
pub const RESET_PORT: u16 = 0x601;
pub const HOTPLUG_PORTS: Range<u16> = 0x610..0x61c;
pub const PCI_CONFIG_PORTS: Range<u16> = 0xcf8..0xd00;

pub const SERIAL_IRQ: u32 = 4;
pub const POWER_BUTTON_IRQ: u32 = 5;
pub const GENERATION_IRQ: u32 = 6;
pub const HOTPLUG_IRQ: u32 = 7;

/// The address ranges of `size` bytes of RAM.
pub fn ram(size: u64) -> impl Iterator<Item = Range<u64>> {
    let low = size.min(HOLE.start);
    [0..low, HOLE.end..HOLE.end + size - low].into_iter().filter(|range| !range.is_empty())
}

/// How many bytes of RAM come before one of its addresses.
pub fn offset_in_ram(address: u64) -> u64 {
    if address < HOLE.end { address } else { address - (HOLE.end - HOLE.start) }
}

/// Where pmem begins: past RAM and the hole.
pub fn pmem_start(ram_size: u64) -> u64 {
    let end_of_ram = ram(ram_size).last().map_or(0, |range| range.end);
    end_of_ram.max(HOLE.end).next_multiple_of(GIB)
}

/// Where BARs go that are too large for the hole: from the end of pmem to as far as Linux can map.
pub fn high_pci_window(end_of_pmem: u64) -> Range<u64> {
    end_of_pmem.next_multiple_of(GIB)..1 << 46
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ram_continues_past_the_hole() {
        let ends =
            |mib| ram(mib * MIB).map(|it| (it.start / MIB, it.end / MIB)).collect::<Vec<_>>();
        assert_eq!(ends(3072), [(0, 3072)]);
        assert_eq!(ends(3073), [(0, 3072), (4096, 4097)]);
    }
}
