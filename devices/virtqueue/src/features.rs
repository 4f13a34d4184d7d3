//! The feature bits that concern virtqueues.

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
/// All of the above.
pub const ALL: u64 = INDIRECT | EVENT_INDEX | VERSION_1 | PACKED | IN_ORDER;
