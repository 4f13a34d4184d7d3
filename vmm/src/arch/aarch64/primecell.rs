//! What Arm's PrimeCell devices have in common.

const FIRST_ID_REGISTER: u64 = 0xfe0;
const PRIMECELL_ID: u32 = 0xb105_f00d;

/// The register at `offset`, if it has a byte of the ids by which Linux chooses a driver, and else 0.
pub fn id_register(peripheral_id: u32, offset: u64) -> u32 {
    let ids = (u64::from(PRIMECELL_ID) << 32 | u64::from(peripheral_id)).to_le_bytes();
    let index = offset.checked_sub(FIRST_ID_REGISTER).map(|offset| offset as usize / 4);
    index.and_then(|index| ids.get(index)).map_or(0, |&byte| byte.into())
}

/// Answers a read of any width from a register of 32 bits.
pub fn answer(data: &mut [u8], register: u32) {
    let bytes = u64::from(register).to_le_bytes();
    data.iter_mut().zip(bytes).for_each(|(byte, value)| *byte = value);
}
