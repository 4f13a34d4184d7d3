//! The config of a disk.

use std::os::fd::OwnedFd;
use std::path::PathBuf;

use ringlet_devices::block::{DiskFormat, MAX_SERIAL_LEN, QUEUE_SIZE};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::check::{check_queue_size, check_queues, check_vhost_user_keys};
use super::formats::{describe_format, parse_scalar};
use super::{Backend, RateLimit, Source};
use crate::error::{Result, invalid};

/// The format that an image is said to have.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ImageFormat {
    Raw,
    Qcow2,
}

/// Which bytes of an image its lock covers.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(inline))]
pub(crate) enum LockGranularity {
    #[serde(rename = "Full")]
    Full,
    #[serde(rename = "ByteRange")]
    ByteRange,
}

/// A raw or qcow2 image, a block device, or a disk that a vhost-user daemon serves.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename = "Disk", default = "Disk::defaults")]
#[must_use]
pub struct Disk {
    /// An image or a block device.
    #[serde(rename = "path")]
    pub(crate) path: Option<Source>,
    /// Refuse writes, so that many VMs can share the image.
    #[serde(rename = "readonly")]
    pub(crate) read_only: bool,
    /// Bypass the host's page cache.
    #[serde(rename = "direct")]
    pub(crate) direct: bool,
    /// By default qcow2 if the name ends in .qcow2, and else raw unless it looks like another format.
    #[serde(rename = "image_type", with = "ImageType")]
    pub(crate) format: Option<ImageFormat>,
    /// Let a qcow2 image name other files of the host as its backing files.
    #[serde(rename = "backing_files")]
    pub(crate) backing_files: bool,
    /// Lock the whole file, or only the bytes that it has.
    #[serde(rename = "lock_granularity")]
    pub(crate) lock_granularity: LockGranularity,
    /// The serial number that the guest reads, of at most 20 bytes. By default, one from the inode.
    #[serde(rename = "serial")]
    pub(crate) serial: Option<String>,
    /// The number of virtqueues, from 1 to 64.
    #[serde(rename = "num_queues")]
    pub(crate) queues: u16,
    /// The size of each virtqueue: a power of two from 32 to 1024.
    #[serde(rename = "queue_size")]
    pub(crate) queue_size: u16,
    /// A limit on reads and writes together.
    #[serde(rename = "rate_limiter_config")]
    pub(crate) rate_limit: Option<RateLimit>,
    /// The id of a group whose limit the disk shares, instead of having its own.
    #[serde(rename = "rate_limit_group")]
    pub(crate) rate_limit_group: Option<String>,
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
    /// Whether the disk was hotplugged for good, as one function of a PCI device.
    #[serde(rename = "_permanent")]
    #[cfg_attr(test, schemars(skip))]
    pub(crate) is_permanent: bool,
}

impl Disk {
    fn defaults() -> Self {
        Self {
            path: None,
            read_only: false,
            direct: false,
            format: None,
            backing_files: false,
            lock_granularity: LockGranularity::Full,
            queue_size: QUEUE_SIZE,
            rate_limit: None,
            rate_limit_group: None,
            serial: None,
            queues: 1,
            vhost_user: false,
            socket: None,
            id: String::new(),
            is_temporary: false,
            is_permanent: false,
        }
    }

    /// A writable disk, which no other VM can use at the same time. The image is qcow2 if its name
    /// ends in `.qcow2`, and otherwise raw.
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
        Self { format: raw.then_some(ImageFormat::Raw), ..self }
    }

    /// Takes the image as qcow2, whatever its name.
    pub fn qcow2(self) -> Self {
        Self { format: Some(ImageFormat::Qcow2), ..self }
    }

    /// Opens the backing files that a qcow2 image names. An image from a stranger can name any file.
    pub fn backing_files(self, follow: bool) -> Self {
        Self { backing_files: follow, ..self }
    }

    /// The size of each virtqueue: a power of two from 32 to 1024, by default 256.
    pub fn queue_size(self, size: u16) -> Self {
        Self { queue_size: size, ..self }
    }

    /// Limits reads and writes together.
    pub fn rate_limit(self, limit: RateLimit) -> Self {
        Self { rate_limit: Some(limit), ..self }
    }

    /// Shares the limit of a [group](crate::VmBuilder::rate_limit_group) with its other disks.
    pub fn rate_limit_group(self, id: impl Into<String>) -> Self {
        Self { rate_limit_group: Some(id.into()), ..self }
    }

    /// Decides the format of a disk that no guest has used yet.
    pub(crate) fn choose_format(&mut self) {
        if self.path.as_deref().is_some_and(DiskFormat::is_named_qcow2) {
            self.format.get_or_insert(ImageFormat::Qcow2);
        }
    }

    /// The serial number that the guest reads, of at most 20 bytes. The default comes from the
    /// image's device and inode numbers.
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
        let is_opened_here = self.read_only || self.direct || self.backing_files;
        if self.vhost_user && (is_opened_here || self.format.is_some() || !serial.is_empty()) {
            invalid!("a daemon decides how its disk is opened; give such options to the daemon");
        }
        if serial.len() > MAX_SERIAL_LEN {
            invalid!("a serial number has at most {MAX_SERIAL_LEN} bytes, unlike {serial:?}");
        }
        check_queue_size(self.queue_size)?;
        check_queues("a disk", self.queues.into())
    }
}

/// An optional [`ImageFormat`], in any letter case.
struct ImageType;
describe_format!(ImageType, "raw|qcow2", { "type": "string", "enum": ["Raw", "Qcow2"] });

impl ImageType {
    fn serialize<S: Serializer>(format: &Option<ImageFormat>, out: S) -> Result<S::Ok, S::Error> {
        let name = format.map(|format| match format {
            ImageFormat::Raw => "Raw",
            ImageFormat::Qcow2 => "Qcow2",
        });
        name.serialize(out)
    }

    fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Option<ImageFormat>, D::Error> {
        parse_scalar(input, |text| match &*text.to_ascii_lowercase() {
            "raw" => Ok(Some(ImageFormat::Raw)),
            "qcow2" => Ok(Some(ImageFormat::Qcow2)),
            _ => Err("only raw and qcow2 are supported; `qemu-img convert` makes either".into()),
        })
    }
}
