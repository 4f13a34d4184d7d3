//! The virtio transports.

use serde::{Deserialize, Serialize};

use crate::device::DeviceState;

/// What a virtio driver has set up.
#[derive(Deserialize, Serialize)]
pub struct Virtio {
    /// The device status, without `DEVICE_NEEDS_RESET`.
    #[serde(rename = "status")]
    pub status: u8,
    /// The register of that name.
    #[serde(rename = "device_feature_select")]
    pub device_feature_select: u32,
    /// The register of that name.
    #[serde(rename = "driver_feature_select")]
    pub driver_feature_select: u32,
    /// The features that the driver has accepted.
    #[serde(rename = "features")]
    pub driver_features: u64,
    /// The register of that name.
    #[serde(rename = "queue_select")]
    pub queue_select: u16,
    /// The virtqueues, by index.
    #[serde(rename = "queues")]
    pub queues: Vec<Virtqueue>,
    /// Whether `DEVICE_NEEDS_RESET` is set.
    #[serde(rename = "needs_reset")]
    pub needs_reset: bool,
    /// Whether the ISR status shows a configuration change.
    #[serde(rename = "config_changed")]
    pub config_changed: bool,
    /// The register of that name.
    #[serde(rename = "config_generation")]
    pub config_generation: u8,
    /// The device-specific configuration space. A later release's may be longer.
    #[serde(rename = "config", with = "serde_bytes")]
    pub device_config: Vec<u8>,
    /// The MSI-X table and the vectors in use, on PCI.
    #[serde(rename = "msix")]
    pub msix: Option<Msix>,
    /// `None` until the driver sets `DRIVER_OK`.
    #[serde(rename = "device")]
    pub device: Option<DeviceState>,
}

/// The registers of a virtqueue.
#[derive(Deserialize, Serialize)]
pub struct Virtqueue {
    /// The number of descriptors.
    #[serde(rename = "size")]
    pub size: u16,
    /// The descriptor area, the driver area and the device area.
    #[serde(rename = "addresses")]
    pub addresses: [u64; 3],
    /// The `queue_enable` register.
    #[serde(rename = "enabled")]
    pub enabled: bool,
}

/// A function's MSI-X state.
#[derive(Deserialize, Serialize)]
pub struct Msix {
    /// The table, as the guest reads it.
    #[serde(rename = "table", with = "serde_bytes")]
    pub table: Vec<u8>,
    /// The vector for configuration changes, and then each virtqueue's.
    #[serde(rename = "vectors")]
    pub vectors: Vec<u16>,
}

/// A virtio-mmio device.
#[derive(Deserialize, Serialize)]
pub struct Mmio {
    /// What its driver has set up.
    #[serde(rename = "virtio")]
    pub virtio: Virtio,
    /// The `SHMSel` register.
    #[serde(rename = "region_select")]
    pub region_select: u32,
    /// Its shared memory regions.
    #[serde(rename = "regions")]
    pub regions: Vec<Region>,
}

/// A shared memory region of a virtio-mmio device.
#[derive(Deserialize, Serialize)]
pub struct Region {
    /// The region's `shmid`.
    #[serde(rename = "id")]
    pub id: u8,
    /// Its guest physical address.
    #[serde(rename = "address")]
    pub address: u64,
    /// Its size in bytes.
    #[serde(rename = "size")]
    pub size: u64,
}
