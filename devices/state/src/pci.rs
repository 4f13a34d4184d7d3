//! The PCI bus.

use serde::{Deserialize, Serialize};

use crate::virtio::Virtio;

/// The bus and every function on it.
#[derive(Deserialize, Serialize)]
pub struct Bus {
    /// The `CONFIG_ADDRESS` register.
    #[serde(rename = "config_address")]
    pub config_address: u32,
    /// One for each occupied slot, in slot order.
    #[serde(rename = "functions")]
    pub functions: Vec<Function>,
    /// The hotplug events that the guest has not read yet: a bitmap of the slots that were filled,
    /// and one of the slots to eject.
    #[serde(rename = "hotplug_news", default)]
    pub pending_hotplug: [u32; 2],
}

/// A PCI function.
#[derive(Deserialize, Serialize)]
pub struct Function {
    /// The 256 bytes of its configuration space.
    #[serde(rename = "config_space", with = "serde_bytes")]
    pub config_space: Vec<u8>,
    /// `None` for the host bridge.
    #[serde(rename = "virtio")]
    pub virtio: Option<Virtio>,
}
