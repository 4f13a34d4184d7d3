//! The config of a disk.

use std::os::fd::OwnedFd;
use std::path::PathBuf;

use ringlet_devices::block::MAX_SERIAL_LEN;
use serde::{Deserialize, Serialize};

use super::check::{check_queues, check_vhost_user_keys};
use super::formats::ImageType;
use super::{Backend, Source};
use crate::error::{Result, invalid};

/// A raw disk image, a block device, or a disk that a vhost-user daemon serves.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename = "Disk", default = "Disk::defaults")]
#[must_use]
pub struct Disk {
    /// A raw image or a block device.
    #[serde(rename = "path")]
    pub(crate) path: Option<Source>,
    /// Refuse writes, so that many VMs can share the image.
    #[serde(rename = "readonly")]
    pub(crate) read_only: bool,
    /// Bypass the host's page cache.
    #[serde(rename = "direct")]
    pub(crate) direct: bool,
    /// Accept the image as raw even if it looks like another format.
    #[serde(rename = "image_type", with = "ImageType")]
    pub(crate) raw: bool,
    /// The serial number that the guest reads, of at most 20 bytes.
    #[serde(rename = "serial")]
    pub(crate) serial: Option<String>,
    /// The number of virtqueues, from 1 to 64.
    #[serde(rename = "num_queues")]
    pub(crate) queues: u16,
    /// Use a vhost-user daemon instead of a path.
    #[serde(rename = "vhost_user")]
    pub(crate) vhost_user: bool,
    /// The daemon's socket.
    #[serde(rename = "vhost_socket")]
    pub(crate) socket: Option<Source>,
    /// The device's name in the API. Ringlet chooses one by default.
    #[serde(rename = "id")]
    pub(crate) id: String,
    /// Whether the guest works on a temporary copy of the image in a snapshot, and not on the path.
    #[serde(rename = "_temporary")]
    #[cfg_attr(test, schemars(skip))]
    pub(crate) is_temporary: bool,
}

impl Disk {
    fn defaults() -> Self {
        Self {
            path: None,
            read_only: false,
            direct: false,
            raw: false,
            serial: None,
            queues: 1,
            vhost_user: false,
            socket: None,
            id: String::new(),
            is_temporary: false,
        }
    }

    /// A writable disk, which no other VM can use at the same time.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: Some(Source::from_path(path)), ..Self::defaults() }
    }

    /// Like [`new`](Self::new), for an open image. The image's lock belongs to the open file
    /// description, so give that to one VM only, and close all of its fds afterwards.
    pub fn from_fd(image: impl Into<OwnedFd>) -> Self {
        Self { path: Some(Source::from_fd(image)), ..Self::defaults() }
    }

    /// The disk of the vhost-user daemon at `socket`. The daemon decides everything but the number
    /// of queues.
    pub fn vhost_user(socket: impl Into<PathBuf>) -> Self {
        Self { vhost_user: true, socket: Some(Source::from_path(socket)), ..Self::defaults() }
    }

    /// Refuses writes, so that many VMs can share the image.
    pub fn read_only(self, read_only: bool) -> Self {
        Self { read_only, ..self }
    }

    /// Bypasses the host's page cache.
    pub fn direct(self, direct: bool) -> Self {
        Self { direct, ..self }
    }

    /// Accepts the image as raw even if it looks like qcow2, VHD or another format, which is
    /// otherwise refused.
    pub fn force_raw(self, raw: bool) -> Self {
        Self { raw, ..self }
    }

    /// The serial number that the guest reads, of at most 20 bytes.
    pub fn serial(self, serial: impl Into<String>) -> Self {
        let serial: String = serial.into();
        Self { serial: (!serial.is_empty()).then_some(serial), ..self }
    }

    /// The number of virtqueues, from 1 to 64. Linux uses at most one for each vCPU.
    pub fn queues(self, queues: u16) -> Self {
        Self { queues, ..self }
    }

    /// Fails unless the keys name exactly one backend.
    pub(crate) fn backend(&self) -> Result<Backend<'_>> {
        check_vhost_user_keys(self.vhost_user, &self.socket, &[("path", self.path.is_some())])?;
        Backend::either(&self.path, &self.socket)
    }

    pub(super) fn check(&self) -> Result<()> {
        self.backend()?;
        let serial = self.serial.as_deref().unwrap_or_default();
        if self.vhost_user && (self.read_only || self.direct || self.raw || !serial.is_empty()) {
            invalid!("a daemon decides how its disk is opened; give such options to the daemon");
        }
        if serial.len() > MAX_SERIAL_LEN {
            invalid!("a serial number has at most {MAX_SERIAL_LEN} bytes, unlike {serial:?}");
        }
        check_queues("a disk", self.queues.into())
    }
}
