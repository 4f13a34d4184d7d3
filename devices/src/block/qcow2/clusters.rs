//! The image as a row of clusters, and the L2 entries that point into it.

use std::io;
use std::ops::Range;

use zerocopy::big_endian::U64;
use zerocopy::{FromZeros, IntoBytes};

use super::damaged;
use crate::block::format::Format;
use crate::block::raw::Raw;
use crate::image::SECTOR_SIZE;

/// In an L1 or L2 entry: no snapshot shares the cluster, so it may be written in place.
pub const EXCLUSIVE: u64 = 1 << 63;
const COMPRESSED: u64 = 1 << 62;
pub const READS_AS_ZEROES: u64 = 1;
const OFFSET_MASK: u64 = 0x00ff_ffff_ffff_fe00;
/// QEMU's limit on the L1 table, which also does for the refcount table.
pub const MAX_TABLE_LEN: u64 = 4 << 20;

/// A table's entries, as the image has them.
pub type Table = Vec<U64>;

/// What a cluster of the disk reads as.
#[derive(Clone, Debug)]
pub enum Contents {
    /// That of the backing file, or else zeroes.
    Unallocated,
    /// Zeroes. The image may have a cluster ready at this offset.
    Zeroes(Option<u64>),
    Data {
        offset: u64,
        is_exclusive: bool,
    },
    /// These bytes of the image, which may end in padding.
    Compressed(Range<u64>),
}

#[derive(Clone)]
pub struct Clusters {
    pub file: Raw,
    pub bits: u32,
}

impl Clusters {
    /// A cluster's size in bytes.
    #[inline]
    pub fn size(&self) -> u64 {
        1 << self.bits
    }

    /// How many entries of a table fit in a cluster.
    #[inline]
    pub fn table_len(&self) -> usize {
        self.size() as usize / size_of::<u64>()
    }

    /// The indices of the clusters that these bytes touch.
    pub fn touched_by(&self, bytes: Range<u64>) -> Range<u64> {
        bytes.start >> self.bits..bytes.end.div_ceil(self.size())
    }

    /// The offset in a table's entry, unless that is 0.
    #[inline]
    pub fn offset_in(&self, entry: u64) -> io::Result<Option<u64>> {
        match entry & OFFSET_MASK {
            0 => Ok(None),
            offset if offset.is_multiple_of(self.size()) => Ok(Some(offset)),
            _ => Err(damaged("a table points into the middle of a cluster")),
        }
    }

    #[inline]
    pub fn decode(&self, l2_entry: u64) -> io::Result<Contents> {
        if l2_entry & COMPRESSED != 0 {
            let offset_bits = 70 - self.bits;
            let start = l2_entry & ((1 << offset_bits) - 1);
            let sectors = ((l2_entry & (COMPRESSED - 1)) >> offset_bits) + 1;
            let sector = u64::from(SECTOR_SIZE);
            return Ok(Contents::Compressed(start..(start / sector + sectors) * sector));
        }
        Ok(match self.offset_in(l2_entry)? {
            offset if l2_entry & READS_AS_ZEROES != 0 => Contents::Zeroes(offset),
            Some(offset) => Contents::Data { offset, is_exclusive: l2_entry & EXCLUSIVE != 0 },
            None => Contents::Unallocated,
        })
    }

    /// The indices of the clusters to which `contents` holds a reference.
    pub fn held_by(&self, contents: &Contents) -> Range<u64> {
        match *contents {
            Contents::Unallocated | Contents::Zeroes(None) => 0..0,
            Contents::Zeroes(Some(offset)) | Contents::Data { offset, .. } => {
                self.touched_by(offset..offset + 1)
            }
            Contents::Compressed(ref bytes) => self.touched_by(bytes.clone()),
        }
    }

    /// Fails unless a cluster of the image begins at `offset`.
    pub fn check(&self, offset: u64) -> io::Result<()> {
        if offset == 0 || !offset.is_multiple_of(self.size()) || offset >= self.file.size() {
            return Err(damaged("it is cut short, or a table points outside it"));
        }
        Ok(())
    }

    pub fn read_table(&self, offset: u64, len: u64) -> io::Result<Table> {
        if len > MAX_TABLE_LEN {
            return Err(damaged("a table is too large"));
        }
        let mut table = vec![U64::new_zeroed(); len as usize];
        if len > 0 {
            self.check(offset)?;
            self.file.read_bytes(offset, table.as_mut_bytes())?;
        }
        Ok(table)
    }

    /// Writes `bytes`, and zeroes up to the end of their last cluster.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let size = self.size() as usize;
        if bytes.len().is_multiple_of(size) {
            return self.file.write_bytes(offset, bytes);
        }
        let mut padded = bytes.to_vec();
        padded.resize(bytes.len().next_multiple_of(size), 0);
        self.file.write_bytes(offset, &padded)
    }
}
