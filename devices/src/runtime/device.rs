//! The trait that every device implements.

use std::io;

use crate::image::Image;
use crate::regions::Region;
use crate::runtime::{Activation, Counts, LiveConfig, Worker};

/// A virtio device. It outlives resets; what a reset clears lives in its [`Worker`]s.
pub trait Device: Send + Sync {
    /// The virtio device id.
    fn id(&self) -> u32;

    /// The device's own feature bits. The transport adds those of the ring.
    fn features(&self) -> u64;

    /// The largest size of each queue.
    fn queue_sizes(&self) -> Vec<u16>;

    /// The device's configuration space.
    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    /// The same, if it can change.
    fn live_config(&self) -> Option<&dyn LiveConfig> {
        None
    }

    /// The device's shared memory regions.
    fn regions(&self) -> Vec<Region> {
        Vec::new()
    }

    /// The image behind a disk.
    fn image(&self) -> Option<&Image> {
        None
    }

    /// What the device has counted.
    fn counts(&self) -> Counts {
        Counts::new()
    }

    /// The workers for one activation.
    fn workers(&self, activation: &Activation) -> Vec<Worker>;
}

/// Why a device stopped serving its queues and needs a reset.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    /// The ring itself is malformed.
    #[error(transparent)]
    Ring(#[from] ringlet_virtqueue::Error),
    /// The driver did something that has no error reply.
    #[error("{0}")]
    Driver(&'static str),
    /// The host denied the device something that it can't work without.
    #[error(transparent)]
    Host(#[from] io::Error),
}
