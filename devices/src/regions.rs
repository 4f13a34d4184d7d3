//! Shared memory regions (virtio 1.2, section 2.10), through which a device maps parts of files
//! into the guest.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::{io, ptr};

use ringlet_virtqueue::DeviceMemory;
use rustix::mm::{self, MapFlags, MprotectFlags, MremapFlags, ProtFlags};

/// Writable regions are mapped in multiples of this, which bounds the number of mappings.
pub const CHUNK: u64 = 2 << 20;

/// One of a device's shared memory regions. It starts empty, and a reset empties it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Region {
    /// The `shmid`, whose meaning depends on the device type.
    pub id: u8,
    /// The size in bytes, which is a power of two.
    pub size: u64,
    /// Whether the guest may write. If not, its writes are ignored.
    pub writable: bool,
}

/// The part of a file to map into a region.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    /// The file, which needn't stay open.
    pub file: BorrowedFd<'a>,
    /// Where in the file to start.
    pub offset: u64,
    /// Whether writes reach the file.
    pub writable: bool,
}

/// Maps files into a device's regions. The transport implements this.
pub trait Mapper: Send + Sync {
    /// Atomically replaces `range` of a region with `source`, or unmaps the range if there is no
    /// source.
    fn map(&self, region: u8, range: Range<u64>, source: Option<Source>) -> io::Result<()>;

    /// The guest physical address of a region, if it is known.
    fn address(&self, region: u8) -> Option<u64>;
}

/// A reserved range of this process's address space that backs a region. No Rust reference may
/// point into it.
pub struct Window {
    /// The start of the reservation. The window starts at the next multiple of [`CHUNK`], so that
    /// huge pages can be mapped whole.
    reservation: usize,
    size: u64,
}

const RESERVED: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

impl Window {
    /// Reserves a window of `size` bytes, with nothing mapped.
    pub fn new(size: u64) -> io::Result<Self> {
        let len = size.checked_add(CHUNK).ok_or(rustix::io::Errno::NOMEM)? as usize;
        // SAFETY: the kernel picks addresses that are free.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), RESERVED) };
        Ok(Self { reservation: start?.expose_provenance(), size })
    }

    fn locate(&self, range: Range<u64>) -> io::Result<(*mut c_void, usize)> {
        if range.is_empty() || range.end > self.size {
            return Err(rustix::io::Errno::INVAL.into());
        }
        let start = ptr::with_exposed_provenance_mut(self.start() + range.start as usize);
        Ok((start, (range.end - range.start) as usize))
    }

    /// As in [`Mapper::map`].
    pub fn map(&self, range: Range<u64>, source: Option<Source>) -> io::Result<()> {
        let Some(Source { file, offset, writable }) = source else {
            return self.clear(range, ProtFlags::empty());
        };
        let mut access = ProtFlags::READ;
        access.set(ProtFlags::WRITE, writable);
        self.map_file(range, access, MapFlags::SHARED, file, offset)
    }

    /// Replaces `range` with a copy-on-write mapping of the start of `file`.
    pub fn map_private(&self, range: Range<u64>, file: BorrowedFd) -> io::Result<()> {
        self.map_file(range, ProtFlags::READ | ProtFlags::WRITE, RESERVED, file, 0)
    }

    fn map_file(
        &self,
        range: Range<u64>,
        access: ProtFlags,
        flags: MapFlags,
        file: BorrowedFd,
        offset: u64,
    ) -> io::Result<()> {
        let (start, len) = self.locate(range.clone())?;
        let flags = flags | MapFlags::FIXED;
        // SAFETY: the range is within the reservation.
        if let Err(error) = unsafe { mm::mmap(start, len, access, flags, file, offset) } {
            // A failed MAP_FIXED may have left a hole, which another allocation could take.
            self.clear(range, ProtFlags::empty())?;
            return Err(error.into());
        }
        Ok(())
    }

    /// Replaces `range` with zeroes.
    pub fn clear(&self, range: Range<u64>, access: ProtFlags) -> io::Result<()> {
        let (start, len) = self.locate(range)?;
        // SAFETY: the range is within the reservation.
        unsafe { mm::mmap_anonymous(start, len, access, RESERVED | MapFlags::FIXED) }?;
        Ok(())
    }

    /// Changes the protection of `range`.
    pub fn protect(&self, range: Range<u64>, access: MprotectFlags) -> io::Result<()> {
        let (start, len) = self.locate(range)?;
        // SAFETY: the range is within the reservation.
        Ok(unsafe { mm::mprotect(start, len, access) }?)
    }

    /// Maps over `range` whichever file `other` has mapped at the start of that range.
    pub fn copy_mapping(&self, range: Range<u64>, other: &Self) -> io::Result<()> {
        let (to, len) = self.locate(range.clone())?;
        let (from, _) = other.locate(range)?;
        // SAFETY: both ranges are within their reservations. With an old length of 0, `mremap`
        // duplicates the mapping and leaves the original.
        unsafe { mm::mremap_fixed(from, 0, len, MremapFlags::MAYMOVE, to) }?;
        Ok(())
    }
}

// SAFETY: the range lies in the reservation, which only `drop` unmaps and nothing refers to.
unsafe impl DeviceMemory for Window {
    fn start(&self) -> usize {
        self.reservation.next_multiple_of(CHUNK as usize)
    }

    fn size(&self) -> u64 {
        self.size
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let start = ptr::with_exposed_provenance_mut(self.reservation);
        // SAFETY: this range is the reservation, and every user of its addresses keeps the window
        // alive.
        let _ = unsafe { mm::munmap(start, (self.size + CHUNK) as usize) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_too_large_to_reserve_is_refused() {
        let error = Window::new(u64::MAX).err().unwrap();
        assert_eq!(error.kind(), io::ErrorKind::OutOfMemory);
    }
}
