//! Virtio devices. A device knows queues, guest memory and interrupts, and nothing of the
//! transport, so the same code runs in a VMM, in a daemon and under a test driver.
//!
//! A device implements [`Device`] and its [`Handler`]s. A transport sees a [`GuestDevice`].

pub mod balloon;
pub mod block;
pub mod console;
pub mod fs;
pub mod net;
pub mod pmem;
pub mod rng;
pub mod vsock;

pub mod event;
mod inherited;
pub mod inotify;
mod poller;
mod pool;
mod queue;
mod rate_limit;
pub mod regions;
mod running;
pub mod sandbox;
mod shortage;
pub mod sigxfsz;
mod socket_file;
pub mod state;
pub mod threads;
mod traffic;
mod transport;
pub mod units;
mod worker;

use std::io;

pub use inherited::inherited;
pub use poller::Poller;
pub use queue::{Bookmark, Queue};
pub use rate_limit::RateLimit;
pub use running::Running;
pub use shortage::shortage;
pub use socket_file::{SocketFile, await_listener, connect, is_unattended};
pub use traffic::{Counts, QueueCounts};
pub use transport::{
    Activation, Active, DEFAULT_POLL, Description, GuestDevice, LiveConfig, Notify, QueueSetup,
};
pub use worker::{Handler, Worker};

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
    fn regions(&self) -> Vec<regions::Region> {
        Vec::new()
    }

    /// The image behind a disk.
    fn image(&self) -> Option<&block::Image> {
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
