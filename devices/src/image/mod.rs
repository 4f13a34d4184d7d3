//! Image files, which back the block and pmem devices.

mod copy;
mod file;
mod fingerprint;
mod format;

pub use copy::{copy_range, copy_sparse, data_ranges};
pub use file::{Image, ImageError, ImageOptions};
pub use fingerprint::{Comparison, changed_since_snapshot};
pub use format::Format;

/// The unit of a virtio-blk request's offset, and the smallest logical block size.
pub(crate) const SECTOR_SIZE: u32 = 512;
/// The host's page size, in the type of a block size.
pub(crate) const PAGE_SIZE: u32 = ringlet_sys::MIN_PAGE_SIZE as u32;
