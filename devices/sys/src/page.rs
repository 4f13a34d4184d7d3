//! The sizes of pages.

/// The smallest page of any host or guest, in bytes. Stored formats count in this unit.
pub const MIN_PAGE_SIZE: u64 = 4096;

/// The size of the only huge pages that Ringlet uses, in bytes. It is a multiple of any host's page size.
pub const HUGE_PAGE_SIZE: u64 = 2 << 20;

/// The host's page size, in bytes. On Arm it is 4, 16 or 64 KiB, whatever the guest's is.
#[inline]
pub fn page_size() -> u64 {
    if cfg!(target_arch = "x86_64") { MIN_PAGE_SIZE } else { rustix::param::page_size() as u64 }
}
