//! What runs a device: the traits that devices and transports implement, and the worker threads.
//!
//! A transport activates a [`GuestDevice`]. For a local [`Device`] that starts its [`Worker`]s, each
//! a thread that runs a [`Handler`] over some [`Queue`]s and sleeps on a [`Poller`].

mod counters;
mod device;
mod handover;
mod poller;
mod pool;
mod queue;
mod running;
mod transport;
mod worker;
mod write_log;

pub(crate) use counters::Traffic;
pub use counters::{Counts, QueueCounts};
pub use device::{Device, Fault};
pub use handover::Handover;
pub use poller::Poller;
pub(crate) use pool::Pool;
pub use queue::{Bookmark, Queue};
pub use running::Running;
pub use transport::{
    Activation, Active, DEFAULT_POLL, Description, GuestDevice, LiveConfig, Notify, QueueSetup,
};
pub use worker::{Handler, Worker};
