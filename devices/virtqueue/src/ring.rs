//! What the packed and the split layout have in common.

use std::ops::Range;

use crate::area::DESCRIPTOR_SIZE;
use crate::chain::{Chain, Ticket};
use crate::error::Error;
use crate::features;
use crate::memory::Memory;

/// The largest ring that virtio allows.
pub const MAX_RING_SIZE: u16 = 1 << 15;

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

/// The size and addresses that the driver chose for a virtqueue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RingConfig {
    /// The number of descriptors.
    pub size: u16,
    /// The guest address of the descriptor area.
    pub descriptors: u64,
    /// The guest address of the driver area: the available ring, or the driver's event suppression.
    pub driver_area: u64,
    /// The guest address of the device area: the used ring, or the device's event suppression.
    pub device_area: u64,
}

impl RingConfig {
    /// The guest physical addresses of the descriptor area, the driver area and the device area.
    pub fn areas(&self, layout: Layout) -> [Range<u64>; 3] {
        let size = u64::from(self.size);
        let (driver_len, device_len) = match layout {
            Layout::Packed => (4, 4),
            Layout::Split => (6 + 2 * size, 6 + 8 * size),
        };
        [
            (self.descriptors, size * DESCRIPTOR_SIZE as u64),
            (self.driver_area, driver_len),
            (self.device_area, device_len),
        ]
        .map(|(start, len)| start..start.saturating_add(len))
    }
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

/// The device's end of a virtqueue.
pub trait Ring: RingEntries + Sized + Send {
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

    /// Undoes the latest [`pop`](Self::pop), so that the request is popped again. Repeated calls
    /// undo earlier pops.
    fn unpop(&mut self, ticket: Ticket);

    /// Completes a request, with `written` bytes in its writable buffers. The driver sees the
    /// completion after the next [`publish`](Self::publish).
    ///
    /// Requests may complete in any order, unless [`features::IN_ORDER`] was negotiated.
    fn complete(&mut self, ticket: Ticket, written: u32);

    /// Makes all completions visible to the driver at once, and returns whether the driver wants an
    /// interrupt.
    #[must_use]
    fn publish(&mut self) -> bool;

    /// Asks the driver to kick for its next request. Returns true if a request is already waiting,
    /// for which no kick may come.
    #[must_use]
    fn enable_kicks(&mut self) -> bool;

    /// Tells the driver that it needn't kick.
    fn disable_kicks(&mut self);

    /// The position to resume from. Publish first, or completions that are still pending are lost.
    fn position(&self) -> Position;
}

/// Raw access to a ring's entries, for the journal and for putting requests back.
///
/// An entry is one descriptor of a packed ring, or one element of a split ring's available ring.
/// Indices have the form that they have in a [`Position`].
pub trait RingEntries {
    /// The index that is `count` entries after `index`.
    fn after(&self, index: u16, count: u64) -> u16;

    /// The entry that the driver wrote at `index`.
    fn read_entry(&self, index: u16) -> [u64; 2];

    /// Makes an entry that was read at another index available at `index`.
    fn rewrite_entry(&self, index: u16, entry: [u64; 2]);

    /// Whether a batch of completions that begins at `index` has been published.
    fn has_published(&self, index: u16) -> bool;

    /// Whether no device has written to the ring since the driver created it.
    fn is_pristine(&self) -> bool;

    /// The index at which a vhost-user frontend began to complete requests itself, if it did.
    ///
    /// The device had published every completion before `published`, and the frontend's own index
    /// has since moved from `before` to `now`.
    fn taken_over_at(&self, published: u16, before: u16, now: u16) -> Option<u16>;
}
