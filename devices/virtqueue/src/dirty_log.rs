//! The dirty log: which pages of guest memory have been written, for a live migration.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use vm_memory::{FileOffset, MmapRegion, VolatileMemory};

/// The bytes of guest memory that one bit stands for. vhost fixes this on every architecture.
const PAGE: u64 = 4096;
const WORD_BITS: u64 = u64::BITS as u64;

/// A bitmap with a bit for each page, from guest physical address 0. This is vhost's format, so daemons
/// and the host's kernel write to the same log.
pub struct DirtyLog(MmapRegion);

impl DirtyLog {
    /// The size in bytes of a log that covers the guest physical addresses below `end`.
    pub fn size_for(end: u64) -> u64 {
        end.div_ceil(PAGE * WORD_BITS) * size_of::<u64>() as u64
    }

    /// Maps the log that has `size` bytes at `offset` of `file`.
    pub fn map(file: File, offset: u64, size: u64) -> io::Result<Self> {
        // Touching a mapping beyond the end of its file would raise SIGBUS.
        if file.metadata()?.len().saturating_sub(offset) < size {
            return Err(io::Error::other("the dirty log is larger than its file"));
        }
        let size = (size as usize).next_multiple_of(size_of::<u64>());
        let region = MmapRegion::from_file(FileOffset::new(file, offset), size);
        region.map(Self).map_err(io::Error::other)
    }

    /// The mapping, for whoever else must write to the log.
    pub fn region(&self) -> &MmapRegion {
        &self.0
    }

    /// Each word of the log that has bits for `addresses`, with its first page and the mask of those bits.
    fn words(&self, addresses: Range<u64>) -> impl Iterator<Item = (u64, &AtomicU64, u64)> {
        let first = addresses.start / PAGE;
        let end = if addresses.is_empty() { 0 } else { addresses.end.div_ceil(PAGE) };
        (first / WORD_BITS..end.div_ceil(WORD_BITS)).map_while(move |index| {
            let word = self.0.get_atomic_ref(index as usize * size_of::<u64>()).ok()?;
            let page = index * WORD_BITS;
            let from_first = u64::MAX << first.saturating_sub(page);
            let below_end = u64::MAX >> (page + WORD_BITS).saturating_sub(end);
            Some((page, word, from_first & below_end))
        })
    }

    /// Marks pages as dirty, unless they lie beyond the log. Call this after the write: a reader that
    /// has missed the new data then finds the mark next time.
    pub fn mark(&self, addresses: Range<u64>) {
        for (_, word, mask) in self.words(addresses) {
            word.fetch_or(mask, Ordering::Release);
        }
    }

    /// Clears the marks in `addresses`, and returns the runs of pages that had them.
    pub fn take(&self, addresses: Range<u64>) -> Vec<Range<u64>> {
        let mut runs: Vec<Range<u64>> = Vec::new();
        for (page, word, mask) in self.words(addresses) {
            if word.load(Ordering::Relaxed) & mask == 0 {
                continue;
            }
            for run in runs_of(word.fetch_and(!mask, Ordering::Acquire) & mask, page * PAGE, PAGE) {
                match runs.last_mut() {
                    Some(last) if last.end == run.start => last.end = run.end,
                    _ => runs.push(run),
                }
            }
        }
        runs
    }

    /// Marks the pages of another bitmap, such as KVM's, whose first bit stands for `address`.
    pub fn merge(&self, address: u64, page_size: u64, bitmap: &[u64]) {
        for (index, &word) in (0..).zip(bitmap).filter(|(_, word)| **word != 0) {
            let first = address + index * WORD_BITS * page_size;
            runs_of(word, first, page_size).for_each(|run| self.mark(run));
        }
    }
}

/// The addresses of each run of set bits in a word whose first bit stands for `address`.
fn runs_of(mut word: u64, address: u64, page_size: u64) -> impl Iterator<Item = Range<u64>> {
    std::iter::from_fn(move || {
        let start = (word != 0).then(|| word.trailing_zeros())?;
        let end = start + (word >> start).trailing_ones();
        word &= u64::MAX.unbounded_shl(end);
        Some(address + u64::from(start) * page_size..address + u64::from(end) * page_size)
    })
}
