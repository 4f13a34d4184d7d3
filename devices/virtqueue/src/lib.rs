//! The device side of virtio 1.2 virtqueues, packed and split, behind the [`Ring`] trait.
//!
//! The driver is untrusted. Each descriptor is read once, each loop is bounded, and a malformed
//! ring yields an [`Error`], after which the device must be reset.

#[cfg(target_endian = "big")]
compile_error!("rings are accessed in the host's byte order, which must be little-endian");

mod area;
mod buffers;
mod chain;
mod device_memory;
mod dirty_log;
mod error;
pub mod features;
mod journal;
mod memory;
mod packed;
mod ring;
mod split;

pub use area::{Area, full_barrier};
pub use buffers::{Readable, Writable, read_scattered, send_gathered};
pub use chain::{Chain, HeapChain, Ticket};
pub use device_memory::{DeviceMemory, try_read, try_write};
pub use dirty_log::DirtyLog;
pub use error::Error;
pub use journal::{Journal, Recorder};
pub use memory::{Memory, Owner, Pinned};
pub use packed::PackedRing;
pub use ring::{Layout, MAX_RING_SIZE, Position, Ring, RingConfig, RingEntries};
pub use split::SplitRing;
