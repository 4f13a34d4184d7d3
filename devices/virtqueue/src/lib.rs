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
mod journal;
mod memory;
mod packed;
mod split;

pub use area::{Area, full_barrier};
pub use buffers::{Readable, Writable, read_scattered, send_gathered};
pub use chain::{Chain, HeapChain, Ticket};
pub use device_memory::{DeviceMemory, try_read};
pub use journal::{Journal, Recorder, Slots};
pub use memory::{Memory, Owner, Pinned};
pub use packed::PackedRing;
pub use split::SplitRing;

/// The largest ring that virtio allows.
pub const MAX_RING_SIZE: u16 = 1 << 15;

/// The feature bits that concern rings.
pub mod features {
    use virtio_bindings::{virtio_config as config, virtio_ring as ring};

    /// Descriptors may point to tables of descriptors.
    pub const INDIRECT: u64 = 1 << ring::VIRTIO_RING_F_INDIRECT_DESC;
    /// Each side may name the ring position at which it wants a notification.
    pub const EVENT_INDEX: u64 = 1 << ring::VIRTIO_RING_F_EVENT_IDX;
    /// The device follows virtio 1.0 or later.
    pub const VERSION_1: u64 = 1 << config::VIRTIO_F_VERSION_1;
    /// Rings are packed.
    pub const PACKED: u64 = 1 << config::VIRTIO_F_RING_PACKED;
    /// The device completes requests in the order of their arrival.
    pub const IN_ORDER: u64 = 1 << config::VIRTIO_F_IN_ORDER;
    /// All of these.
    pub const ALL: u64 = INDIRECT | EVENT_INDEX | VERSION_1 | PACKED | IN_ORDER;
}

/// How a ring is laid out in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Layout {
    /// One ring that both sides write.
    #[default]
    Packed,
    /// A descriptor table, an available ring and a used ring.
    Split,
}

impl Layout {
    /// The layout that the negotiated `features` select.
    pub fn negotiated(features: u64) -> Self {
        if features & features::PACKED != 0 { Self::Packed } else { Self::Split }
    }

    /// The ring features that a device offers when it prefers this layout.
    pub fn offered_features(self) -> u64 {
        let common = features::VERSION_1 | features::INDIRECT | features::EVENT_INDEX;
        match self {
            Self::Packed => common | features::PACKED,
            Self::Split => common,
        }
    }
}

/// Where the driver put a ring.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RingConfig {
    /// The number of descriptors.
    pub size: u16,
    /// The guest address of the descriptors.
    pub descriptors: u64,
    /// The guest address of the area that only the driver writes.
    pub driver_area: u64,
    /// The guest address of the area that only the device writes.
    pub device_area: u64,
}

/// How far a device has got in a ring.
///
/// For a packed ring, bit 15 of each index is its wrap counter, as in vhost-user.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    /// Where the next request is read.
    pub next_available: u16,
    /// Where the next completion is written.
    pub next_used: u16,
}

impl From<Position> for [u16; 2] {
    fn from(position: Position) -> Self {
        [position.next_available, position.next_used]
    }
}

impl From<[u16; 2]> for Position {
    fn from([next_available, next_used]: [u16; 2]) -> Self {
        Self { next_available, next_used }
    }
}

/// A driver broke the rules of the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages document the variants")]
pub enum Error {
    #[error("a ring can't have {0} descriptors")]
    Size(u16),
    #[error("the ring area at {0:#x} is misaligned")]
    Misaligned(u64),
    #[error("the {len} bytes at {address:#x} are not guest memory")]
    Unmapped { address: u64, len: u64 },
    #[error("the saved position does not fit the ring")]
    Position,
    #[error("the driver has more requests outstanding than the ring holds")]
    Overrun,
    #[error("a descriptor chain loops, breaks off or is too long")]
    Chain,
    #[error("an indirect table is malformed, or the feature was not negotiated")]
    Indirect,
    #[error("a device-readable buffer follows a device-writable one")]
    Order,
    #[error("the journal has no sound record of the requests in flight")]
    Journal,
}

/// The device's end of a virtqueue.
pub trait Ring: Slots + Sized + Send {
    /// Attaches to a ring at `position`, or at its beginning.
    fn new(
        memory: &Memory,
        config: &RingConfig,
        features: u64,
        position: Option<Position>,
    ) -> Result<Self, Error>;

    /// Whether a request is waiting. This is one load, cheap enough to spin on.
    fn has_available(&self) -> bool;

    /// Takes the next request into `chain`, or returns false if there is none.
    fn pop(&mut self, chain: &mut Chain) -> Result<bool, Error>;

    /// Hands back the request popped last, so that it is popped again. This may be repeated.
    fn unpop(&mut self, ticket: Ticket);

    /// Completes a request with `written` bytes in its writable buffers. The driver sees it after
    /// the next [`publish`](Self::publish).
    ///
    /// Any order will do, unless [`features::IN_ORDER`] was negotiated.
    fn complete(&mut self, ticket: Ticket, written: u32);

    /// Shows the driver all completions at once, and returns whether it wants an interrupt.
    #[must_use]
    fn publish(&mut self) -> bool;

    /// Asks for a kick at the next request. If one is waiting already this returns true, and no
    /// kick may come for it.
    #[must_use]
    fn enable_kicks(&mut self) -> bool;

    /// Tells the driver that it needn't kick.
    fn disable_kicks(&mut self);

    /// The position to resume from. Publish first: completions are not part of it.
    fn position(&self) -> Position;
}
