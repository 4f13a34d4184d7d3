//! Moves a loaded vmlinux to a random virtual address. A bzImage does that for itself, in the
//! decompressor that a vmlinux lacks.

use std::fs::File;

use elf::ElfStream;
use elf::endian::LittleEndian;
use vm_memory::{ByteValued, VolatileMemory, VolatileSlice};

use crate::arch::layout::{GIB, MIB};

/// The section with the kernel's `arch/x86/boot/compressed/vmlinux.relocs`.
const SECTION: &str = ".relocs";
/// The low half of `__START_KERNEL_map`, the virtual address of physical address 0.
const KERNEL_MAP: u32 = 0x8000_0000;
/// `KERNEL_IMAGE_SIZE`: the kernel must end within this distance of `KERNEL_MAP`.
const WINDOW: u64 = GIB;
const ALIGNMENT: u64 = 2 * MIB;

/// Linux reads its own parameters up to `--`.
pub fn is_disabled_by(command_line: &str) -> bool {
    command_line.split_whitespace().take_while(|word| *word != "--").any(|word| word == "nokaslr")
}

/// How far to move a kernel that ends at the physical address `end`.
pub fn choose_offset(end: u64, random: u64) -> u64 {
    let slots = WINDOW.saturating_sub(end) / ALIGNMENT + 1;
    random % slots * ALIGNMENT
}

/// The places in a kernel that depend on its address.
pub struct Relocations(Vec<u32>);

impl Relocations {
    /// Returns `None` for a kernel that has none.
    pub fn read(file: &File) -> Option<Self> {
        let mut elf = ElfStream::<LittleEndian, _>::open_stream(file).ok()?;
        let header = *elf.section_header_by_name(SECTION).ok()??;
        let (bytes, _) = elf.section_data(&header).ok()?;
        Some(Self(bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect()))
    }

    /// `ram` starts at physical address 0. Returns `None` if the table is damaged.
    pub fn apply(&self, ram: &VolatileSlice, offset: u64) -> Option<()> {
        // There are three lists of virtual addresses, and each starts with a zero.
        let lists: Vec<_> = self.0.split(|&entry| entry == 0).collect();
        let [[], absolute_64, inverse_32, absolute_32] = lists[..] else { return None };
        adjust(ram, absolute_64, |value: u64| value.wrapping_add(offset))?;
        // These are distances from the code to per-CPU variables, which don't move.
        adjust(ram, inverse_32, |value: u32| value.wrapping_sub(offset as u32))?;
        adjust(ram, absolute_32, |value: u32| value.wrapping_add(offset as u32))
    }
}

fn adjust<T: ByteValued>(
    ram: &VolatileSlice,
    places: &[u32],
    change: impl Fn(T) -> T,
) -> Option<()> {
    for place in places {
        let value = ram.get_ref::<T>(place.checked_sub(KERNEL_MAP)? as usize).ok()?;
        value.store(change(value.load()));
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn relocate(table: &[u32], ram: &mut [u8]) -> Option<()> {
        Relocations(table.into()).apply(&VolatileSlice::from(ram), 0x20_0000)
    }

    #[test]
    fn each_list_has_its_width_and_direction() {
        let mut ram = [0xff; 17];
        relocate(&[0, KERNEL_MAP + 1, 0, KERNEL_MAP + 9, 0, KERNEL_MAP + 13], &mut ram).unwrap();
        assert_eq!(ram[1..9], 0x1f_ffff_u64.to_le_bytes());
        assert_eq!(ram[9..13], 0xffdf_ffff_u32.to_le_bytes());
        assert_eq!(ram[13..], 0x1f_ffff_u32.to_le_bytes());
    }

    #[test]
    fn a_damaged_table_is_refused() {
        for table in [&[0, 0][..], &[1, 0, 0, 0], &[0, 1, 0, 0], &[0, KERNEL_MAP + 1, 0, 0]] {
            assert_eq!(relocate(table, &mut [0; 8]), None, "{table:x?}");
        }
    }

    #[test]
    fn the_kernel_stays_in_its_window() {
        let highest = (0..2048).map(|random| choose_offset(41 * MIB, random)).max();
        assert_eq!(highest, Some(982 * MIB));
        assert_eq!(choose_offset(2 * GIB, 7), 0);
    }

    #[test]
    fn only_the_kernels_own_parameter_disables_it() {
        assert!(is_disabled_by("quiet nokaslr"));
        assert!(!is_disabled_by("name=nokaslr -- nokaslr"));
    }
}
