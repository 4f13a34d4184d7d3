//! The parts of a vCPU's state that are the same on every architecture.

use serde::{Deserialize, Serialize};

/// A guest write that KVM has completed, and the VMM has yet to perform.
#[derive(Clone, Deserialize, Serialize)]
pub enum PendingWrite {
    /// The I/O port and the data.
    #[serde(rename = "Port")]
    Pio(u16, Vec<u8>),
    /// The guest physical address and the data.
    #[serde(rename = "Memory")]
    Mmio(u64, Vec<u8>),
}
