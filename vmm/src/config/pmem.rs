//! The description of persistent memory.

use std::os::fd::OwnedFd;
use std::path::PathBuf;

use ringlet_devices::pmem::{ALIGNMENT, Writes};

use super::Source;
use crate::Result;
use crate::error::invalid;

/// An image that is mapped into the guest, which can then use its files without caching them.
#[derive(Clone, Debug)]
#[must_use]
pub struct Pmem {
    pub(crate) id: String,
    pub(crate) path: Source,
    pub(crate) size: Option<u64>,
    pub(crate) raw: bool,
    pub(super) read_only: bool,
    pub(super) discard_writes: bool,
}

impl Pmem {
    /// A writable image, which no other VM can use at the same time. Its holes are allocated at the
    /// start, and its length must be a multiple of 2 MiB.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        let (id, size, raw, read_only, discard_writes) = Default::default();
        Self { id, path: Source::at(path), size, raw, read_only, discard_writes }
    }

    /// The same for an image that is open, as with [`Disk::from_fd`](crate::Disk::from_fd).
    pub fn from_fd(image: impl Into<OwnedFd>) -> Self {
        Self { path: Source::of(image), ..Self::new("") }
    }

    /// The size that the guest sees, a multiple of 2 MiB. By default it is the image's, rounded up.
    pub fn size(self, bytes: u64) -> Self {
        Self { size: Some(bytes), ..self }
    }

    /// Ignores the guest's writes, so that many VMs can share the image. The guest can't tell, and
    /// must mount it read-only.
    pub fn read_only(self, read_only: bool) -> Self {
        Self { read_only, ..self }
    }

    /// Keeps the guest's writes in memory until the VM ends, so that many VMs can share the image.
    pub fn discard_writes(self, discard_writes: bool) -> Self {
        Self { discard_writes, ..self }
    }

    /// Takes the image as raw even if it looks like a qcow2, VHD or other such file, which is otherwise refused.
    pub fn force_raw(self, raw: bool) -> Self {
        Self { raw, ..self }
    }

    pub(crate) fn writes(&self) -> Writes {
        match (self.read_only, self.discard_writes) {
            (true, _) => Writes::Refused,
            (_, true) => Writes::Discarded,
            _ => Writes::Kept,
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.read_only && self.discard_writes {
            invalid!("read-only pmem has no writes to discard; choose one");
        }
        if let Some(size) = self.size.filter(|&it| it == 0 || !it.is_multiple_of(ALIGNMENT)) {
            let next = 2 * size.div_ceil(ALIGNMENT).max(1);
            invalid!("pmem comes in multiples of 2 MiB, unlike {size} bytes; {next}M would do");
        }
        Ok(())
    }
}
