//! Gives pages of a guest's RAM back to the host.
#![allow(unsafe_code)]

use std::ops::Range;

use ringlet_sys::warn_limited;
use ringlet_virtqueue::Memory;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::mm::{Advice, madvise};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion, GuestRegionMmap};

use super::PAGE;

/// How private pages go back. Those of a shared file always go at once.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Reclaim {
    /// At once.
    #[default]
    Eager,
    /// When the host runs short, unless the guest has written to them again by then.
    Lazy,
}

/// What the guest expects to find in a page when it next uses it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Afterwards {
    Anything,
    Zeroes,
    /// Another value, so the page can't be released.
    Poison,
}

/// Knows nothing of mapped files, so a guest can't use it to evict their pages.
pub(super) struct Ram {
    pub(super) memory: Memory,
    pub(super) reclaim: Reclaim,
}

impl Ram {
    pub(super) fn contains(&self, address: u64) -> bool {
        self.memory.mapping().address_in_range(GuestAddress(address))
    }

    /// The guest's addresses of a buffer, if it is in RAM.
    pub(super) fn locate(&self, buffer: libc::iovec) -> Option<Range<u64>> {
        self.memory.mapping().iter().find_map(|region| {
            let offset = buffer.iov_base.addr().checked_sub(region.as_ptr().addr())? as u64;
            let start = (offset < region.len()).then(|| region.start_addr().0 + offset)?;
            Some(start..start + buffer.iov_len as u64)
        })
    }

    /// Releases the whole pages in `ranges`, with one call for each run of neighbours. Pinned
    /// memory stays as it is.
    pub(super) fn release(&self, ranges: &mut Vec<Range<u64>>, afterwards: Afterwards) {
        merge(ranges);
        for range in ranges.drain(..) {
            for region in self.memory.mapping().iter() {
                let base = region.start_addr().0;
                let start = range.start.saturating_sub(base).next_multiple_of(PAGE);
                let end = range.end.saturating_sub(base).min(region.len()) / PAGE * PAGE;
                let release = || self.release_in(region, start, end - start, afterwards);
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
        afterwards: Afterwards,
    ) -> rustix::io::Result<()> {
        // Advice would only unmap a file's pages here. A hole frees them in daemons too.
        if let Some(file) = region.file_offset() {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            return fallocate(file.file(), hole, file.start() + offset, len);
        }
        let start = region.as_ptr().wrapping_add(offset as usize);
        let is_anonymous = self.memory.owner().detach(start.addr()..start.addr() + len as usize);
        let advice = match self.reclaim {
            _ if !is_anonymous && afterwards == Afterwards::Zeroes => return Ok(()),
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
