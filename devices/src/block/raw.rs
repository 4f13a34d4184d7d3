//! The raw format, which is also how the other formats reach their image.

use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use ringlet_virtqueue::{Readable, Writable};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use super::format::{Extent, Format};
use crate::image::{Image, PAGE_SIZE};

/// The size of a bounce buffer.
const CHUNK: usize = 128 << 10;

#[derive(Clone)]
pub(super) struct Raw(pub Arc<Image>);

/// Runs `task` with a zeroed buffer that is aligned for direct I/O.
fn with_buffer<T>(len: usize, task: impl FnOnce(&mut [u8]) -> T) -> T {
    let mut buffer = vec![0u8; len + PAGE_SIZE as usize];
    let start = buffer.as_ptr().align_offset(PAGE_SIZE as usize);
    task(&mut buffer[start..][..len])
}

impl Raw {
    /// The offsets of the chunks that remain after `done` bytes of a transfer, starting at a block
    /// boundary.
    fn remaining_chunks(&self, done: usize, len: usize) -> impl Iterator<Item = usize> {
        let whole_blocks = done - done % self.0.block_size as usize;
        (if done == len { len } else { whole_blocks }..len).step_by(CHUNK)
    }

    /// Fills `buffer`, with zeroes past the image's end.
    fn read_padded(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let len = self.0.file.read_at(buffer, offset)?;
        if len < buffer.len() && offset + (len as u64) < self.0.size() {
            return Err(io::Error::other("the image has shrunk, or can't be read"));
        }
        buffer[len..].fill(0);
        Ok(())
    }

    /// Writes whole blocks.
    pub(super) fn write_bytes(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.changing(offset, bytes.len() as u64, || {
            if !self.0.options.direct {
                return self.0.file.write_all_at(bytes, offset);
            }
            with_buffer(bytes.len(), |buffer| {
                buffer.copy_from_slice(bytes);
                self.0.file.write_all_at(buffer, offset)
            })
        })
    }

    /// Marks the range as dirty for the fingerprint, even after a failure, which may have changed a
    /// part of it.
    fn changing<T>(&self, offset: u64, len: u64, change: impl FnOnce() -> T) -> T {
        let outcome = change();
        self.0.tracker.note_write(offset, len);
        outcome
    }

    /// Calls `fallocate`, and returns false if the host doesn't support that mode for this range.
    fn change_range(&self, change: FallocateFlags, offset: u64, len: u64) -> io::Result<bool> {
        let call = || fallocate(&self.0.file, change | FallocateFlags::KEEP_SIZE, offset, len);
        match self.changing(offset, len, call) {
            Ok(()) => Ok(true),
            Err(Errno::OPNOTSUPP | Errno::INVAL) => Ok(false),
            Err(errno) => Err(errno.into()),
        }
    }
}

impl Format for Raw {
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn locate(&self, offset: u64, _: usize, _: bool) -> Option<Extent> {
        Some(Extent { offset, _hold: None })
    }

    /// Reads straight into the guest's buffers, and then reads what is left through a bounce
    /// buffer. The second step reports the error behind a short count, and lets direct I/O work
    /// with misaligned guest buffers.
    fn read(&self, offset: u64, buffers: Writable) -> io::Result<()> {
        let done = buffers.read_at(&self.0.file, offset).unwrap_or(0);
        self.remaining_chunks(done, buffers.len()).try_for_each(|start| {
            let buffers = buffers.skip(start).limit(CHUNK);
            with_buffer(buffers.len(), |buffer| {
                self.read_padded(offset + start as u64, buffer)?;
                buffers.copy_from(buffer);
                Ok(())
            })
        })
    }

    fn read_bytes(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        if !self.0.options.direct {
            return self.read_padded(offset, bytes);
        }
        let block_size = self.0.block_size as usize;
        let before = offset as usize % block_size;
        with_buffer((before + bytes.len()).next_multiple_of(block_size), |buffer| {
            self.read_padded(offset - before as u64, buffer)?;
            bytes.copy_from_slice(&buffer[before..][..bytes.len()]);
            Ok(())
        })
    }

    fn write(&self, offset: u64, data: Readable) -> io::Result<()> {
        self.changing(offset, data.len() as u64, || {
            let done = data.write_at(&self.0.file, offset).unwrap_or(0);
            self.remaining_chunks(done, data.len()).try_for_each(|start| {
                with_buffer(CHUNK, |buffer| {
                    let len = data.skip(start).copy_to(buffer);
                    self.0.file.write_all_at(&buffer[..len], offset + start as u64)
                })
            })
        })
    }

    fn discard(&self, offset: u64, len: u64) -> io::Result<()> {
        self.change_range(FallocateFlags::PUNCH_HOLE, offset, len).map(drop)
    }

    fn zero(&self, offset: u64, len: u64, unmap: bool) -> io::Result<()> {
        if unmap && self.change_range(FallocateFlags::PUNCH_HOLE, offset, len)?
            || self.change_range(FallocateFlags::ZERO_RANGE, offset, len)?
        {
            return Ok(());
        }
        let zeroes = vec![0; CHUNK];
        (0..len).step_by(CHUNK).try_for_each(|start| {
            self.write_bytes(offset + start, &zeroes[..CHUNK.min((len - start) as usize)])
        })
    }

    fn grow(&self, size: u64) -> io::Result<()> {
        self.0.grow(size)
    }
}
