//! Executes requests with blocking system calls.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustix::io::Errno;

use super::format::Format;
use super::request::{Operation, Request, read_buffers, write_data};
use super::{FlushHistory, MAX_SERIAL_LEN};
use crate::image::{Image, SECTOR_SIZE};
use crate::runtime::Notify;

/// What a [`Block`](super::Block) serves.
pub struct Disk {
    pub(super) image: Arc<Image>,
    pub(super) format: Box<dyn Format>,
    sectors: AtomicU64,
    /// Tells the driver that the disk has grown.
    pub(super) notify: Mutex<Option<Notify>>,
    serial: [u8; MAX_SERIAL_LEN],
    /// Once a flush has failed, all later ones must fail: Linux reports a writeback error only
    /// once, and drops the data. The lock also serializes flushes, since only one of two concurrent
    /// flushes would get the error.
    flush_failed: Mutex<bool>,
    on_failed_flush: Option<Box<dyn Fn() + Send + Sync>>,
    pub(super) on_full: OnceLock<Box<dyn Fn(io::Error) + Send + Sync>>,
}

/// The sectors of a disk of `size` bytes, rounded up to whole blocks.
fn sectors_of(size: u64, image: &Image) -> u64 {
    size.next_multiple_of(image.block_size.into()) / u64::from(SECTOR_SIZE)
}

impl Disk {
    pub(super) fn new(
        image: Arc<Image>,
        format: Box<dyn Format>,
        serial: [u8; MAX_SERIAL_LEN],
        history: Option<FlushHistory>,
    ) -> Self {
        let (has_failed, on_failed_flush) = match history {
            Some(FlushHistory { has_failed, on_failure }) => (has_failed, Some(on_failure)),
            None => (false, None),
        };
        Self {
            sectors: sectors_of(format.size(), &image).into(),
            image,
            format,
            notify: Mutex::default(),
            serial,
            flush_failed: Mutex::new(has_failed),
            on_failed_flush,
            on_full: OnceLock::new(),
        }
    }

    #[inline]
    pub(super) fn sectors(&self) -> u64 {
        self.sectors.load(Relaxed)
    }

    /// Grows the disk to `size` bytes, and tells the driver. Calls must not overlap.
    pub fn resize(&self, size: u64) -> io::Result<()> {
        let refuse = |why: String| Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        let block_size = u64::from(self.image.block_size);
        let old_size = self.format.size();
        if self.image.options.read_only {
            return refuse("it is read-only".into());
        } else if size < old_size {
            return refuse(format!("it has {old_size} bytes, and shrinking it would lose data"));
        } else if !size.is_multiple_of(block_size) {
            return refuse(format!("its size must be a multiple of {block_size} bytes"));
        }
        self.format.grow(size)?;
        self.flush()?;
        self.sectors.store(sectors_of(size, &self.image), Relaxed);
        if let Some(notify) = &*self.notify.lock() {
            notify();
        }
        Ok(())
    }

    pub(super) fn execute(&self, request: &Request, write_through: bool) -> io::Result<()> {
        let Request { chain, operation, .. } = request;
        match *operation {
            Operation::Read { offset } => return self.format.read(offset, read_buffers(chain)),
            Operation::Flush => return self.flush(),
            Operation::Serial => {
                read_buffers(chain).copy_from(&self.serial);
                return Ok(());
            }
            Operation::Write { offset } => self.format.write(offset, write_data(chain))?,
            Operation::Discard { offset, len } => self.format.discard(offset, len)?,
            Operation::Zero { offset, len, unmap } => self.format.zero(offset, len, unmap)?,
        }
        if write_through || self.format.needs_flush() { self.flush() } else { Ok(()) }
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

    /// Makes all completed writes durable.
    pub fn flush(&self) -> io::Result<()> {
        let mut failed = self.flush_failed.lock();
        if *failed {
            return Err(io::Error::other("an earlier flush lost data"));
        }
        if self.image.options.read_only || self.image.is_released() {
            return Ok(());
        }
        self.format.flush(&mut || {
            if self.image.is_temporary() {
                return Ok(());
            }
            let outcome = self.image.file.sync_data();
            *failed = outcome.is_err();
            if *failed && let Some(record) = &self.on_failed_flush {
                record();
            }
            outcome
        })
    }

    pub(super) fn release(&self) -> io::Result<()> {
        self.flush()?;
        self.image.release()
    }

    pub(super) fn acquire(&self) -> io::Result<()> {
        self.image.acquire(|| {
            self.format.reload()?;
            self.sectors.store(sectors_of(self.format.size(), &self.image), Relaxed);
            Ok(())
        })
    }

    /// Marks the range that an engine has written as dirty, for the fingerprint.
    #[inline]
    pub(super) fn mark_dirty(&self, request: &Request) {
        if let (Operation::Write { .. }, Some(extent)) = (request.operation, &request.extent) {
            self.image.tracker.note_write(extent.offset, write_data(&request.chain).len() as u64);
        }
    }
}

/// As with a raw image, a VM that is stopped keeps the writes that its guest had yet to flush.
impl Drop for Disk {
    fn drop(&mut self) {
        if self.format.has_unsaved_changes()
            && !self.image.is_temporary()
            && let Err(error) = self.flush()
        {
            let path = self.image.path.display();
            tracing::warn!("the writes to {path} since its last flush are lost: {error}");
        }
    }
}
