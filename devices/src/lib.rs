//! Virtio devices. A device knows virtqueues, guest memory and interrupts, and nothing of the
//! transport, so the same code runs in a VMM, in a vhost-user daemon and under a test driver.
//!
//! A device implements [`Device`], and a [`Handler`] for each of its threads. A transport uses it
//! as a [`GuestDevice`].

pub mod balloon;
pub mod block;
pub mod console;
pub mod fs;
pub mod mem;
pub mod net;
pub mod pmem;
pub mod rng;
pub mod vsock;

pub mod image;
pub mod rate_limit;
pub mod regions;
pub mod roles;
mod runtime;

pub use runtime::{
    Activation, Active, Bookmark, Counts, DEFAULT_POLL, Description, Device, Fault, GuestDevice,
    Handler, Handover, LiveConfig, Notify, Poller, Queue, QueueCounts, QueueSetup, Running, Worker,
};
