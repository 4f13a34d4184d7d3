//! Reads and writes on the worker's own thread, for as long as they don't block.
//!
//! A request that the page cache can serve is a copy. io_uring would hand many of those to a kernel
//! thread, which costs more than the copy: every write on ext4, and everything on tmpfs.

use std::io;
use std::time::{Duration, Instant};

use super::disk::Disk;
use super::format::Extent;
use super::request::{Operation, Request, read_buffers, write_data};

/// A call that takes longer than this, plus a nanosecond for each byte, has waited for storage.
const SLOW_CALL: Duration = Duration::from_micros(250);
/// After a slow call, none is risked for this many times as long, up to the limit.
const BACKOFF_FACTOR: u32 = 20;
const MAX_BACKOFF: Duration = Duration::from_secs(10);

pub(super) struct Inline {
    /// Whether the file system can refuse a read that would block. The first read finds out.
    has_nowait_reads: Option<bool>,
    /// No call that might block is made before this time.
    backoff_end: Instant,
}

impl Inline {
    pub(super) fn new() -> Self {
        Self { has_nowait_reads: None, backoff_end: Instant::now() }
    }

    /// Takes a read or a write, and returns whether it is complete. Otherwise another engine must do all of it, and
    /// report any error.
    #[inline]
    pub(super) fn execute(&mut self, request: &Request, disk: &Disk, is_in_batch: bool) -> bool {
        let file = &disk.image.file;
        match (request.operation, &request.extent) {
            _ if disk.image.options.direct => false,
            // io_uring serves these without a thread too, and takes one system call for the batch.
            (Operation::Read { .. }, Some(_))
                if is_in_batch && self.has_nowait_reads == Some(true) =>
            {
                false
            }
            (Operation::Read { .. }, &Some(Extent { offset, .. })) => {
                let buffers = read_buffers(&request.chain);
                if self.has_nowait_reads != Some(false) {
                    let result = buffers.read_cached_at(file, offset);
                    let is_unsupported = result
                        .as_ref()
                        .is_err_and(|error| error.kind() == io::ErrorKind::Unsupported);
                    self.has_nowait_reads = Some(!is_unsupported);
                    if !is_unsupported {
                        return result.is_ok_and(|len| len == buffers.len());
                    }
                }
                self.unless_slow(buffers.len(), || buffers.read_at(file, offset))
            }
            (_, &Some(Extent { offset, .. })) => {
                let data = write_data(&request.chain);
                self.unless_slow(data.len(), || data.write_at(file, offset))
            }
            (_, None) => {
                let len = request.chain.readable().len() + request.chain.writable().len();
                self.unless_slow(len, || disk.execute(request, false).map(|()| len))
            }
        }
    }

    /// Transfers `len` bytes with `call`, which may block, unless a recent call did.
    #[inline]
    fn unless_slow(&mut self, len: usize, call: impl FnOnce() -> io::Result<usize>) -> bool {
        let start = Instant::now();
        if start < self.backoff_end {
            return false;
        }
        let result = call();
        let time = start.elapsed();
        if time > SLOW_CALL + Duration::from_nanos(len as u64) {
            self.backoff_end = start + time + MAX_BACKOFF.min(time * BACKOFF_FACTOR);
        }
        result.is_ok_and(|done| done == len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_call_is_the_last_for_a_while() {
        let mut inline = Inline::new();
        let slow = || {
            std::thread::sleep(MAX_BACKOFF / BACKOFF_FACTOR);
            Ok(512)
        };
        assert!(inline.unless_slow(512, slow));
        assert!(!inline.unless_slow(512, || unreachable!()));
        inline.backoff_end = Instant::now();
        assert!(!inline.unless_slow(512, || Ok(511)), "a short transfer is not complete");
    }
}
