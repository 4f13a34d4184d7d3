//! The config of a VFIO device.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Source;

/// A PCI device of the host, which the guest drives itself. It must be bound to `vfio-pci`.
///
/// While a VM has such a device, all of its RAM is pinned, and it can't be saved in a snapshot.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename = "Device")]
#[must_use]
pub struct Passthrough {
    /// The device's directory in /sys/bus/pci/devices, or its PCI address.
    #[serde(rename = "path")]
    pub(crate) path: Source,
    /// The device's name in the API. Ringlet chooses one by default.
    #[serde(rename = "id", default)]
    pub(crate) id: String,
}

impl Passthrough {
    /// The device with this path in sysfs, or with this address, such as `0000:01:00.0`.
    pub fn new(device: impl Into<PathBuf>) -> Self {
        Self { path: Source::from_path(device), id: String::new() }
    }
}
