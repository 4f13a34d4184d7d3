//! The top of a snapshot's state. `docs/snapshots.md` describes the file around it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::image::Fingerprint;
use crate::machine::Machine;

/// The format that this release writes. It reads every earlier one.
///
/// A new key needs only `#[serde(default)]`, unless an older release must not ignore it.
pub const FORMAT: u32 = 4;

/// Chosen at random for each snapshot.
pub type Id = [u8; 16];

/// The root of the state. `V` is a [`Vm`], or `IgnoredAny` for a reader that only needs memory.
#[derive(Deserialize, Serialize)]
pub struct Snapshot<V> {
    /// The guest's architecture, as `uname -m` names it.
    #[serde(rename = "arch", default = "untagged_arch")]
    pub arch: String,
    /// Lets a diff recognize its parent.
    #[serde(rename = "id")]
    pub id: Id,
    /// `None` for a full snapshot.
    #[serde(rename = "parent")]
    pub parent: Option<Parent>,
    /// The guest pages in this file.
    #[serde(rename = "pages")]
    pub pages: Pages,
    /// The disk and pmem images in this file, by device id.
    #[serde(rename = "disks", default)]
    pub images: BTreeMap<String, StoredImage>,
    /// Everything else.
    #[serde(rename = "vm")]
    pub vm: V,
}

/// The one key of a [`Snapshot`] that every architecture can read.
#[derive(Deserialize)]
pub struct ArchTag {
    /// As in [`Snapshot::arch`].
    #[serde(rename = "arch", default = "untagged_arch")]
    pub arch: String,
}

/// Formats 1 and 2 exist only for x86-64.
fn untagged_arch() -> String {
    "x86_64".into()
}

/// The snapshot that a diff builds on.
#[derive(Deserialize, Serialize)]
pub struct Parent {
    /// The parent's id.
    #[serde(rename = "id")]
    pub id: Id,
    /// Relative to the diff's directory, so that the two can move together.
    #[serde(rename = "path")]
    pub path: OsString,
}

/// Runs of guest pages. Every number counts pages of 4 KiB.
#[derive(Default, Deserialize, Serialize)]
pub struct Pages {
    /// The guest physical address, the length and the file offset of each run, in ascending order.
    #[serde(rename = "stored", with = "packed_runs")]
    pub stored: Vec<[u64; 3]>,
    /// The address and length of each run that the parent stores, and that has since gone back to
    /// its initial contents.
    #[serde(rename = "cleared", with = "packed_runs")]
    pub cleared: Vec<[u64; 2]>,
}

/// An image whose data are in the snapshot's file. The rest of it is zeroes.
#[derive(Deserialize, Serialize)]
pub struct StoredImage {
    /// The image's length in bytes.
    #[serde(rename = "len")]
    pub len: u64,
    /// The offset in the image, the length and the offset in the file of each extent, in bytes.
    #[serde(rename = "extents", with = "packed_runs")]
    pub extents: Vec<[u64; 3]>,
}

/// A saved VM, whose config has the type `C`.
#[derive(Deserialize, Serialize)]
pub struct Vm<C> {
    /// The VM's config, with the devices that it had when it was saved.
    #[serde(rename = "config")]
    pub config: C,
    /// Formats 1 and 2 keep this inside the config.
    #[serde(rename = "placement", default)]
    pub placement: Placement,
    /// The vCPUs and the devices.
    #[serde(rename = "machine")]
    pub machine: Machine,
    /// The fingerprint of each disk and pmem image, by device id. Format 1 has none.
    #[serde(rename = "images", default)]
    pub images: Option<BTreeMap<String, Fingerprint>>,
    /// The protocol version of the agent in the guest, if it has one.
    #[serde(rename = "agent_version", default = "first_agent_version")]
    pub agent_version: u32,
}

fn first_agent_version() -> u32 {
    1
}

/// Where the guest knows its devices to be. A restore must put them there again.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Placement {
    /// By device id.
    #[serde(rename = "devices")]
    pub devices: BTreeMap<String, DevicePlacement>,
    /// The end of the guest physical addresses for pmem. `None` until the first boot fixes it.
    #[serde(rename = "pmem_end")]
    pub pmem_end: Option<u64>,
}

/// Where the guest finds one device.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct DevicePlacement {
    /// The PCI slot.
    #[serde(rename = "slot")]
    pub slot: u8,
    /// The guest physical addresses of a pmem device.
    #[serde(rename = "memory")]
    pub pmem: Option<Range<u64>>,
}

/// Stores runs as one string of little-endian numbers, which decodes far faster than an array.
mod packed_runs {
    use serde::{Deserializer, Serializer, de};

    pub fn serialize<S: Serializer, const N: usize>(
        runs: &[[u64; N]],
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        let numbers = runs.as_flattened().iter();
        serializer.serialize_bytes(&Vec::from_iter(numbers.flat_map(|number| number.to_le_bytes())))
    }

    pub fn deserialize<'de, D: Deserializer<'de>, const N: usize>(
        deserializer: D,
    ) -> Result<Vec<[u64; N]>, D::Error> {
        let bytes: Vec<u8> = serde_bytes::deserialize(deserializer)?;
        if !bytes.len().is_multiple_of(size_of::<[u64; N]>()) {
            return Err(de::Error::custom("a run is cut short"));
        }
        let (numbers, _) = bytes.as_chunks();
        let (runs, _) = numbers.as_chunks::<N>();
        Ok(runs.iter().map(|run| run.map(u64::from_le_bytes)).collect())
    }
}
