//! Moves a loaded vmlinux to a random virtual address. A bzImage does that for itself, in the
//! decompressor that a vmlinux lacks.

use std::io::Read;

use vm_memory::{ByteValued, VolatileSlice};
use zerocopy::IntoBytes;

use crate::arch::layout::{GIB, MIB};

/// The section with the kernel's `arch/x86/boot/compressed/vmlinux.relocs`.
pub const SECTION: &str = ".relocs";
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

/// Moves the kernel in `ram`, which starts at physical address 0, by `offset`. `table` has `len`
/// bytes, and lists the places that depend on the kernel's address. Returns `None` if it is damaged.
pub fn relocate(mut table: impl Read, len: u64, ram: &VolatileSlice, offset: u64) -> Option<()> {
    // A small buffer, since new memory for the whole table would cost more than the work.
    let mut buffer = vec![0u32; 4096];
    // There are three lists of virtual addresses, and each starts with a zero.
    let mut lists_begun = 0;
    let mut left = (len / 4) as usize;
    while left > 0 {
        let count = left.min(buffer.len());
        table.read_exact(buffer[..count].as_mut_bytes()).ok()?;
        left -= count;
        let mut rest = &buffer[..count];
        loop {
            let done = match lists_begun {
                1 => adjust(ram, rest, |value: u64| value.wrapping_add(offset)),
                // These are distances from the code to per-CPU variables, which don't move.
                2 => adjust(ram, rest, |value: u32| value.wrapping_sub(offset as u32)),
                3 => adjust(ram, rest, |value: u32| value.wrapping_add(offset as u32)),
                _ => 0,
            };
            rest = match &rest[done..] {
                [] => break,
                [0, after @ ..] => after,
                _ => return None,
            };
            lists_begun += 1;
        }
    }
    (lists_begun == 3).then_some(())
}

/// Changes the value at each place, up to the first that is not in `ram`, as zero is not. Returns how
/// many it changed.
fn adjust<T: ByteValued>(ram: &VolatileSlice, places: &[u32], change: impl Fn(T) -> T) -> usize {
    let Some(last) = ram.len().min(WINDOW as usize).checked_sub(size_of::<T>()) else { return 0 };
    let start = ram.ptr_guard_mut();
    for (done, place) in places.iter().enumerate() {
        let offset = place.wrapping_sub(KERNEL_MAP) as usize;
        if offset > last {
            return done;
        }
        // SAFETY: the value lies within `ram`, any bytes are a `T`, and no vCPU runs yet.
        #[allow(unsafe_code)]
        unsafe {
            let value = start.as_ptr().add(offset).cast::<T>();
            value.write_unaligned(change(value.read_unaligned()));
        }
    }
    places.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn relocate(table: &[u32], ram: &mut [u8]) -> Option<()> {
        super::relocate(
            table.as_bytes(),
            size_of_val(table) as u64,
            &VolatileSlice::from(ram),
            0x20_0000,
        )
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
    fn a_list_goes_on_past_the_buffer() {
        let mut ram = [0u32; 5000];
        let places = (0..5000).map(|index| KERNEL_MAP + 4 * index);
        relocate(&Vec::from_iter([0; 3].into_iter().chain(places)), ram.as_mut_bytes()).unwrap();
        assert_eq!(ram, [0x20_0000; 5000]);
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
