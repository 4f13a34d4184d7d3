//! The boot protocols of x86, and the firmware tables.

mod kaslr;
mod kernel;
mod params;
mod regs;

use std::ops::Range;

pub use kernel::{Entry, Kernel};
pub(super) use regs::set_boot_regs;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap, GuestMemoryResult};

use super::layout::{ACPI, COMMAND_LINE, MP_TABLE, MP_TABLE_AFTER_SMBIOS, RESET_FLAG, SMBIOS};
use super::power::{NO_RESET, PANIC_PARAMETERS};
use super::{acpi, mptable, smbios};
use crate::arch::{BootImages, DeviceLayout};
use crate::error::Result;

impl BootImages {
    pub(in crate::arch) fn describe_machine(
        &self,
        ram: &GuestMemoryMmap,
        cpus: u8,
        entry: &Entry,
        initramfs: Range<u64>,
    ) -> Result<()> {
        let write_tables = || -> GuestMemoryResult<()> {
            ram.write_slice(self.full_command_line().as_bytes(), GuestAddress(COMMAND_LINE))?;
            ram.write_slice(&acpi::tables(cpus, &self.board), GuestAddress(ACPI))?;
            let mut mp_table = MP_TABLE;
            if let Some(info) = &self.smbios {
                ram.write_slice(&smbios::tables(info), GuestAddress(SMBIOS))?;
                mp_table = MP_TABLE_AFTER_SMBIOS;
            }
            let apic_ids = (0..cpus).map(|index| self.board.topology.apic_id(index));
            ram.write_slice(&mptable::tables(mp_table, apic_ids), GuestAddress(mp_table))?;
            ram.write_obj(NO_RESET, GuestAddress(RESET_FLAG))?;
            regs::write_tables(ram)?;
            params::write(ram, self.ram_size, entry, initramfs)
        };
        write_tables().expect("every guest has its first MiB");
        Ok(())
    }

    /// Ringlet's parameters come first, so that the user's override them.
    pub(in crate::arch) fn full_command_line(&self) -> String {
        if self.board.has_firmware {
            return format!("{}\0", self.command_line);
        }
        // Linux would otherwise look for a PCI bus in 256 places.
        let pci = if matches!(self.board.devices, DeviceLayout::Pci(_)) { "" } else { " pci=off" };
        format!("{PANIC_PARAMETERS}{pci} {}\0", self.command_line)
    }
}
