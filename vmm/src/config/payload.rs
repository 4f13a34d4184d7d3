//! What the guest boots.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Source;
use super::formats::AnyPath;

/// What the guest boots.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(extend("required" = ["kernel"])))]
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
