//! The file that a file system is written to, block by block.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};

use crate::error::fail;
use crate::limits::MAX_BYTES;

/// DAX needs a block to be a page.
pub const BLOCK: u64 = 4096;

pub struct Output<'a> {
    writer: BufWriter<&'a File>,
    position: u64,
}

impl<'a> Output<'a> {
    /// Leaves the first block for the superblock.
    pub fn new(file: &'a File) -> io::Result<Self> {
        let mut output = Self { writer: BufWriter::with_capacity(1 << 20, file), position: 0 };
        output.skip_to(BLOCK)?;
        Ok(output)
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// Moves to a new block, with room for `size` bytes, and returns its number.
    pub fn begin(&mut self, size: u64) -> io::Result<u32> {
        let start = self.position.next_multiple_of(BLOCK);
        if start.saturating_add(size) > MAX_BYTES {
            fail!("the image's files are larger than the limit of {} GiB", MAX_BYTES >> 30);
        }
        self.skip_to(start)?;
        Ok((start / BLOCK) as u32)
    }

    /// Moves forward over zeroes. A long run of them becomes a hole.
    pub fn skip_to(&mut self, position: u64) -> io::Result<()> {
        match [0; BLOCK as usize].get(..(position - self.position) as usize) {
            Some(zeroes) => self.writer.write_all(zeroes)?,
            None => _ = self.writer.seek(SeekFrom::Start(position))?,
        }
        self.position = position;
        Ok(())
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.position += bytes.len() as u64;
        self.writer.write_all(bytes)
    }

    pub fn copy(&mut self, reader: &mut impl Read, len: u64) -> io::Result<()> {
        if io::copy(&mut reader.take(len), &mut self.writer)? < len {
            fail!("it is cut short");
        }
        self.position += len;
        Ok(())
    }

    /// Frees the `unused` bytes, and writes the first block.
    pub fn finish(
        mut self,
        first_block: &[u8],
        unused: impl Iterator<Item = Range<u64>>,
    ) -> io::Result<()> {
        self.writer.flush()?;
        let file = self.writer.get_ref();
        for range in unused {
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            // On a file system without holes, the blocks merely take room.
            let _ = fallocate(file, flags, range.start, range.end - range.start);
        }
        file.set_len(self.position.next_multiple_of(BLOCK))?;
        file.write_all_at(first_block, 0)
    }
}
