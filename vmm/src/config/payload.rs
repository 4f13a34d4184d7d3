//! What the guest boots.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::formats::AnyPath;
use super::{Source, Transport, VmConfig};
use crate::error::{Result, invalid};

/// What the guest boots.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename = "Payload", default)]
pub(crate) struct PayloadConfig {
    /// A vmlinux or bzImage.
    #[serde(rename = "kernel")]
    pub kernel: Option<Source>,
    /// The initial RAM file system.
    #[serde(rename = "initramfs")]
    pub initramfs: Option<Source>,
    /// The kernel's command line.
    #[serde(rename = "cmdline")]
    pub command_line: String,
    /// Instead of a kernel, firmware with a PVH entry point that boots a disk, such as CLOUDHV.fd.
    #[serde(rename = "firmware")]
    pub firmware: Option<Source>,
    /// Whether the machine has the devices that firmware needs. Firmware may also come as the kernel.
    #[serde(rename = "_is_firmware")]
    #[cfg_attr(test, schemars(skip))]
    pub is_firmware: bool,
}

impl VmConfig {
    pub(super) fn check_payload(&self) -> Result<()> {
        let PayloadConfig { kernel, initramfs, command_line, firmware, .. } = &self.payload;
        if firmware.is_none() {
            return Ok(());
        }
        if kernel.is_some() || initramfs.is_some() || !command_line.is_empty() || self.has_agent() {
            invalid!(
                "firmware finds the kernel, the initramfs and the command line on a disk; give \
                 either those, or firmware"
            );
        }
        if self.transport() == Transport::Mmio {
            invalid!("firmware finds its disks on a PCI bus; use the transport pci");
        }
        Ok(())
    }
}

/// The root file system in which commands run. The guest's changes to it go to a
/// [scratch disk](crate::VmBuilder::disk_size), and vanish with the VM.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub enum Root {
    /// The host's programs and libraries, without home directories or anything private.
    #[default]
    #[serde(rename = "host")]
    Host,
    /// A directory of the host.
    #[serde(rename = "directory", with = "AnyPath")]
    Directory(PathBuf),
    /// An ext2, ext3, ext4, EROFS or SquashFS image, with no partition table. If possible, the image
    /// is mapped with DAX, so that its files bypass the guest's page cache.
    #[serde(rename = "image", with = "AnyPath")]
    Image(PathBuf),
}
