//! The tables of Intel's MultiProcessor Specification 1.4.
//!
//! A guest with ACPI doesn't need them. But Linux scans for them anyway, and a scan that finds
//! nothing takes millions of instructions.

use super::layout::{IO_APIC, LOCAL_APIC, SERIAL_GSI};

const REVISION: u8 = 4;
const POINTER_LEN: u32 = 16;
const HEADER_LEN: usize = 44;

const PROCESSOR: u8 = 0;
const BUS: u8 = 1;
const INTERRUPT_CONTROLLER: u8 = 2;
const INTERRUPT: u8 = 3;

const ENABLED: u8 = 1;
const BOOTSTRAP_PROCESSOR: u8 = 2;
const LOCAL_APIC_VERSION: u8 = 0x14;
const IO_APIC_VERSION: u8 = 0x11;

/// Sets the byte at `offset` so that all bytes add up to zero.
pub fn with_checksum(mut bytes: Vec<u8>, offset: usize) -> Vec<u8> {
    bytes[offset] = bytes.iter().fold(0, |sum: u8, byte| sum.wrapping_sub(*byte));
    bytes
}

/// The floating pointer and then the table, to be placed at `address`.
pub fn tables(address: u64, apic_ids: impl Iterator<Item = u8>) -> Vec<u8> {
    let processors = apic_ids.map(|id| {
        let flags = if id == 0 { ENABLED | BOOTSTRAP_PROCESSOR } else { ENABLED };
        [&[PROCESSOR, id, LOCAL_APIC_VERSION, flags][..], &[0; 16]].concat()
    });
    let entries: Vec<_> = (processors.chain([
        [&[BUS, 0][..], b"ISA   "].concat(),
        [[INTERRUPT_CONTROLLER, 0, IO_APIC_VERSION, ENABLED], IO_APIC.to_le_bytes()].concat(),
        vec![INTERRUPT, 0, 0, 0, 0, SERIAL_GSI as u8, 0, SERIAL_GSI as u8],
    ]))
    .collect();
    let count = entries.len() as u16;
    let entries = entries.concat();
    let table = [
        &b"PCMP"[..],
        &((HEADER_LEN + entries.len()) as u16).to_le_bytes(),
        &[REVISION, 0],
        b"RINGLET microVM     ",
        &[0; 6],
        &count.to_le_bytes(),
        &LOCAL_APIC.to_le_bytes(),
        &[0; 4],
        &entries,
    ];
    let address = (address as u32 + POINTER_LEN).to_le_bytes();
    let pointer = [&b"_MP_"[..], &address, &[1, REVISION], &[0; 6]];
    [with_checksum(pointer.concat(), 10), with_checksum(table.concat(), 7)].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_part_has_its_length_and_adds_up_to_zero() {
        let bytes = tables(0, 0..3);
        let (pointer, table) = bytes.split_at(POINTER_LEN as usize);
        assert_eq!((table.len(), &table[4..6]), (128, &[128, 0][..]));
        assert_eq!(table[HEADER_LEN..][..4], [0, 0, 0x14, 3]);
        for part in [pointer, table] {
            assert_eq!(part.iter().map(|&byte| u32::from(byte)).sum::<u32>() % 256, 0);
        }
    }
}
