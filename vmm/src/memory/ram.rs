//! Allocates guest RAM in this process. This needs no KVM.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use rangemap::RangeSet;
use ringlet_sys::{HUGE_PAGE_SIZE, MIN_PAGE_SIZE, page_size};
use ringlet_virtqueue::{Memory, Owner};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{
    Advice, MapFlags, MprotectFlags, ProtFlags, madvise, mmap, mmap_anonymous, mprotect,
};
use vm_memory::mmap::MmapRegionBuilder;
use vm_memory::{
    FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion,
    GuestRegionMmap, MmapRegion,
};

use crate::arch::layout;
use crate::config::{HugePages, MemoryConfig};
use crate::error::{Error, Result};

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const PRIVATE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE).union(MapFlags::FIXED);
/// A guest's balloon can detach pages from their snapshot. Each time may add two mappings to the
/// process, so there must be a limit.
const MAX_DETACHMENTS: u32 = 4096;

/// A part of a snapshot file that is mapped copy-on-write over a part of one RAM range.
pub struct Overlay<'a> {
    pub addresses: Range<u64>,
    /// The guest addresses for which the file has data, and not a hole.
    pub data: Vec<Range<u64>>,
    pub file: &'a File,
    pub offset: u64,
}

/// The host address range that all of guest RAM lies in.
struct Reservation {
    region: MmapRegion,
    advice: Advice,
    overlaid: Mutex<Overlaid>,
}

#[derive(Default)]
struct Overlaid {
    /// The host addresses that still map a snapshot file.
    mapped: RangeSet<usize>,
    /// The host addresses for which the snapshot had data.
    data: Vec<Range<usize>>,
    detachments: u32,
}

impl Reservation {
    /// KVM maps a huge page only where the guest's and the host's address are both aligned.
    fn base(&self) -> *mut u8 {
        self.region.as_ptr().map_addr(|address| address.next_multiple_of(HUGE_PAGE_SIZE as usize))
    }

    fn pointer(&self, addresses: &Range<usize>) -> *mut c_void {
        let start = self.region.as_ptr();
        assert!(
            start.addr() <= addresses.start && addresses.end <= start.addr() + self.region.size()
        );
        start.with_addr(addresses.start).cast()
    }

    fn advise(&self, addresses: &Range<usize>) {
        // SAFETY: this advice changes no contents. A host without THP refuses it, harmlessly.
        let _ = unsafe { madvise(self.pointer(addresses), addresses.len(), self.advice) };
    }

    fn overlay(&self, Overlay { addresses, data, file, offset }: &Overlay) -> io::Result<()> {
        let to_host = |range: &Range<u64>| {
            let start = self.base().addr() + layout::offset_in_ram(range.start) as usize;
            start..start + (range.end - range.start) as usize
        };
        let addresses = to_host(addresses);
        let mut overlaid = self.overlaid.lock();
        // SAFETY: this replaces a part of the reservation, which nothing uses yet.
        unsafe { mmap(self.pointer(&addresses), addresses.len(), ACCESS, PRIVATE, file, *offset) }?;
        overlaid.mapped.insert(addresses);
        overlaid.data.extend(data.iter().map(to_host));
        Ok(())
    }
}

impl Owner for Reservation {
    fn detach(&self, addresses: Range<usize>) -> bool {
        let mut overlaid = self.overlaid.lock();
        if !overlaid.mapped.overlaps(&addresses) {
            return true;
        }
        let start = self.pointer(&addresses);
        // SAFETY: this replaces guest memory, to which no reference is ever formed, in one step.
        let replace = || unsafe { mmap_anonymous(start, addresses.len(), ACCESS, PRIVATE) };
        if overlaid.detachments == MAX_DETACHMENTS || replace().is_err() {
            return false;
        }
        self.advise(&addresses);
        overlaid.detachments += 1;
        overlaid.mapped.remove(addresses);
        true
    }

    fn inherited(&self) -> Vec<Range<usize>> {
        let overlaid = self.overlaid.lock();
        overlaid.mapped.intersection(&overlaid.data.iter().cloned().collect()).collect()
    }
}

/// With larger base pages, a transparent huge page has 32 or 512 MiB, which one byte would make resident.
fn has_suitable_huge_pages() -> bool {
    page_size() == MIN_PAGE_SIZE
}

/// Maps guest RAM. `overlays` must be empty for RAM [in a memfd](MemoryConfig::is_file_backed).
pub fn allocate(config: &MemoryConfig, overlays: &[Overlay]) -> Result<Memory> {
    map(config, overlays, None).map_err(|source| match config.huge_pages() {
        HugePages::Reserved if source.kind() != io::ErrorKind::FileTooLarge => {
            Error::HugePages { pages: config.size / HUGE_PAGE_SIZE, source }
        }
        _ => Error::Memory { bytes: config.size, source },
    })
}

/// Maps the guest RAM that another process has in a memfd.
pub fn adopt(config: &MemoryConfig, memfd: File) -> io::Result<Memory> {
    map(config, &[], Some(memfd))
}

