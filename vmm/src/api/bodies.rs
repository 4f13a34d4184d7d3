//! The JSON bodies of requests and responses, other than the config's types. Their doc comments are
//! the descriptions in `docs/openapi.json`.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Serialize, Serializer, ser};
use serde_json::Value;

use crate::error::{Error, Result, invalid};
use crate::memory;

/// A snapshot's directory, with or without `file://` before it. As in Cloud Hypervisor, nothing is
/// percent-encoded.
#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(inline, with = "String"))]
#[serde(try_from = "String")]
pub struct SnapshotUrl(PathBuf);

impl SnapshotUrl {
    /// The directory.
    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl FromStr for SnapshotUrl {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let path = match text.split_once("://") {
            Some((scheme, path)) if scheme.eq_ignore_ascii_case("file") => path,
            Some((scheme, _)) if !scheme.contains('/') => "",
            _ => text,
        };
        if path.is_empty() {
            invalid!("`{text}` is no directory of this host; write file://DIR");
        }
        Ok(Self(path.into()))
    }
}

impl TryFrom<String> for SnapshotUrl {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

/// Writes an absolute path, since the server has another working directory.
impl Serialize for SnapshotUrl {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let path = absolute_utf8(&self.0).map_err(ser::Error::custom)?;
        out.serialize_str(&format!("file://{path}"))
    }
}

pub(super) fn absolute_utf8(path: &Path) -> std::io::Result<String> {
    let path = std::path::absolute(path)?.into_os_string();
    path.into_string().map_err(|_| std::io::Error::other("the API takes paths in UTF-8"))
}

/// A request to restore a snapshot.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename = "Restore")]
#[non_exhaustive]
pub struct Restore {
    /// The snapshot's directory, as `file://DIR`.
    #[serde(rename = "source_url")]
    pub source: SnapshotUrl,
    /// Whether the guest runs at once. By default, the API leaves it paused.
    #[serde(rename = "resume", skip_serializing_if = "Option::is_none")]
    pub resume: Option<bool>,
}

/// A request to save a snapshot.
#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(super) struct Snapshot {
    /// The snapshot's directory, as `file://DIR`.
    #[serde(rename = "destination_url")]
    pub destination: SnapshotUrl,
    /// Save only the pages that differ from this snapshot's. Ringlet's own.
    #[serde(rename = "parent_url")]
    pub parent: Option<SnapshotUrl>,
    /// Also save every writable disk and pmem image. Ringlet's own.
    #[serde(default)]
    pub with_disks: bool,
}

/// A request to resize a VM. What is left out stays as it is.
#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(super) struct Resize {
    /// The number of vCPUs, up to max_vcpus.
    #[serde(rename = "desired_vcpus")]
    pub vcpus: Option<u32>,
    /// The bytes of guest RAM, from its size to that plus its hotplug_size.
    #[serde(rename = "desired_ram")]
    pub ram: Option<u64>,
    /// The balloon's new size in bytes.
    #[serde(rename = "desired_balloon")]
    pub balloon: Option<u64>,
}

/// A request to grow a disk.
#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(super) struct ResizeDisk {
    #[serde(rename = "id")]
    pub id: String,
    /// The disk's new size in bytes.
    #[serde(rename = "desired_size")]
    pub size: u64,
}

/// A request to remove a device.
#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(super) struct RemoveDevice {
    #[serde(rename = "id")]
    pub id: String,
}

/// What a write to protected memory does, besides being reported.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(super) enum OnWrite {
    #[default]
    #[serde(rename = "drop")]
    Drop,
    #[serde(rename = "allow")]
    Allow,
    #[serde(rename = "pause")]
    Pause,
}

impl From<OnWrite> for memory::OnWrite {
    fn from(on_write: OnWrite) -> Self {
        match on_write {
            OnWrite::Drop => Self::Drop,
            OnWrite::Allow => Self::Allow,
            OnWrite::Pause => Self::Pause,
        }
    }
}

impl From<memory::OnWrite> for OnWrite {
    fn from(on_write: memory::OnWrite) -> Self {
        match on_write {
            memory::OnWrite::Drop => Self::Drop,
            memory::OnWrite::Allow => Self::Allow,
            memory::OnWrite::Pause => Self::Pause,
        }
    }
}

/// The write protection of one page.
#[derive(Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(super) struct ProtectedPage {
    /// The page's guest-physical address.
    #[serde(rename = "address")]
    pub address: u64,
    /// Bit n protects the 128 bytes from offset 128 * n.
    #[serde(rename = "map")]
    pub map: u32,
    #[serde(rename = "on_write", default)]
    pub on_write: OnWrite,
}

/// A write to protected memory.
#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(super) struct ProtectedWrite {
    /// Counts from 0, so a gap shows how many writes were missed.
    #[serde(rename = "number")]
    pub number: u64,
    #[serde(rename = "vcpu")]
    pub vcpu: u8,
    /// The guest-physical address of the first protected byte.
    #[serde(rename = "address")]
    pub address: u64,
    #[serde(rename = "length")]
    pub length: usize,
    #[serde(rename = "data")]
    pub data: Vec<u8>,
    #[serde(rename = "on_write")]
    pub on_write: OnWrite,
}

/// The VMM's process.
#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(super) struct Ping {
    #[serde(rename = "version")]
    pub version: &'static str,
    #[serde(rename = "build_version")]
    pub build_version: &'static str,
    #[serde(rename = "pid")]
    pub pid: u32,
    #[serde(rename = "features")]
    pub features: &'static [&'static str],
}

/// A VM's config and state.
#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(super) struct Info {
    #[serde(rename = "config")]
    #[cfg_attr(test, schemars(with = "crate::config::VmConfig"))]
    pub config: Value,
    #[serde(rename = "state")]
    pub state: VmState,
    /// The bytes of guest RAM, less those in the balloon.
    #[serde(rename = "memory_actual_size")]
    pub memory_actual_size: u64,
}

#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(inline))]
pub(super) enum VmState {
    #[serde(rename = "Created")]
    Created,
    #[serde(rename = "Running")]
    Running,
    #[serde(rename = "Paused")]
    Paused,
    #[serde(rename = "Shutdown")]
    Shutdown,
}

/// A device that was added to a running VM.
#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub(super) struct Plugged {
    #[serde(rename = "id")]
    pub id: String,
    /// The device's PCI address, as in 0000:00:05.0.
    #[serde(rename = "bdf")]
    pub bdf: String,
}
