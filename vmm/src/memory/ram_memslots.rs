//! The memslots of RAM. Each page whose writes are trapped has a read-only one of its own.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use ringlet_sys::MIN_PAGE_SIZE;
use vm_memory::{GuestAddress, GuestMemoryBackend};

use super::memslots::{HostRange, MemslotId, Memslots};

/// A part of RAM that is one memslot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Segment {
    gpa: u64,
    size: u64,
    read_only: bool,
}

pub struct RamMemslots {
    memslots: Arc<Memslots>,
    /// Each growth is a range of its own, so that it leaves the other memslots alone.
    ranges: Vec<Range<u64>>,
    segments: BTreeMap<Segment, MemslotId>,
}

/// Splits a range of RAM around the `trapped` pages.
fn split(ram: Range<u64>, trapped: &BTreeSet<u64>) -> Vec<Segment> {
    let mut segments = Vec::new();
    let mut gpa = ram.start;
    for &page in trapped.range(ram.clone()) {
        segments.push(Segment { gpa, size: page - gpa, read_only: false });
        segments.push(Segment { gpa: page, size: MIN_PAGE_SIZE, read_only: true });
        gpa = page + MIN_PAGE_SIZE;
    }
    segments.push(Segment { gpa, size: ram.end - gpa, read_only: false });
    segments.retain(|segment| segment.size > 0);
    segments
}

impl RamMemslots {
    pub fn new(memslots: Arc<Memslots>) -> io::Result<Self> {
        let ranges = memslots.memory().usable_ranges().collect();
        let mut ram = Self { memslots, ranges, segments: BTreeMap::new() };
        ram.trap_writes(&BTreeSet::new())?;
        Ok(ram)
    }

    /// Gives the guest a further range of RAM. The vCPUs may run meanwhile.
    pub fn add(&mut self, range: Range<u64>) -> io::Result<()> {
        let segment = Segment { gpa: range.start, size: range.end - range.start, read_only: false };
        self.segments.insert(segment, self.create(segment)?);
        self.ranges.push(range);
        Ok(())
    }

    pub fn writable(&self) -> impl Iterator<Item = &MemslotId> {
        self.segments.iter().filter(|(segment, _)| !segment.read_only).map(|(_, id)| id)
    }

    /// No vCPU may run meanwhile, since KVM can split a memslot only by deleting it first.
    pub fn trap_writes(&mut self, pages: &BTreeSet<u64>) -> io::Result<()> {
        let ranges = self.ranges.iter().cloned();
        let wanted: BTreeSet<_> = ranges.flat_map(|range| split(range, pages)).collect();
        let existing: BTreeSet<_> = self.segments.keys().copied().collect();
        for segment in existing.difference(&wanted) {
            self.memslots.delete(&self.segments[segment])?;
            self.segments.remove(segment);
        }
        for &segment in wanted.difference(&existing) {
            self.segments.insert(segment, self.create(segment)?);
        }
        Ok(())
    }

    fn create(&self, Segment { gpa, size, read_only }: Segment) -> io::Result<MemslotId> {
        let host = self.memslots.memory().mapping().get_host_address(GuestAddress(gpa));
        let address = host.expect("each segment is in RAM").expose_provenance();
        // SAFETY: the segment lies within one range of RAM, which stays mapped while the VM exists.
        unsafe { self.memslots.create(gpa, HostRange { address, size, read_only }) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn segments_cover_a_range_once() {
        let trapped = [0, 1, 2, 5, 8, 9].map(|page| page * MIN_PAGE_SIZE).into();
        let in_pages = |Segment { gpa, size, read_only }| {
            (gpa / MIN_PAGE_SIZE, size / MIN_PAGE_SIZE, read_only)
        };
        let segments = split(MIN_PAGE_SIZE..9 * MIN_PAGE_SIZE, &trapped).into_iter().map(in_pages);
        let expected =
            [(1, 1, true), (2, 1, true), (3, 2, false), (5, 1, true), (6, 2, false), (8, 1, true)];
        assert_eq!(segments.collect::<Vec<_>>(), expected);
    }
}
