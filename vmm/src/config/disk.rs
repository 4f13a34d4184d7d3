//! The description of a disk.

use std::os::fd::OwnedFd;
use std::path::PathBuf;

use ringlet_devices::block::MAX_SERIAL_LEN;
use ringlet_devices::image::ImageOptions;

use super::Source;
use super::check::check_queues;
use crate::Result;
use crate::error::invalid;

/// A raw disk image, a block device, or a disk that a daemon serves.
#[derive(Clone, Debug)]
#[must_use]
pub struct Disk {
    pub(crate) id: String,
    /// The image, or the daemon's socket.
    pub(crate) path: Source,
    pub(crate) vhost_user: bool,
    pub(crate) image: ImageOptions,
    pub(crate) serial: String,
    pub(crate) queues: u16,
}

impl Disk {
    /// A writable disk, which no other VM can use at the same time.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        let (id, image, serial) = Default::default();
        Self { id, path: Source::at(path), vhost_user: false, image, serial, queues: 1 }
    }

    /// The same for an image that is open. Its lock belongs to the open file, so keep that to one
    /// VM, and close all copies of it afterwards.
    pub fn from_fd(image: impl Into<OwnedFd>) -> Self {
        Self { path: Source::of(image), ..Self::new("") }
    }

    /// The disk of the vhost-user daemon at `socket`, which decides all but the number of queues.
    pub fn vhost_user(socket: impl Into<PathBuf>) -> Self {
        Self { vhost_user: true, ..Self::new(socket) }
    }

    /// Many VMs can share a read-only disk.
    pub fn read_only(mut self, read_only: bool) -> Self {
        self.image.read_only = read_only;
        self
    }

    /// Bypasses the host's page cache.
    pub fn direct(mut self, direct: bool) -> Self {
        self.image.direct = direct;
        self
    }

    /// Takes the image as raw even if it looks like a qcow2, VHD or other such file, which is otherwise refused.
    pub fn force_raw(mut self, raw: bool) -> Self {
        self.image.raw = raw;
        self
    }

    /// The serial number that the guest reads, of at most 20 bytes.
    pub fn serial(self, serial: impl Into<String>) -> Self {
        Self { serial: serial.into(), ..self }
    }

    /// The number of queues, from 1 to 64. Linux uses at most one for each vCPU.
    pub fn queues(self, queues: u16) -> Self {
        Self { queues, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let ImageOptions { read_only, direct, raw } = self.image;
        if self.vhost_user && (read_only || direct || raw || !self.serial.is_empty()) {
            invalid!("a daemon decides how its disk is opened; give such options to the daemon");
        }
        if self.serial.len() > MAX_SERIAL_LEN {
            invalid!(
                "a serial number has at most {MAX_SERIAL_LEN} bytes, unlike {:?}",
                self.serial
            );
        }
        check_queues("a disk", self.queues.into())
    }
}
