//! What the frontend and the backend agree on: limits, and Ringlet's extensions to vhost-user.

use std::time::Duration;

use vhost::vhost_user::VhostUserVirtioFeatures;

pub(crate) const PROTOCOL_FEATURES: u64 = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();

/// `VHOST_F_LOG_ALL`: the backend marks its writes in the dirty log.
pub(crate) const LOG_ALL: u64 = VhostUserVirtioFeatures::LOG_ALL.bits();

/// How long either side waits for the other's reply.
pub(crate) const REPLY_TIMEOUT: Duration = Duration::from_secs(10);

/// The most bytes of device state that either side accepts. A hostile peer could send without end.
pub(crate) const MAX_STATE: u64 = 1 << 30;

/// A feature bit of Ringlet's own, hidden from guests. A backend offers it if it keeps a journal. A
/// frontend accepts it when it resumes virtqueues whose positions only that journal knows.
pub(crate) const RESUMES_FROM_JOURNAL: u64 = 1 << 63;

/// A feature bit of Ringlet's own, hidden from guests. A backend offers it if it has a writable
/// shared memory region. A frontend that accepts it writes the region's guest address to
/// [`REGION_ADDRESS`], after which buffers may lie in the region.
///
/// The bit implies the protocol feature `CONFIG`, which the backend doesn't offer because QEMU would
/// print a warning.
pub(crate) const TAKES_REGION_ADDRESS: u64 = 1 << 61;

/// An offset in the configuration space, beyond the part that a guest sees.
pub(crate) const REGION_ADDRESS: u32 = 0x800;
