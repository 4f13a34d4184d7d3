//! The processor state that each boot protocol starts in.

use std::io;

use kvm_bindings::{Msrs, kvm_msr_entry, kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap, GuestMemoryResult};

use super::kernel::Entry;
use crate::machine::ioctl::Named;
use crate::machine::layout::{BOOT_INFO, GDT, PAGE_TABLES};

/// Linux's boot protocol wants flat code at selector 0x10 and flat data at 0x18.
const DESCRIPTORS: [u64; 4] = [0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];

const CR0_PROTECTED: u64 = 1 << 0;
const CR0_PAGING: u64 = 1 << 31;
const CR4_PAE: u64 = 1 << 5;
const EFER_LONG_MODE: u64 = 1 << 8 | 1 << 10;
const PAGE_PRESENT_WRITABLE: u64 = 0b11;
const PAGE_HUGE: u64 = 1 << 7;

const MSR_MISC_ENABLE: u32 = 0x1a0;
const FAST_STRINGS: u64 = 1;
const MSR_MTRR_DEFAULT_TYPE: u32 = 0x2ff;
const MTRRS_ON_WRITE_BACK: u64 = 1 << 11 | 6;

/// Writes the GDT, and page tables that map the first 4 GiB to themselves.
pub fn write_tables(memory: &GuestMemoryMmap) -> GuestMemoryResult<()> {
    memory.write_obj(DESCRIPTORS, GuestAddress(GDT))?;
    let table = |index: u64| PAGE_TABLES + 4096 * index;
    let set = |first_table, index: u64, value: u64| {
        memory
            .write_obj(value | PAGE_PRESENT_WRITABLE, GuestAddress(table(first_table) + 8 * index))
    };
    set(0, 0, table(1))?;
    (0..4).try_for_each(|gib| set(1, gib, table(2 + gib)))?;
    (0..2048).try_for_each(|page| set(2, page, page << 21 | PAGE_HUGE))
}

/// Does for any processor what firmware would.
pub fn set_model_specific(vcpu: &VcpuFd) -> io::Result<()> {
    let entries = [(MSR_MISC_ENABLE, FAST_STRINGS), (MSR_MTRR_DEFAULT_TYPE, MTRRS_ON_WRITE_BACK)]
        .map(|(index, data)| kvm_msr_entry { index, data, reserved: 0 });
    let written = vcpu
        .set_msrs(&Msrs::from_entries(&entries).expect("two entries fit"))
        .named("KVM_SET_MSRS")?;
    match entries.get(written) {
        Some(refused) => {
            Err(io::Error::other(format!("KVM_SET_MSRS refused the MSR {:#x}", refused.index)))
        }
        None => Ok(()),
    }
}

/// Points the boot processor at the kernel.
pub fn enter(vcpu: &VcpuFd, entry: &Entry) -> io::Result<()> {
    let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, db: 1, ..Default::default() };
    let data = kvm_segment { selector: 0x18, type_: 0x3, ..flat };
    let mut special = vcpu.get_sregs().named("KVM_GET_SREGS")?;
    special.cs = kvm_segment { selector: 0x10, type_: 0xb, ..flat };
    (special.ds, special.es, special.fs, special.gs, special.ss) = (data, data, data, data, data);
    special.tr = kvm_segment { limit: 0x67, type_: 0xb, present: 1, ..Default::default() };
    (special.gdt.base, special.gdt.limit) = (GDT, size_of_val(&DESCRIPTORS) as u16 - 1);
    // An exception before the kernel has its own table is then a triple fault.
    special.idt.limit = 0;
    special.cr0 = CR0_PROTECTED;

    let mut general = kvm_regs { rflags: 1 << 1, ..Default::default() };
    match *entry {
        Entry::Pvh(address) => (general.rip, general.rbx) = (address, BOOT_INFO),
        Entry::Linux64(address, _) => {
            (general.rip, general.rsi, general.rsp) = (address, BOOT_INFO, BOOT_INFO);
            (special.cs.l, special.cs.db) = (1, 0);
            special.cr0 |= CR0_PAGING;
            (special.cr3, special.cr4, special.efer) = (PAGE_TABLES, CR4_PAE, EFER_LONG_MODE);
        }
    }
    vcpu.set_sregs(&special).named("KVM_SET_SREGS")?;
    vcpu.set_regs(&general).named("KVM_SET_REGS")
}
