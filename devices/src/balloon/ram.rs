//! Releases pages of guest RAM to the host.
#![allow(unsafe_code)]

use std::ops::Range;

use ringlet_sys::{page_size, warn_limited};
use ringlet_virtqueue::Memory;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::mm::{Advice, madvise};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion, GuestRegionMmap};

/// How private pages are released. Pages of a shared file are always released at once.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Reclaim {
    /// At once, with `MADV_DONTNEED`.
    #[default]
    Eager,
    /// With `MADV_FREE`: when the host is short of memory, unless the guest has written to the
    /// pages again by then.
    Lazy,
}

/// What the guest expects to find in a page when it next uses it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ExpectedContents {
    Anything,
    Zeroes,
    /// A poison value other than zero, so the page can't be released.
    Poison,
}

/// Guest RAM only. pmem and DAX windows are left out, so a guest can't evict a mapped file's pages
/// through the balloon.
pub(crate) struct Ram {
    pub(crate) memory: Memory,
    pub(crate) reclaim: Reclaim,
}

impl Ram {
    pub(super) fn contains(&self, address: u64) -> bool {
        self.memory.mapping().address_in_range(GuestAddress(address))
    }

    /// The guest physical range of a buffer, if it is in RAM.
    pub(super) fn locate(&self, buffer: libc::iovec) -> Option<Range<u64>> {
        self.memory.mapping().iter().find_map(|region| {
            let offset = buffer.iov_base.addr().checked_sub(region.as_ptr().addr())? as u64;
            let start = (offset < region.len()).then(|| region.start_addr().0 + offset)?;
            Some(start..start + buffer.iov_len as u64)
        })
    }

    /// Releases the whole host pages in `ranges` and empties it, with one system call for each
    /// contiguous run. Pinned memory is not released.
    pub(crate) fn release(&self, ranges: &mut Vec<Range<u64>>, expected: ExpectedContents) {
        merge(ranges);
        for range in ranges.drain(..) {
            for region in self.memory.mapping().iter() {
                let base = region.start_addr().0;
                let start = range.start.saturating_sub(base).next_multiple_of(page_size());
                let end =
                    range.end.saturating_sub(base).min(region.len()) / page_size() * page_size();
                let release = || self.release_in(region, start, end - start, expected);
                if start < end
                    && let Some(Err(error)) = self.memory.unless_pinned(release)
                {
                    warn_limited!("can't give a guest's memory back to the host: {error}");
                }
            }
        }
    }

    fn release_in(
        &self,
        region: &GuestRegionMmap,
        offset: u64,
        len: u64,
        expected: ExpectedContents,
    ) -> rustix::io::Result<()> {
        // `madvise` would only unmap a file's pages from this process. Punching a hole frees them,
        // also in daemons that map the file.
        if let Some(file) = region.file_offset() {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            return fallocate(file.file(), hole, file.start() + offset, len);
        }
        let start = region.as_ptr().wrapping_add(offset as usize);
        let is_anonymous = self.memory.owner().detach(start.addr()..start.addr() + len as usize);
        let advice = match self.reclaim {
            _ if !is_anonymous && expected == ExpectedContents::Zeroes => return Ok(()),
            Reclaim::Lazy if is_anonymous => Advice::LinuxFree,
            _ => Advice::LinuxDontNeed,
        };
        // SAFETY: the range is within the region, to whose bytes no reference is ever formed.
        unsafe { madvise(start.cast(), len as usize, advice) }
    }
}

fn merge(ranges: &mut Vec<Range<u64>>) {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, run| {
        let touches = next.start <= run.end;
        if touches {
            run.end = run.end.max(next.end);
        }
        touches
    });
}

#[cfg(test)]
mod tests {
    #[test]
    fn neighbours_merge_in_any_order() {
        let mut ranges = vec![8..9, 2..4, 0..2, 6..8, 1..3, 6..7];
        super::merge(&mut ranges);
        assert_eq!(ranges, [0..4, 6..9]);
    }
}
