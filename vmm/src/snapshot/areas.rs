//! The guest memory that a snapshot or a migration must carry, because no image does: RAM, and pmem that discards
//! writes.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rangemap::RangeSet;
use ringlet_devices::pmem::{MappedImage, Writes};
use ringlet_sys::{MIN_PAGE_SIZE, page_size};
use ringlet_virtqueue::{DeviceMemory, Memory, try_read, try_write};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use rustix::mm::{Advice, madvise};
use vm_memory::{FileOffset, GuestMemoryBackend, GuestMemoryRegion, VolatileSlice};
use zerocopy::IntoBytes;

use crate::memory::PmemRange;

// Bits of an entry of /proc/self/pagemap.
const PRESENT_OR_SWAPPED: u64 = 3 << 62;
const FILE_BACKED: u64 = 1 << 61;

#[derive(Clone, Copy)]
enum Kind<'a> {
    PrivateRam(&'a Memory),
    SharedRam(&'a FileOffset),
    Pmem(&'a MappedImage),
}

/// One range of such memory.
pub struct Area<'a> {
    pub addresses: Range<u64>,
    host_start: usize,
    kind: Kind<'a>,
}

/// All areas, in address order.
pub fn areas<'a>(memory: &'a Memory, pmem: &'a [PmemRange]) -> Vec<Area<'a>> {
    let ram = memory.mapping().iter().zip(memory.usable_ranges()).map(|(region, addresses)| Area {
        addresses,
        host_start: region.as_ptr().expose_provenance(),
        kind: region.file_offset().map_or(Kind::PrivateRam(memory), Kind::SharedRam),
    });
    let pmem =
        pmem.iter().filter(|pmem| pmem.image.writes() == Writes::Discarded).map(|pmem| Area {
            addresses: pmem.address..pmem.end(),
            host_start: pmem.image.start(),
            kind: Kind::Pmem(&pmem.image),
        });
    ram.chain(pmem).collect()
}

pub fn overlap(one: &Range<u64>, other: &Range<u64>) -> Range<u64> {
    one.start.max(other.start)..one.end.min(other.end)
}

fn cut_short() -> io::Error {
    io::Error::other("a file behind the guest's memory has been cut short")
}

impl Area<'_> {
    fn host_address(&self, range: &Range<u64>) -> usize {
        assert!(self.addresses.start <= range.start && range.end <= self.addresses.end);
        self.host_start + (range.start - self.addresses.start) as usize
    }

    /// Whether a page that a snapshot lacks comes back as zeroes, and not from an image.
    pub fn starts_empty(&self) -> bool {
        !matches!(self.kind, Kind::Pmem(_))
    }

    /// The pages that may differ from those of a new VM. Reading the others would take time,
    /// and might allocate them.
    pub fn used(&self) -> io::Result<RangeSet<u64>> {
        let private_pages = || match self.private_pages() {
            // After setcap or a change of user, a process may not read its own pagemap.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                Ok(RangeSet::from([self.addresses.clone()]))
            }
            pages => pages,
        };
        match self.kind {
            Kind::SharedRam(source) => self.data_in(source),
            Kind::Pmem(image) => image.check().and_then(|()| private_pages()),
            Kind::PrivateRam(memory) => {
                let mut used = private_pages()?;
                used.extend(self.inherited(memory));
                Ok(used)
            }
        }
    }

    /// The pages that came from the snapshot which this VM was restored from.
    fn inherited(&self, memory: &Memory) -> impl Iterator<Item = Range<u64>> {
        let to_guest =
            |host: usize| self.addresses.start + host.saturating_sub(self.host_start) as u64;
        let all = memory.owner().inherited().into_iter();
        all.map(move |host| overlap(&(to_guest(host.start)..to_guest(host.end)), &self.addresses))
            .filter(|range| !range.is_empty())
    }

    /// The inherited pages that a write has since copied.
    pub fn copied(&self) -> io::Result<Vec<Range<u64>>> {
        let Kind::PrivateRam(memory) = self.kind else { return Ok(Vec::new()) };
        Ok(self.private_pages()?.intersection(&self.inherited(memory).collect()).collect())
    }

    /// Takes the copy-on-write faults for these pages now.
    pub fn prefault(&self, range: &Range<u64>) {
        let range = overlap(range, &self.addresses);
        if !range.is_empty() {
            let start = std::ptr::with_exposed_provenance_mut(self.host_address(&range));
            // SAFETY: this advice changes no contents. A host before Linux 5.14 declines it.
            let _ = unsafe {
                madvise(start, (range.end - range.start) as usize, Advice::LinuxPopulateWrite)
            };
        }
    }

    /// The allocated parts of a memfd.
    fn data_in(&self, source: &FileOffset) -> io::Result<RangeSet<u64>> {
        let to_guest = |offset| self.addresses.start + (offset - source.start());
        let mut data = RangeSet::new();
        let mut offset = source.start();
        loop {
            let start = match seek(source.file(), SeekFrom::Data(offset)) {
                Ok(start) if to_guest(start) < self.addresses.end => start,
                Ok(_) | Err(Errno::NXIO) => return Ok(data),
                Err(error) => return Err(error.into()),
            };
            offset = seek(source.file(), SeekFrom::Hole(start))?;
            data.insert(to_guest(start)..to_guest(offset).min(self.addresses.end));
        }
    }

    /// The anonymous pages that exist, in memory or in swap.
    fn private_pages(&self) -> io::Result<RangeSet<u64>> {
        let pagemap = File::open("/proc/self/pagemap")?;
        let mut entries = vec![0u64; 1 << 13];
        let is_private = |entry: &u64| entry & PRESENT_OR_SWAPPED != 0 && entry & FILE_BACKED == 0;
        let mut pages = RangeSet::new();
        let mut address = self.addresses.start;
        while address < self.addresses.end {
            let count = entries.len().min(((self.addresses.end - address) / page_size()) as usize);
            let index = self.host_address(&(address..address)) as u64 / page_size();
            pagemap
                .read_exact_at(entries[..count].as_mut_bytes(), index * size_of::<u64>() as u64)?;
            for run in entries[..count].chunk_by(|one, next| is_private(one) == is_private(next)) {
                let range = address..address + run.len() as u64 * page_size();
                address = range.end;
                if is_private(&run[0]) {
                    pages.insert(range);
                }
            }
        }
        Ok(pages)
    }

    /// Whether another process can map the area.
    pub fn is_shared(&self) -> bool {
        matches!(self.kind, Kind::SharedRam(_))
    }

    /// The bytes at `range`, unless they are in a file that might be cut short, which only system calls
    /// can access safely.
    pub fn slice(&self, range: &Range<u64>) -> Option<VolatileSlice<'_>> {
        let start = std::ptr::with_exposed_provenance_mut(self.host_address(range));
        // SAFETY: the range is in guest RAM, which the area borrows, and to which no reference is formed.
        let slice = || unsafe { VolatileSlice::new(start, (range.end - range.start) as usize) };
        self.starts_empty().then(slice)
    }

    /// Whether the page at `address` has what it has in a new VM. A running guest may be changing that.
    pub fn is_empty_at(&self, address: u64) -> bool {
        static ZEROES: [u8; MIN_PAGE_SIZE as usize] = [0; _];
        self.slice(&(address..address + MIN_PAGE_SIZE)).is_some_and(|page| {
            let page = page.ptr_guard();
            // SAFETY: both are mapped for this length.
            unsafe { libc::memcmp(page.as_ptr().cast(), ZEROES.as_ptr().cast(), ZEROES.len()) == 0 }
        })
    }

    /// Copies `bytes` to `address`. No guest or device may run yet.
    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        let target = self.host_address(&(address..address + bytes.len() as u64));
        // SAFETY: the range is in guest memory, to which no reference is ever formed.
        let is_written = unsafe { try_write(bytes, std::ptr::with_exposed_provenance_mut(target)) };
        is_written.then_some(()).ok_or_else(cut_short)
    }

    pub fn read(&self, address: u64, buffer: &mut [u8]) -> io::Result<()> {
        let source = self.host_address(&(address..address + buffer.len() as u64));
        try_read(source, buffer).then_some(()).ok_or_else(cut_short)
    }

    /// Copies from `file` at `offset` to `range`. No guest or device may run yet.
    pub fn fill(&self, mut range: Range<u64>, file: &File, mut offset: u64) -> io::Result<()> {
        while !range.is_empty() {
            let start = std::ptr::with_exposed_provenance_mut(self.host_address(&range));
            // SAFETY: the range is within a writable mapping that the area borrows, and that nothing
            // else uses yet. Only the kernel touches the bytes.
            let room: &mut [MaybeUninit<u8>] = unsafe {
                std::slice::from_raw_parts_mut(start, (range.end - range.start) as usize)
            };
            match rustix::io::pread(file, room, offset)?.0.len() as u64 {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                len => {
                    range.start += len;
                    offset += len;
                }
            }
        }
        Ok(())
    }
}
