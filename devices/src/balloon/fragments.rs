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

    /// Removes and returns the deferred pages of one huge page.
    pub(super) fn pop(&mut self) -> Option<impl Iterator<Item = Range<u64>> + use<>> {
        let (start, words) = self.0.pop_first()?;
        let pages =
            (start..start + HUGE_PAGE_SIZE).step_by(PAGE as usize).filter(move |&address| {
                let (_, word, bit) = locate_bit(address);
                words[word] & bit != 0
            });
        Some(pages.map(|address| address..address + PAGE))
    }
}
