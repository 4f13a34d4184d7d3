//! Writes the pages that a snapshot needs.
//!
//! A diff is found by comparing with its parent. Unlike KVM's dirty log, that also sees what
//! devices and daemons wrote, and it costs a running VM nothing.

use std::io;
use std::ops::Range;

use rangemap::RangeSet;
use ringlet_state::snapshot::Pages;
use ringlet_sys::{HUGE_PAGE_SIZE, MIN_PAGE_SIZE, page_size};

use super::areas::{Area, overlap};
use super::chain::{Chain, MAX_MAPPINGS};
use super::file::{BATCH, Draft};

#[derive(Clone, Copy, PartialEq)]
enum PageStatus {
    /// All zeroes, as in a new VM.
    Absent,
    /// The same as in the parent.
    Unchanged,
    Changed,
}

struct Writer<'a> {
    draft: &'a mut Draft,
    parent: &'a Chain,
    pages: Pages,
    /// The addresses that the snapshot has pages for, itself or through its parent.
    present: RangeSet<u64>,
    /// A gap up to this long stays in the file as a hole, so that one mapping spans it.
    longest_gap: u64,
    /// Buffers for a batch of guest memory, and for the parent's version of it.
    now: Vec<u8>,
    before: Vec<u8>,
}

/// A full snapshot has an empty `parent`.
pub fn write(draft: &mut Draft, areas: &[Area], parent: &Chain) -> io::Result<Pages> {
    let size: u64 = areas.iter().map(|area| area.addresses.end - area.addresses.start).sum();
    let longest_gap =
        if parent.is_empty() { HUGE_PAGE_SIZE.max(size / MAX_MAPPINGS as u64) } else { 0 };
    let mut writer = Writer {
        draft,
        parent,
        pages: Pages::default(),
        present: RangeSet::new(),
        longest_gap,
        now: vec![0; BATCH as usize],
        before: vec![0; BATCH as usize],
    };
    for area in areas {
        for range in area.used()? {
            for start in range.clone().step_by(BATCH as usize) {
                writer.add(area, overlap(&(start..start + BATCH), &range))?;
            }
        }
    }
    let Writer { mut pages, present, .. } = writer;
    for range in parent.stored() {
        let gone = present
            .gaps(range)
            .map(|gap| [gap.start / MIN_PAGE_SIZE, (gap.end - gap.start) / MIN_PAGE_SIZE]);
        pages.cleared.extend(gone);
    }
    Ok(pages)
}

impl Writer<'_> {
    fn add(&mut self, area: &Area, range: Range<u64>) -> io::Result<()> {
        let len = (range.end - range.start) as usize;
        area.read(range.start, &mut self.now[..len])?;
        let known = self.parent.read(&range, &mut self.before[..len])?;
        // Only whole pages of the host can be mapped again.
        let page = page_size() as usize;
        let pairs = self.now[..len].chunks(page).zip(self.before.chunks(page));
        let is_known = |address| known.gaps(&(address..address + page_size())).next().is_none();
        let is_zeroes = |page: &[u8]| {
            page.as_chunks().0.iter().all(|part| *part == [0; MIN_PAGE_SIZE as usize])
        };
        let classify = |(address, (now, before)): (u64, (&[u8], &[u8]))| match now {
            _ if area.starts_empty() && is_zeroes(now) => PageStatus::Absent,
            _ if is_known(address) && now == before => PageStatus::Unchanged,
            _ => PageStatus::Changed,
        };
        let statuses: Vec<_> = range.clone().step_by(page).zip(pairs).map(classify).collect();
        let mut start = range.start;
        for run in statuses.chunk_by(PartialEq::eq) {
            let end = start + run.len() as u64 * page_size();
            if run[0] != PageStatus::Absent {
                self.present.insert(start..end);
            }
            if run[0] == PageStatus::Changed {
                self.store(start, (start - range.start) as usize..(end - range.start) as usize)?;
            }
            start = end;
        }
        Ok(())
    }

    fn store(&mut self, address: u64, in_buffer: Range<usize>) -> io::Result<()> {
        let bytes = &self.now[in_buffer];
        let last = self.pages.stored.last_mut();
        let gap = last.as_ref().map(|[start, len, _]| address - (start + len) * MIN_PAGE_SIZE);
        let hole = gap.filter(|&gap| gap <= self.longest_gap).unwrap_or(0);
        let offset = self.draft.append(hole, bytes)?;
        let count = bytes.len() as u64 / MIN_PAGE_SIZE;
        match last {
            Some([_, len, _]) if gap == Some(0) => *len += count,
            _ => self.pages.stored.push([address / MIN_PAGE_SIZE, count, offset / MIN_PAGE_SIZE]),
        }
        Ok(())
    }
}
