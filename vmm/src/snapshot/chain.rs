//! Guest memory as a snapshot and its ancestors describe it together.

use std::cmp::Reverse;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rangemap::RangeSet;
use ringlet_state::snapshot::Pages;
use ringlet_sys::{MIN_PAGE_SIZE, page_size};

use super::areas::{Area, overlap};
use super::file::{FIRST_PAGE, Opened, damaged};
use crate::arch::MAX_ADDRESS_BITS;
use crate::memory::Overlay;

/// A process may have 65,530 mappings by default, and may hold several VMs. Runs beyond this many
/// are copied instead of mapped.
pub const MAX_MAPPINGS: usize = 4096;
const MAX_PAGES: u64 = (1 << MAX_ADDRESS_BITS) / MIN_PAGE_SIZE;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Source {
    layer: usize,
    /// The file offset minus the guest physical address, wrapping.
    shift: u64,
}

impl Source {
    fn offset(self, address: u64) -> u64 {
        address.wrapping_add(self.shift)
    }
}

/// Guest physical addresses and where their contents are. A piece that a diff has cleared has no source.
type Piece = (Range<u64>, Option<Source>);

#[derive(Default)]
pub struct Chain {
    files: Vec<File>,
    /// Sorted and disjoint. Building a tree would take a good part of a restore's time.
    pieces: Vec<Piece>,
}

/// The parts of `pieces` that lie in `range`.
fn clip<'a>(pieces: &'a [Piece], range: &'a Range<u64>) -> impl Iterator<Item = Piece> + 'a {
    let first = pieces.partition_point(|(piece, _)| piece.end <= range.start);
    let clipped = pieces[first..].iter().map(|(piece, source)| (overlap(piece, range), *source));
    clipped.take_while(|(piece, _)| !piece.is_empty())
}

/// Converts a run of pages to bytes.
fn bytes(page: u64, count: u64) -> io::Result<Range<u64>> {
    let is_sane = page < MAX_PAGES && (1..MAX_PAGES).contains(&count);
    is_sane
        .then(|| page * MIN_PAGE_SIZE..(page + count) * MIN_PAGE_SIZE)
        .ok_or_else(|| damaged("a run is impossible"))
}

impl Chain {
    /// The file of the snapshot itself, and not of an ancestor.
    pub fn own_file(&self) -> &File {
        self.files.last().expect("an open snapshot has a file")
    }

    /// Lays a snapshot over its parent.
    pub fn push(&mut self, opened: Opened, pages: &Pages) -> io::Result<()> {
        let mut layer = Vec::with_capacity(pages.stored.len() + pages.cleared.len());
        for &[page, count] in &pages.cleared {
            layer.push((bytes(page, count)?, None));
        }
        for &[page, count, offset] in &pages.stored {
            let addresses = bytes(page, count)?;
            let in_file = bytes(offset, count)?;
            if in_file.start < FIRST_PAGE || in_file.end > opened.end_of_pages {
                return Err(damaged("a run lies outside the pages"));
            }
            let shift = in_file.start.wrapping_sub(addresses.start);
            layer.push((addresses, Some(Source { layer: self.files.len(), shift })));
        }
        layer.sort_by_key(|(addresses, _)| addresses.start);
        let below = std::mem::take(&mut self.pieces);
        let mut end = 0;
        for piece in layer {
            if piece.0.start < end {
                return Err(damaged("two runs overlap"));
            }
            self.pieces.extend(clip(&below, &(end..piece.0.start)));
            end = piece.0.end;
            self.pieces.push(piece);
        }
        self.pieces.extend(clip(&below, &(end..u64::MAX)));
        self.files.push(opened.file);
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    pub fn stored(&self) -> impl Iterator<Item = &Range<u64>> {
        self.pieces.iter().filter_map(|(range, source)| source.and(Some(range)))
    }

    /// Reads the stored parts of `range` into their places in `buffer`, and returns their addresses.
    pub fn read(&self, range: &Range<u64>, buffer: &mut [u8]) -> io::Result<RangeSet<u64>> {
        let mut known = RangeSet::new();
        for (piece, source) in clip(&self.pieces, range) {
            let Some(source) = source else { continue };
            let room = (piece.start - range.start) as usize..(piece.end - range.start) as usize;
            self.files[source.layer]
                .read_exact_at(&mut buffer[room], source.offset(piece.start))?;
            known.insert(piece);
        }
        Ok(known)
    }

    /// The largest parts of `ram` that can each be one mapping of a file.
    pub fn overlays(&self, ram: impl Iterator<Item = Range<u64>>) -> Vec<Overlay<'_>> {
        let mut overlays = Vec::new();
        for region in ram {
            let pieces: Vec<_> = clip(&self.pieces, &region).collect();
            // Neighbours with the same source have a hole between them in the file, so one mapping
            // covers them.
            for group in pieces.chunk_by(|one, next| one.1 == next.1) {
                let (Range { start, .. }, Some(source)) = group[0] else { continue };
                // A host with smaller pages may have saved what this one can only copy.
                let bits = group
                    .iter()
                    .fold(source.shift, |bits, (range, _)| bits | range.start | range.end);
                if !bits.is_multiple_of(page_size()) {
                    continue;
                }
                overlays.push(Overlay {
                    data: group.iter().map(|(range, _)| range.clone()).collect(),
                    addresses: start..group[group.len() - 1].0.end,
                    file: &self.files[source.layer],
                    offset: source.offset(start),
                });
            }
        }
        overlays.sort_by_key(|overlay| Reverse(overlay.addresses.end - overlay.addresses.start));
        overlays.truncate(MAX_MAPPINGS);
        overlays
    }

    /// Copies all that the `overlays` leave out.
    pub fn fill(&self, areas: &[Area], overlays: &[Overlay]) -> io::Result<()> {
        let room: RangeSet<_> = areas.iter().map(|area| area.addresses.clone()).collect();
        if room
            .gaps(&(0..u64::MAX))
            .any(|gap| clip(&self.pieces, &gap).any(|(_, source)| source.is_some()))
        {
            let cause = "it has writes to pmem that this VM lacks; give that discard_writes=on";
            return Err(io::Error::other(cause));
        }
        let mapped: RangeSet<_> =
            overlays.iter().map(|overlay| overlay.addresses.clone()).collect();
        for area in areas {
            for rest in mapped.gaps(&area.addresses) {
                for (piece, source) in clip(&self.pieces, &rest) {
                    let Some(source) = source else { continue };
                    let offset = source.offset(piece.start);
                    area.fill(piece, &self.files[source.layer], offset)?;
                }
            }
        }
        Ok(())
    }
}
