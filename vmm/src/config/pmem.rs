//! The config of persistent memory.

use std::os::fd::OwnedFd;
use std::path::PathBuf;

use ringlet_devices::pmem::{ALIGNMENT, Writes};
use serde::{Deserialize, Serialize};

use super::Source;
use super::formats::{ImageType, Size};
use crate::error::{Result, invalid};

/// An image that is mapped into the guest, so that its files bypass the guest's page cache.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename = "Pmem")]
#[must_use]
pub struct Pmem {
    /// A raw image.
    #[serde(rename = "file")]
    pub(crate) path: Source,
    /// The bytes that the guest sees, a multiple of 2 MiB. By default the image's, rounded up.
    #[serde(rename = "size", default, with = "Size")]
    pub(crate) size: Option<u64>,
    /// Keep the guest's writes in memory until the VM ends.
    #[serde(rename = "discard_writes", default)]
    pub(crate) discard_writes: bool,
    /// Ignore the guest's writes. Ringlet's own.
    #[serde(rename = "readonly", default)]
    pub(crate) read_only: bool,
    /// Accept the image as raw even if it looks like another format.
    #[serde(rename = "image_type", default, with = "ImageType")]
    pub(crate) raw: bool,
    /// The device's name in the API. Ringlet chooses one by default.
    #[serde(rename = "id", default)]
    pub(crate) id: String,
    /// Whether the guest works on a temporary copy of the image in a snapshot, and not on the path.
    #[serde(rename = "_temporary", default)]
    #[cfg_attr(test, schemars(skip))]
    pub(crate) is_temporary: bool,
}

impl Pmem {
    /// A writable image, which no other VM can use at the same time. Its holes are allocated at the
    /// start, and its length must be a multiple of 2 MiB.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self {
            path: Source::from_path(path),
            size: None,
            discard_writes: false,
            read_only: false,
            raw: false,
            id: String::new(),
            is_temporary: false,
        }
    }

    /// Like [`new`](Self::new), for an open image. See [`Disk::from_fd`](crate::Disk::from_fd) for
    /// its lock.
    pub fn from_fd(image: impl Into<OwnedFd>) -> Self {
        Self { path: Source::from_fd(image), ..Self::new("") }
    }

    /// The size that the guest sees, a multiple of 2 MiB. The default is the image's, rounded up.
    pub fn size(self, bytes: u64) -> Self {
        Self { size: Some(bytes), ..self }
    }

    /// Ignores the guest's writes, so that many VMs can share the image. The guest isn't told, and
    /// must mount the device read-only.
    pub fn read_only(self, read_only: bool) -> Self {
        Self { read_only, ..self }
    }

    /// Keeps the guest's writes in memory until the VM ends, so that many VMs can share the image.
    pub fn discard_writes(self, discard_writes: bool) -> Self {
        Self { discard_writes, ..self }
    }

    /// Accepts the image as raw even if it looks like qcow2, VHD or another format, which is
    /// otherwise refused.
    pub fn force_raw(self, raw: bool) -> Self {
        Self { raw, ..self }
    }

    pub(crate) fn writes(&self) -> Writes {
        match (self.read_only, self.discard_writes) {
            (true, _) => Writes::Refused,
            (false, true) => Writes::Discarded,
            (false, false) => Writes::Kept,
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.read_only && self.discard_writes {
            invalid!("read-only pmem has no writes to discard; choose one");
        }
        if let Some(size) = self.size
            && (size == 0 || !size.is_multiple_of(ALIGNMENT))
        {
            let next = 2 * size.div_ceil(ALIGNMENT).max(1);
            invalid!("pmem comes in multiples of 2 MiB, unlike {size} bytes; {next}M would do");
        }
        Ok(())
    }
}
