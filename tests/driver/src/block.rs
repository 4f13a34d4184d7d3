//! The requests of a block device.

/// The status of a request that succeeded.
pub const OK: u8 = 0;
/// The status of a request that failed.
pub const IO_ERROR: u8 = 1;

/// The header of a request.
pub fn header(kind: u32, sector: u64) -> [u8; 16] {
    (u128::from(sector) << 64 | u128::from(kind)).to_le_bytes()
}
