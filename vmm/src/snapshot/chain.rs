//! The memory that a snapshot and its ancestors describe together.

use std::cmp::Reverse;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rangemap::RangeSet;

use super::areas::{Area, overlap};
use super::file::{FIRST_PAGE, Opened, damaged};
use super::pages::Pages;
use crate::machine::Overlay;
use crate::protection::PAGE;

/// A process has 65,530 mappings by default, and may hold several VMs. The rest is copied.
pub const MAX_MAPPINGS: usize = 4096;
/// No x86-64 address has more bits.
const MAX_PAGES: u64 = (1 << 52) / PAGE;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Source {
    layer: usize,
    /// The offset in the file less the guest's address, wrapping.
    shift: u64,
}

impl Source {
    fn offset(self, address: u64) -> u64 {
        address.wrapping_add(self.shift)
    }
}

/// What a later layer has cleared has no source.
type Piece = (Range<u64>, Option<Source>);

#[derive(Default)]
pub struct Chain {
    files: Vec<File>,
    /// In order, and apart. A tree would take a good part of a restore's time to build.
    pieces: Vec<Piece>,
}

fn clip<'a>(pieces: &'a [Piece], range: &'a Range<u64>) -> impl Iterator<Item = Piece> + 'a {
    let first = pieces.partition_point(|(piece, _)| piece.end <= range.start);
    let clipped = pieces[first..].iter().map(|(piece, source)| (overlap(piece, range), *source));
    clipped.take_while(|(piece, _)| !piece.is_empty())
}

fn bytes(page: u64, count: u64) -> io::Result<Range<u64>> {
    let is_sane = page < MAX_PAGES && (1..MAX_PAGES).contains(&count);
    is_sane
        .then(|| page * PAGE..(page + count) * PAGE)
        .ok_or_else(|| damaged("a run is impossible"))
}

impl Chain {
    /// Lays a snapshot over its parent.
    pub fn push(&mut self, opened: Opened, pages: &Pages) -> io::Result<()> {
        let mut layer = Vec::with_capacity(pages.stored.len() + pages.cleared.len());
        for &[page, count] in &pages.cleared {
            layer.push((bytes(page, count)?, None));
        }
        for &[page, count, offset] in &pages.stored {
            let (addresses, place) = (bytes(page, count)?, bytes(offset, count)?);
            if place.start < FIRST_PAGE || place.end > opened.end_of_pages {
                return Err(damaged("a run lies outside the pages"));
            }
            let shift = place.start.wrapping_sub(addresses.start);
            layer.push((addresses, Some(Source { layer: self.files.len(), shift })));
        }
        layer.sort_by_key(|(addresses, _)| addresses.start);
        let (below, mut end) = (std::mem::take(&mut self.pieces), 0);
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

    /// Reads the stored parts of `range` into their places in `buffer`, and returns them.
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

    /// The parts of RAM that are most worth mapping.
    pub fn overlays(&self, ram: impl Iterator<Item = Range<u64>>) -> Vec<Overlay<'_>> {
        let mut overlays = Vec::new();
        for region in ram {
            let pieces: Vec<_> = clip(&self.pieces, &region).collect();
            // Between neighbours with one source, that file has a hole.
            for group in pieces.chunk_by(|one, next| one.1 == next.1) {
                let (Range { start, .. }, Some(source)) = group[0] else { continue };
                overlays.push(Overlay {
                    data: group.iter().map(|(range, _)| range.clone()).collect(),
                    addresses: start..group[group.len() - 1].0.end,
                    file: &self.files[source.layer],
                    offset: source.offset(start),
                });
            }
        }
        overlays.sort_by_key(|it| Reverse(it.addresses.end - it.addresses.start));
        overlays.truncate(MAX_MAPPINGS);
        overlays
    }

    /// Copies all that the `overlays` leave out.
    pub fn fill(&self, areas: &[Area], overlays: &[Overlay]) -> io::Result<()> {
        let room: RangeSet<_> = areas.iter().map(|it| it.addresses.clone()).collect();
        if room.gaps(&(0..u64::MAX)).any(|gap| clip(&self.pieces, &gap).any(|it| it.1.is_some())) {
            let cause = "it has writes to pmem that this VM lacks; give that discard_writes=on";
            return Err(io::Error::other(cause));
        }
        let mapped: RangeSet<_> = overlays.iter().map(|it| it.addresses.clone()).collect();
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
