//! The trait that every device implements.

use std::io;

use crate::image::Image;
use crate::regions::Region;
use crate::runtime::{Activation, Counts, Handover, LiveConfig, Worker};

/// A virtio device. This value survives resets, so state that a reset clears belongs in the
/// [`Worker`]s.
pub trait Device: Send + Sync {
    /// The virtio device ID.
    fn id(&self) -> u32;

    /// The device-specific feature bits. The transport adds the virtqueue's.
    fn features(&self) -> u64;

    /// The maximum size of each virtqueue.
    fn queue_sizes(&self) -> Vec<u16>;

    /// The device's configuration space.
    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    /// The configuration space, if it can change at run time.
    fn live_config(&self) -> Option<&dyn LiveConfig> {
        None
    }

    /// The device's shared memory regions.
    fn regions(&self) -> Vec<Region> {
        Vec::new()
    }

    /// The image, if this is a disk.
    fn image(&self) -> Option<&Image> {
        None
    }

    /// The device's counters.
    fn counts(&self) -> Counts {
        Counts::new()
    }

    /// The device's side of a migration, if it locks anything on the host.
    fn handover(&self) -> Option<&dyn Handover> {
        None
    }

    /// Creates the workers for one activation.
    fn workers(&self, activation: &Activation) -> Vec<Worker>;
}

/// Why a device stopped serving its virtqueues and needs a reset.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    /// A virtqueue is malformed.
    #[error(transparent)]
    Ring(#[from] ringlet_virtqueue::Error),
    /// The driver broke a rule, and the protocol has no error reply for it.
    #[error("{0}")]
    Driver(&'static str),
    /// A host operation failed, and the device can't continue without it.
    #[error(transparent)]
    Host(#[from] io::Error),
}
