//! Writes the pages that a snapshot needs.
//!
//! A diff is found by comparing with its parent. That sees what devices and daemons wrote as well as
//! what the guest did, and costs a running VM nothing.

use std::io;
use std::ops::Range;

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};

use super::areas::{Area, overlap};
use super::chain::{Chain, MAX_MAPPINGS};
use super::file::{BATCH, Draft};
use crate::machine::HUGE_PAGE_SIZE;
use crate::protection::PAGE;

/// Which pages a file has. All numbers count pages.
#[derive(Default, Deserialize, Serialize)]
pub struct Pages {
    /// The guest's address, the length and the offset in the file, in ascending order.
    #[serde(with = "packed")]
    pub stored: Vec<[u64; 3]>,
    /// The address and length of what the parent has, and is now as in a new VM.
    #[serde(with = "packed")]
    pub cleared: Vec<[u64; 2]>,
}

/// Runs as one string of bytes, which is much faster to read than thousands of numbers.
mod packed {
    use serde::{Deserializer, Serializer, de};
    use zerocopy::{FromBytes, IntoBytes};

    pub fn serialize<S: Serializer, const N: usize>(
        runs: &[[u64; N]],
        to: S,
    ) -> Result<S::Ok, S::Error> {
        to.serialize_bytes(runs.as_bytes())
    }

    pub fn deserialize<'a, D: Deserializer<'a>, const N: usize>(
        from: D,
    ) -> Result<Vec<[u64; N]>, D::Error> {
        let bytes: Vec<u8> = serde_bytes::deserialize(from)?;
        let runs =
            bytes.chunks(size_of::<[u64; N]>()).map(|run| FromBytes::read_from_bytes(run).ok());
        runs.collect::<Option<_>>().ok_or_else(|| de::Error::custom("a run is cut short"))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Absent,
    Unchanged,
    Changed,
}

struct Writer<'a> {
    draft: &'a mut Draft,
    parent: &'a Chain,
    pages: Pages,
    /// What the snapshot has, by itself or through its parent.
    present: RangeSet<u64>,
    /// A gap up to this long stays in the file as a hole, so that one mapping spans it.
    longest_gap: u64,
    now: Vec<u8>,
    before: Vec<u8>,
}

/// A full snapshot has an empty `parent`.
pub fn write(draft: &mut Draft, areas: &[Area], parent: &Chain) -> io::Result<Pages> {
    let size: u64 = areas.iter().map(|it| it.addresses.end - it.addresses.start).sum();
    let longest_gap =
        if parent.is_empty() { HUGE_PAGE_SIZE.max(size / MAX_MAPPINGS as u64) } else { 0 };
    let (pages, present, [now, before]) = (Pages::default(), RangeSet::new(), [BATCH; 2]);
    let [now, before] = [now, before].map(|len| vec![0; len as usize]);
    let mut writer = Writer { draft, parent, pages, present, longest_gap, now, before };
    for area in areas {
        for range in area.used()? {
            for start in range.clone().step_by(BATCH as usize) {
                writer.add(area, overlap(&(start..start + BATCH), &range))?;
            }
        }
    }
    let Writer { mut pages, present, .. } = writer;
    for range in parent.stored() {
        let gone = present.gaps(range).map(|it| [it.start / PAGE, (it.end - it.start) / PAGE]);
        pages.cleared.extend(gone);
    }
    Ok(pages)
}

impl Writer<'_> {
    fn add(&mut self, area: &Area, range: Range<u64>) -> io::Result<()> {
        let len = (range.end - range.start) as usize;
        area.read(range.start, &mut self.now[..len])?;
        let known = self.parent.read(&range, &mut self.before[..len])?;
        let pairs = self.now[..len].chunks(PAGE as usize).zip(self.before.chunks(PAGE as usize));
        let judge = |(address, (now, before)): (u64, (&[u8], &[u8]))| match now {
            _ if area.starts_empty() && now == [0; PAGE as usize] => Verdict::Absent,
            _ if known.contains(&address) && now == before => Verdict::Unchanged,
            _ => Verdict::Changed,
        };
        let verdicts: Vec<_> = range.clone().step_by(PAGE as usize).zip(pairs).map(judge).collect();
        let mut start = range.start;
        for run in verdicts.chunk_by(PartialEq::eq) {
            let end = start + run.len() as u64 * PAGE;
            if run[0] != Verdict::Absent {
                self.present.insert(start..end);
            }
            if run[0] == Verdict::Changed {
                self.store(start, (start - range.start) as usize..(end - range.start) as usize)?;
            }
            start = end;
        }
        Ok(())
    }

    fn store(&mut self, address: u64, in_buffer: Range<usize>) -> io::Result<()> {
        let (bytes, last) = (&self.now[in_buffer], self.pages.stored.last_mut());
        let gap = last.as_ref().map(|[start, len, _]| address - (start + len) * PAGE);
        let hole = gap.filter(|&it| it <= self.longest_gap).unwrap_or(0);
        let (offset, count) = (self.draft.append(hole, bytes)?, bytes.len() as u64 / PAGE);
        match last {
            Some([_, len, _]) if gap == Some(0) => *len += count,
            _ => self.pages.stored.push([address / PAGE, count, offset / PAGE]),
        }
        Ok(())
    }
}
