//! Both ends of vhost-user, the protocol by which a device runs in a process of its own.
//!
//! The [`frontend`] makes a daemon look like any other device to a VMM. The `backend` serves any
//! device to a VMM, and `daemon` has what the four programs around it share.
//! [`kernel`] does for the back ends in the host's kernel what the front end does for daemons.

#[cfg(feature = "daemon")]
pub mod backend;
#[cfg(feature = "daemon")]
pub mod daemon;
pub mod frontend;
pub mod vhost_kernel;

use vhost::vhost_user::VhostUserVirtioFeatures;

const PROTOCOL_FEATURES: u64 = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();

/// The most of a device's state that either end takes from the other, which could send without end.
const MAX_STATE: u64 = 1 << 30;

/// Ringlet's own feature bit, which no guest sees. A daemon offers it if it keeps a journal. A
/// front end accepts it when it resumes rings whose position only that journal knows.
pub const RESUMES_FROM_JOURNAL: u64 = 1 << 63;

/// Another such bit. A daemon offers it if it has a writable region, and a front end that accepts it
/// writes the region's guest address to `REGION_ADDRESS`. Requests may then point into the region.
/// It stands for the protocol feature `CONFIG` too, of which QEMU would warn.
pub const TAKES_REGION_ADDRESS: u64 = 1 << 61;
/// An offset in the configuration space, past all that a guest sees.
const REGION_ADDRESS: u32 = 0x800;
