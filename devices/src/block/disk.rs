//! Executes requests with blocking system calls.

use std::io;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use parking_lot::Mutex;
use ringlet_virtqueue::{Readable, Writable};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use super::request::{Operation, Request, read_buffers, write_data};
use super::{FlushHistory, MAX_SERIAL_LEN};
use crate::image::{Image, PAGE_SIZE};

/// The size of a bounce buffer.
const CHUNK: usize = 128 << 10;

pub(super) struct Disk {
    pub(super) image: Image,
    serial: [u8; MAX_SERIAL_LEN],
    /// Once a flush has failed, all later ones must fail: Linux reports a writeback error only
    /// once, and drops the data. The lock also serializes flushes, since only one of two concurrent
    /// flushes would get the error.
    flush_failed: Mutex<bool>,
    on_failed_flush: Option<Box<dyn Fn() + Send + Sync>>,
    pub(super) on_full: OnceLock<Box<dyn Fn(io::Error) + Send + Sync>>,
}

/// Runs `task` with a zeroed bounce buffer that is aligned for direct I/O.
fn with_buffer<T>(task: impl FnOnce(&mut [u8]) -> T) -> T {
    let mut buffer = vec![0u8; CHUNK + PAGE_SIZE as usize];
    let start = buffer.as_ptr().align_offset(PAGE_SIZE as usize);
    task(&mut buffer[start..][..CHUNK])
}

impl Disk {
    pub(super) fn new(
        image: Image,
        serial: [u8; MAX_SERIAL_LEN],
        history: Option<FlushHistory>,
    ) -> Self {
        let (has_failed, on_failed_flush) = match history {
            Some(FlushHistory { has_failed, on_failure }) => (has_failed, Some(on_failure)),
            None => (false, None),
        };
        Self {
            image,
            serial,
            flush_failed: Mutex::new(has_failed),
            on_failed_flush,
            on_full: OnceLock::new(),
        }
    }

    pub(super) fn execute(&self, request: &Request, write_through: bool) -> io::Result<()> {
        let Request { chain, operation, .. } = request;
        match *operation {
            Operation::Read { offset } => return self.read(offset, read_buffers(chain)),
            Operation::Flush => return self.flush(),
            Operation::Serial => {
                read_buffers(chain).copy_from(&self.serial);
                return Ok(());
            }
            Operation::Write { offset } => self.write(offset, write_data(chain))?,
            // A discard is only a hint.
            Operation::Discard { offset, len } => {
                self.change_range(FallocateFlags::PUNCH_HOLE, offset, len)?;
            }
            Operation::Zero { offset, len, unmap } => self.zero(offset, len, unmap)?,
        }
        if write_through { self.flush() } else { Ok(()) }
    }

    /// Reads straight into the guest's buffers, and then reads what is left through a bounce
    /// buffer. The second step reports the error behind a short count, and lets direct I/O work
    /// with misaligned guest buffers.
    fn read(&self, offset: u64, buffers: Writable) -> io::Result<()> {
        let done = buffers.read_at(&self.image.file, offset).unwrap_or(0);
        for start in self.remaining_chunks(done, buffers.len()) {
            let buffers = buffers.skip(start).limit(CHUNK);
            let offset = offset + start as u64;
            with_buffer(|buffer| {
                // If the image ends within its last block, the rest of that block reads as zeroes.
                let len = self.image.file.read_at(&mut buffer[..buffers.len()], offset)?;
                if len < buffers.len() && offset + (len as u64) < self.image.len {
                    return Err(io::Error::other("the image has shrunk, or can't be read"));
                }
                buffers.copy_from(buffer);
                Ok(())
            })?;
        }
        Ok(())
    }

    fn write(&self, offset: u64, data: Readable) -> io::Result<()> {
        let done = data.write_at(&self.image.file, offset).unwrap_or(0);
        self.remaining_chunks(done, data.len()).try_for_each(|start| {
            with_buffer(|buffer| {
                let len = data.skip(start).copy_to(buffer);
                self.image.file.write_all_at(&buffer[..len], offset + start as u64)
            })
        })
    }

    /// The offsets of the chunks that remain after `done` bytes of a transfer, starting at a block
    /// boundary.
    fn remaining_chunks(&self, done: usize, len: usize) -> impl Iterator<Item = usize> {
        let whole_blocks = done - done % self.image.block_size as usize;
        (if done == len { len } else { whole_blocks }..len).step_by(CHUNK)
    }

    fn zero(&self, offset: u64, len: u64, unmap: bool) -> io::Result<()> {
        if unmap && self.change_range(FallocateFlags::PUNCH_HOLE, offset, len)?
            || self.change_range(FallocateFlags::ZERO_RANGE, offset, len)?
        {
            return Ok(());
        }
        with_buffer(|zeroes| {
            (0..len).step_by(CHUNK).try_for_each(|start| {
                let zeroes = &zeroes[..CHUNK.min((len - start) as usize)];
                self.image.file.write_all_at(zeroes, offset + start)
            })
        })
    }

    /// Calls `fallocate`, and returns false if the host doesn't support that mode for this range.
    fn change_range(&self, change: FallocateFlags, offset: u64, len: u64) -> io::Result<bool> {
        match fallocate(&self.image.file, change | FallocateFlags::KEEP_SIZE, offset, len) {
            Ok(()) => Ok(true),
            Err(Errno::OPNOTSUPP | Errno::INVAL) => Ok(false),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Call this before the guest learns that a request has failed.
    pub(super) fn report_if_full(&self, error: &io::Error) {
        if let Some(errno @ (Errno::NOSPC | Errno::DQUOT | Errno::FBIG)) =
            Errno::from_io_error(error)
            && let Some(report) = self.on_full.get()
        {
            report(errno.into());
        }
    }

    pub(super) fn flush(&self) -> io::Result<()> {
        let mut failed = self.flush_failed.lock();
        if *failed {
            return Err(io::Error::other("an earlier flush lost data"));
        }
        if self.image.options.read_only || self.image.is_temporary() {
            return Ok(());
        }
        let outcome = self.image.file.sync_data();
        *failed = outcome.is_err();
        if *failed && let Some(record) = &self.on_failed_flush {
            record();
        }
        outcome
    }

    /// Marks a finished request's range as dirty, for the fingerprint. Call this after a failure
    /// too, which may have written part of the range.
    #[inline]
    pub(super) fn mark_dirty(&self, request: &Request) {
        let (offset, len) = match request.operation {
            Operation::Write { offset } => (offset, write_data(&request.chain).len() as u64),
            Operation::Discard { offset, len } | Operation::Zero { offset, len, .. } => {
                (offset, len)
            }
            Operation::Read { .. } | Operation::Flush | Operation::Serial => return,
        };
        self.image.tracker.note_write(offset, len);
    }
}
