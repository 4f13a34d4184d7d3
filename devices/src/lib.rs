//! Virtio devices. A device knows queues, guest memory and interrupts, and nothing of the
//! transport, so the same code runs in a VMM, in a daemon and under a test driver.
//!
//! A transport reads a [`Device`]'s description, negotiates with the driver, and then calls
//! [`Running::start`].

pub mod block;
pub mod console;
pub mod fs;
pub mod rng;
pub mod vsock;

pub mod event;
mod poller;
mod queue;
mod rate_limit;
mod socket_file;
mod worker;

use std::io;

pub use poller::Poller;
pub use queue::Queue;
pub use rate_limit::RateLimit;
pub use socket_file::SocketFile;
pub use worker::{Activation, Handler, QueueSetup, Running, Worker};

/// A virtio device. It outlives resets; what a reset clears lives in its [`Worker`]s.
pub trait Device: Send + Sync {
    /// The virtio device id.
    fn id(&self) -> u32;

    /// The device's own feature bits. The transport adds those of the ring.
    fn features(&self) -> u64;

    /// The largest size of each queue.
    fn queue_sizes(&self) -> &[u16];

    /// The device's configuration space.
    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    /// The workers that serve a driver which accepted `features`.
    fn workers(&self, features: u64) -> Vec<Worker>;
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
