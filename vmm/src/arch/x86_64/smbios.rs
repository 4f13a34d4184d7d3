//! The tables of SMBIOS 3.2, from which a guest learns its machine's name and serial number.

use super::layout::SMBIOS;
use super::mptable::with_checksum;
use crate::arch::SystemInfo;

const ENTRY_POINT_LEN: u8 = 24;

const FIRMWARE: u8 = 0;
const SYSTEM: u8 = 1;
const CHASSIS: u8 = 3;
const OEM_STRINGS: u8 = 11;
const END: u8 = 127;

const CHARACTERISTICS_UNSUPPORTED: u64 = 1 << 3;
const IS_VIRTUAL_MACHINE: u8 = 1 << 4;
const WOKEN_BY_POWER_SWITCH: u8 = 6;
const CHASSIS_OTHER: u8 = 1;
const STATE_SAFE: u8 = 3;

/// One structure: its fixed fields, and the strings that those name by number.
#[derive(Default)]
struct Structure<'a> {
    fields: Vec<u8>,
    strings: Vec<&'a str>,
}

impl<'a> Structure<'a> {
    fn bytes(mut self, bytes: &[u8]) -> Self {
        self.fields.extend(bytes);
        self
    }

    fn string(mut self, text: &'a str) -> Self {
        if text.is_empty() {
            return self.bytes(&[0]);
        }
        self.strings.push(text);
        let number = self.strings.len() as u8;
        self.bytes(&[number])
    }

    /// There is one structure of each type, so the type serves as its handle.
    fn encode(self, kind: u8) -> Vec<u8> {
        let header = [kind, 4 + self.fields.len() as u8, kind, 0];
        [&header, &self.fields[..], self.strings.join("\0").as_bytes(), &[0, 0]].concat()
    }
}

/// The entry point and then the structures, to be placed at [`SMBIOS`].
pub fn tables(info: &SystemInfo) -> Vec<u8> {
    let firmware = (Structure::default().string("Ringlet").string("0").bytes(&[0; 4]))
        .bytes(&CHARACTERISTICS_UNSUPPORTED.to_le_bytes())
        .bytes(&[0, IS_VIRTUAL_MACHINE]);
    let system = (Structure::default().string(&info.manufacturer).string(&info.product_name))
        .string(&info.version)
        .string(&info.serial_number)
        .bytes(&info.uuid.to_bytes_le())
        .bytes(&[WOKEN_BY_POWER_SWITCH])
        .string(&info.sku_number)
        .string(&info.family);
    let chassis = (Structure::default().string(&info.manufacturer).bytes(&[CHASSIS_OTHER, 0, 0]))
        .string(&info.asset_tag)
        .bytes(&[STATE_SAFE; 4]);
    let mut table =
        [firmware.encode(FIRMWARE), system.encode(SYSTEM), chassis.encode(CHASSIS)].concat();
    let strings = info.oem_strings.iter().map(String::as_str).filter(|text| !text.is_empty());
    let strings = Vec::from_iter(strings);
    if !strings.is_empty() {
        table.extend(Structure { fields: vec![strings.len() as u8], strings }.encode(OEM_STRINGS));
    }
    table.extend(Structure::default().encode(END));
    let entry_point = [
        &b"_SM3_"[..],
        &[0, ENTRY_POINT_LEN, 3, 2, 0, 1, 0],
        &(table.len() as u32).to_le_bytes(),
        &(SMBIOS + u64::from(ENTRY_POINT_LEN)).to_le_bytes(),
    ];
    [with_checksum(entry_point.concat(), 5), table].concat()
}
