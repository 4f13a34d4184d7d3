//! The registers, the GDT and the page tables that each boot protocol starts with.

use std::io;

use kvm_bindings::{kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap, GuestMemoryResult};
use zerocopy::IntoBytes;

use super::kernel::Entry;
use crate::arch::layout::{BOOT_INFO, GDT, PAGE_TABLES};
use crate::error::IoctlContext;

/// Linux's boot protocol wants flat code at selector 0x10 and flat data at 0x18.
const GDT_ENTRIES: [u64; 4] = [0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];

const CR0_PE: u64 = 1 << 0;
const CR0_PG: u64 = 1 << 31;
const CR4_PAE: u64 = 1 << 5;
const EFER_LME_LMA: u64 = 1 << 8 | 1 << 10;
const PAGE_PRESENT_WRITABLE: u64 = 0b11;
const PAGE_HUGE: u64 = 1 << 7;

/// Writes the GDT, and page tables that identity-map the first 4 GiB.
pub fn write_tables(memory: &GuestMemoryMmap) -> GuestMemoryResult<()> {
    memory.write_obj(GDT_ENTRIES, GuestAddress(GDT))?;
    let table = |index: u64| PAGE_TABLES + 4096 * index;
    // The PML4, the PDPT, and four page directories of 2 MiB pages.
    let write =
        |index, entries: &[u64]| memory.write_slice(entries.as_bytes(), GuestAddress(table(index)));
    write(0, &[table(1) | PAGE_PRESENT_WRITABLE])?;
    write(1, &[2, 3, 4, 5].map(|index| table(index) | PAGE_PRESENT_WRITABLE))?;
    write(2, &Vec::from_iter((0..2048).map(|page| page << 21 | PAGE_HUGE | PAGE_PRESENT_WRITABLE)))
}

/// Points the boot vCPU at the kernel's entry.
pub fn set_boot_regs(vcpu: &VcpuFd, entry: &Entry) -> io::Result<()> {
    let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, db: 1, ..Default::default() };
    let data = kvm_segment { selector: 0x18, type_: 0x3, ..flat };
    let mut sregs = vcpu.get_sregs().ioctl("KVM_GET_SREGS")?;
    sregs.cs = kvm_segment { selector: 0x10, type_: 0xb, ..flat };
    (sregs.ds, sregs.es, sregs.fs, sregs.gs, sregs.ss) = (data, data, data, data, data);
    sregs.tr = kvm_segment { limit: 0x67, type_: 0xb, present: 1, ..Default::default() };
    (sregs.gdt.base, sregs.gdt.limit) = (GDT, size_of_val(&GDT_ENTRIES) as u16 - 1);
    // With an empty IDT, an exception before the kernel loads its own is a triple fault.
    sregs.idt.limit = 0;
    sregs.cr0 = CR0_PE;

    let mut regs = kvm_regs { rflags: 1 << 1, ..Default::default() };
    match *entry {
        Entry::Pvh(address) => (regs.rip, regs.rbx) = (address, BOOT_INFO),
        Entry::Linux64(address, _) => {
            (regs.rip, regs.rsi, regs.rsp) = (address, BOOT_INFO, BOOT_INFO);
            (sregs.cs.l, sregs.cs.db) = (1, 0);
            sregs.cr0 |= CR0_PG;
            (sregs.cr3, sregs.cr4, sregs.efer) = (PAGE_TABLES, CR4_PAE, EFER_LME_LMA);
        }
    }
    vcpu.set_sregs(&sregs).ioctl("KVM_SET_SREGS")?;
    vcpu.set_regs(&regs).ioctl("KVM_SET_REGS")
}
