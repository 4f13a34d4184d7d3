//! Shared memory regions (virtio 1.2, section 2.10): where a device shows a guest parts of files.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::{io, ptr};

use ringlet_virtqueue::DeviceMemory;
use rustix::mm::{self, MapFlags, MprotectFlags, MremapFlags, ProtFlags};

/// Writable regions are mapped in multiples of this, which bounds the number of mappings.
pub const CHUNK: u64 = 2 << 20;

/// A region that a device has. It starts empty, and a reset empties it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Region {
    /// Its meaning, which depends on the type of the device.
    pub id: u8,
    /// A power of two.
    pub size: u64,
    /// If not, the guest's writes are dropped.
    pub writable: bool,
}

/// What to map.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    /// The file, which needn't stay open.
    pub file: BorrowedFd<'a>,
    /// Where in the file to start.
    pub offset: u64,
    /// Whether writes reach the file.
    pub writable: bool,
}

/// The transport's side of a device's regions.
pub trait Mapper: Send + Sync {
    /// Replaces `range` of a region in one step, with nothing if there is no `source`.
    fn map(&self, region: u8, range: Range<u64>, source: Option<Source>) -> io::Result<()>;

    /// Where the guest sees a region, if that is known.
    fn address(&self, region: u8) -> Option<u64>;
}

/// Addresses of this process that stand for a region. Nothing forms a reference to them.
pub struct Window {
    /// Starts less than a chunk before the window, so that huge pages can be mapped whole.
    reservation: usize,
    size: u64,
}

const RESERVED: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

impl Window {
    /// An empty window.
    pub fn new(size: u64) -> io::Result<Self> {
        let len = (size + CHUNK) as usize;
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

    /// Replaces `range` with the start of `file`, whose pages are copied when they are written to.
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
        let ((start, len), flags) = (self.locate(range.clone())?, flags | MapFlags::FIXED);
        // SAFETY: the range is within the reservation.
        if let Err(error) = unsafe { mm::mmap(start, len, access, flags, file, offset) } {
            // A failure may have left a hole, which another allocation could take.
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

    /// Changes how `range` may be used.
    pub fn protect(&self, range: Range<u64>, access: MprotectFlags) -> io::Result<()> {
        let (start, len) = self.locate(range)?;
        // SAFETY: the range is within the reservation.
        Ok(unsafe { mm::mprotect(start, len, access) }?)
    }

    /// Maps the file that `other` has at the start of `range` over that range of this window.
    pub fn copy_mapping(&self, range: Range<u64>, other: &Self) -> io::Result<()> {
        let ((to, len), (from, _)) = (self.locate(range.clone())?, other.locate(range)?);
        // SAFETY: both ranges are within their reservations. A length of 0 leaves the old one.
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
        // SAFETY: this is the reservation, and whoever uses its addresses holds the window.
        let _ = unsafe { mm::munmap(start, (self.size + CHUNK) as usize) };
    }
}