fn map(config: &MemoryConfig, overlays: &[Overlay], memfd: Option<File>) -> io::Result<Memory> {
    let hotplug_region = config.hotplug_region();
    let size =
        hotplug_region.as_ref().map_or(config.size, |region| layout::offset_in_ram(region.end));
    let size = size as usize;
    // The host accounts only for what is accessible, and most of virtio-mem's region never will be.
    let access = if hotplug_region.is_some() { ProtFlags::empty() } else { ACCESS };
    let accounting = if config.reserve { 0 } else { libc::MAP_NORESERVE };
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | accounting;
    let region =
        MmapRegion::build(None, size + HUGE_PAGE_SIZE as usize, access.bits() as i32, flags);
    let reservation = Reservation {
        region: region.map_err(io::Error::other)?,
        advice: match config.huge_pages() {
            HugePages::Off => Advice::LinuxNoHugepage,
            HugePages::Transparent if !has_suitable_huge_pages() => Advice::LinuxNoHugepage,
            HugePages::Transparent | HugePages::Reserved => Advice::LinuxHugepage,
        },
        overlaid: Mutex::default(),
    };
    let base = reservation.base();

    let reserved = config.huge_pages() == HugePages::Reserved;
    let file = match memfd {
        Some(file) if file.metadata()?.len() != size as u64 => {
            return Err(io::Error::other("its memory has the wrong size"));
        }
        Some(file) => Some(Arc::new(file)),
        None => config.is_file_backed().then(|| create_memfd(size as u64, reserved)).transpose()?,
    };
    if let Some(file) = &file {
        // SAFETY: this replaces a part of the reservation, which nothing uses yet.
        unsafe { mmap(base.cast(), size, access, MapFlags::SHARED | MapFlags::FIXED, file, 0) }?;
    }
    reservation.advise(&(base.addr()..base.addr() + size));
    for overlay in overlays {
        reservation.overlay(overlay)?;
    }

    let regions = layout::ram(config.size).chain(hotplug_region).map(|range| {
        let offset = layout::offset_in_ram(range.start);
        let mut builder = MmapRegionBuilder::new((range.end - range.start) as usize);
        if let Some(file) = &file {
            builder = builder.with_file_offset(FileOffset::from_arc(file.clone(), offset));
        }
        // SAFETY: the ranges lie within `size`, and the `Memory` below owns the reservation.
        let region = unsafe { builder.with_raw_mmap_pointer(base.add(offset as usize)) }.build();
        let region = region.expect("the pointer is aligned");
        GuestRegionMmap::new(region, GuestAddress(range.start)).expect("the size was checked")
    });
    let mapping = GuestMemoryMmap::from_regions(regions.collect()).map_err(io::Error::other)?;
    let memory = Memory::with_owner(mapping, reservation);
    if let Some(end) = config.usable_end() {
        config.usable_ranges().try_for_each(|range| make_accessible(&memory, &range))?;
        memory.set_usable_end(end);
    }
    for (is_wanted, advice, len) in [
        (config.mergeable, Advice::LinuxMergeable, size),
        (config.prefault, Advice::LinuxPopulateWrite, config.size as usize),
    ] {
        if is_wanted {
            // SAFETY: the range is the start of the reservation, and this advice changes no contents.
            unsafe { madvise(base.cast(), len, advice) }?;
        }
    }
    Ok(memory)
}

/// Lets this process read and write a part of one region of RAM.
pub(super) fn make_accessible(memory: &Memory, addresses: &Range<u64>) -> io::Result<()> {
    let len = (addresses.end - addresses.start) as usize;
    let part = memory.mapping().get_slice(GuestAddress(addresses.start), len);
    let start = part.map_err(io::Error::other)?.ptr_guard_mut().as_ptr().cast();
    // SAFETY: this only allows more, in guest memory.
    Ok(unsafe { mprotect(start, len, MprotectFlags::READ | MprotectFlags::WRITE) }?)
}

/// Lets the host use transparent huge pages wherever that wastes little: in each 2 MiB of RAM that is
/// untouched, or mostly touched.
pub fn allow_huge_pages(memory: &Memory) -> io::Result<()> {
    const HUGE: usize = HUGE_PAGE_SIZE as usize;
    if !has_suitable_huge_pages() {
        return Ok(());
    }
    let mut states = vec![0; HUGE / page_size() as usize];
    for region in memory.mapping().iter() {
        if region.start_addr().0 >= memory.usable_end() {
            // SAFETY: this advice changes no contents. A host without THP refuses it, harmlessly.
            let _ =
                unsafe { madvise(region.as_ptr().cast(), region.size(), Advice::LinuxHugepage) };
            continue;
        }
        for index in 0..region.size() / HUGE {
            let start = region.as_ptr().wrapping_add(index * HUGE).cast();
            // SAFETY: the range is mapped, and `states` has a byte for each of its pages.
            if unsafe { libc::mincore(start, HUGE, states.as_mut_ptr()) } != 0 {
                return Err(io::Error::last_os_error());
            }
            let touched = states.iter().filter(|&state| state & 1 != 0).count();
            if touched == 0 || touched >= states.len() * 7 / 8 {
                // SAFETY: this advice changes no contents. A host without THP refuses it, harmlessly.
                let _ = unsafe { madvise(start, HUGE, Advice::LinuxHugepage) };
            }
        }
    }
    Ok(())
}

fn create_memfd(size: u64, huge: bool) -> io::Result<Arc<File>> {
    let pages = if huge { MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB } else { MemfdFlags::empty() };
    let file = File::from(memfd_create("ringlet-ram", MemfdFlags::CLOEXEC | pages)?);
    file.set_len(size)?;
    Ok(Arc::new(file))
}
