//! Inflated 4 KiB pages whose release is deferred until their whole huge page is inflated.
//!
//! Linux inflates the balloon by 1 MiB at a time. Releasing each batch at once would split every
//! huge page on the host, even those that the next batch completes.

use std::collections::BTreeMap;
use std::ops::Range;

use ringlet_sys::HUGE_PAGE_SIZE;

use super::PAGE;
const WORDS: usize = (HUGE_PAGE_SIZE / PAGE / 64) as usize;

/// A bitmap of the deferred pages in each huge page, by the huge page's guest address.
#[derive(Default)]
pub(super) struct Fragments(BTreeMap<u64, [u64; WORDS]>);

/// The address of a page's huge page, and the page's word and bit in the bitmap.
fn locate_bit(address: u64) -> (u64, usize, u64) {
    let index = address % HUGE_PAGE_SIZE / PAGE;
    (address - address % HUGE_PAGE_SIZE, index as usize / 64, 1 << (index % 64))
}

impl Fragments {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds a page. If that completes a huge page, removes the huge page and returns its range.
    pub(super) fn insert(&mut self, address: u64) -> Option<Range<u64>> {
        let (start, word, bit) = locate_bit(address);
        let words = self.0.entry(start).or_default();
        words[word] |= bit;
        (*words == [u64::MAX; WORDS]).then(|| {
            self.0.remove(&start);
            start..start + HUGE_PAGE_SIZE
        })
    }

    pub(super) fn remove(&mut self, address: u64) {
        let (start, word, bit) = locate_bit(address);
        self.0.entry(start).and_modify(|words| words[word] &= !bit);
    }

    /// Removes the pages that make up whole pages of `host_page` bytes, and passes each huge page's share
    /// to `release`. The others may be completed later.
    pub(super) fn take_whole(
        &mut self,
        host_page: u64,
        mut release: impl FnMut(&mut Vec<Range<u64>>),
    ) {
        let ones = u64::MAX >> (64 - host_page / PAGE);
        let mut ranges = Vec::new();
        self.0.retain(|&start, words| {
            for address in (start..start + HUGE_PAGE_SIZE).step_by(host_page as usize) {
                let (_, word, first_bit) = locate_bit(address);
                let bits = ones * first_bit;
                if words[word] & bits == bits {
                    words[word] &= !bits;
                    ranges.push(address..address + host_page);
                }
            }
            release(&mut ranges);
            ranges.clear();
            *words != [0; WORDS]
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_host_page_is_released_with_its_last_part() {
        const HOST_PAGE: u64 = 16 * PAGE;
        let mut fragments = Fragments::default();
        let mut inflate = |pages: Range<u64>| {
            pages.for_each(|page| assert_eq!(fragments.insert(page * PAGE), None));
            let mut released = Vec::new();
            fragments.take_whole(HOST_PAGE, |ranges| released.append(ranges));
            Vec::from_iter(released.iter().map(|range| (range.start / PAGE, range.end / PAGE)))
        };
        assert_eq!(inflate(1..47), [(16, 32)]);
        assert_eq!(inflate(47..49), [(32, 48)]);
        assert_eq!(inflate(0..1), [(0, 16)]);
    }
}
