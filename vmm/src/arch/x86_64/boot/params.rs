//! The PVH start info or Linux's zero page: the E820 map, and where the command line, the
//! initramfs and the ACPI tables are.

use std::ops::Range;

use linux_loader::loader::bootparam::{boot_e820_entry, boot_params, setup_header};
use linux_loader::loader::start_info::{hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap, GuestMemoryResult};

use super::kernel::Entry;
use crate::arch::layout::{self, ACPI, BOOT_INFO, COMMAND_LINE, LEGACY};

const E820_RAM: u32 = 1;
const E820_RESERVED: u32 = 2;
const PVH_MAGIC: u32 = 0x336e_c578;
const UNREGISTERED_LOADER: u8 = 0xff;

pub fn write(
    memory: &GuestMemoryMmap,
    ram_size: u64,
    entry: &Entry,
    initramfs: Range<u64>,
) -> GuestMemoryResult<()> {
    let above_legacy =
        layout::ram(ram_size).map(|ram| (ram.start.max(LEGACY.end)..ram.end, E820_RAM));
    let mut map = vec![(0..LEGACY.start, E820_RAM), (LEGACY, E820_RESERVED)];
    map.extend(above_legacy);
    match entry {
        Entry::Pvh(_) => write_start_info(memory, &map, initramfs),
        Entry::Linux64(_, header) => write_zero_page(memory, &map, initramfs, *header),
    }
}

fn write_start_info(
    memory: &GuestMemoryMmap,
    map: &[(Range<u64>, u32)],
    initramfs: Range<u64>,
) -> GuestMemoryResult<()> {
    let info = hvm_start_info {
        magic: PVH_MAGIC,
        version: 1,
        nr_modules: (!initramfs.is_empty()).into(),
        modlist_paddr: BOOT_INFO + 0x100,
        cmdline_paddr: COMMAND_LINE,
        rsdp_paddr: ACPI,
        memmap_paddr: BOOT_INFO + 0x200,
        memmap_entries: map.len() as u32,
        ..Default::default()
    };
    let paddr = initramfs.start;
    let size = initramfs.end - initramfs.start;
    let module = hvm_modlist_entry { paddr, size, ..Default::default() };
    memory.write_obj(module, GuestAddress(info.modlist_paddr))?;
    let addresses = (info.memmap_paddr..).step_by(size_of::<hvm_memmap_table_entry>());
    for (address, (range, kind)) in addresses.zip(map) {
        let addr = range.start;
        let size = range.end - range.start;
        let entry = hvm_memmap_table_entry { addr, size, type_: *kind, reserved: 0 };
        memory.write_obj(entry, GuestAddress(address))?;
    }
    memory.write_obj(info, GuestAddress(BOOT_INFO))
}

fn write_zero_page(
    memory: &GuestMemoryMmap,
    map: &[(Range<u64>, u32)],
    initramfs: Range<u64>,
    header: setup_header,
) -> GuestMemoryResult<()> {
    let mut page = boot_params {
        hdr: setup_header {
            type_of_loader: UNREGISTERED_LOADER,
            cmd_line_ptr: COMMAND_LINE as u32,
            ramdisk_image: initramfs.start as u32,
            ramdisk_size: (initramfs.end - initramfs.start) as u32,
            ..header
        },
        acpi_rsdp_addr: ACPI,
        e820_entries: map.len() as u8,
        ..Default::default()
    };
    for (index, (range, kind)) in map.iter().enumerate() {
        let addr = range.start;
        let size = range.end - range.start;
        page.e820_table[index] = boot_e820_entry { addr, size, r#type: *kind };
    }
    memory.write_obj(page, GuestAddress(BOOT_INFO))
}
