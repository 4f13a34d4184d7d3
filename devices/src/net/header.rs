//! The virtio-net header that precedes each frame, and the offloads that it can request.

use virtio_bindings::virtio_net::*;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The features for checksum offload, in both directions.
pub const OFFLOAD_CHECKSUM: u64 = 1 << VIRTIO_NET_F_CSUM | 1 << VIRTIO_NET_F_GUEST_CSUM;
/// The features for TCP segmentation offload, which need [`OFFLOAD_CHECKSUM`].
pub const OFFLOAD_TCP: u64 = 1 << VIRTIO_NET_F_HOST_TSO4
    | 1 << VIRTIO_NET_F_HOST_TSO6
    | 1 << VIRTIO_NET_F_HOST_ECN
    | 1 << VIRTIO_NET_F_GUEST_TSO4
    | 1 << VIRTIO_NET_F_GUEST_TSO6
    | 1 << VIRTIO_NET_F_GUEST_ECN;
/// The features for UDP fragmentation offload, which need [`OFFLOAD_CHECKSUM`].
pub const OFFLOAD_UDP: u64 = 1 << VIRTIO_NET_F_HOST_UFO | 1 << VIRTIO_NET_F_GUEST_UFO;

/// `virtio_net_hdr`. The default value requests no offload.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Header {
    flags: u8,
    gso_type: u8,
    _offsets: [u16; 4],
    buffers: u16,
}

impl Header {
    pub(super) const SIZE: usize = size_of::<Self>();

    pub(super) fn is_segmented(&self) -> bool {
        self.gso_type != 0
    }

    pub(super) fn with_num_buffers(self, buffers: usize) -> Self {
        Self { buffers: buffers as u16, ..self }
    }

    /// Adapts the header to a driver that has negotiated `features`. Returns `None` if the frame
    /// needs an offload that the driver declined.
    pub(super) fn for_driver(mut self, features: u64) -> Option<Self> {
        let flags = u32::from(self.flags);
        let kind = u32::from(self.gso_type);
        let needed = match kind & !VIRTIO_NET_HDR_GSO_ECN {
            VIRTIO_NET_HDR_GSO_NONE => 0,
            VIRTIO_NET_HDR_GSO_TCPV4 => 1 << VIRTIO_NET_F_GUEST_TSO4,
            VIRTIO_NET_HDR_GSO_TCPV6 => 1 << VIRTIO_NET_F_GUEST_TSO6,
            VIRTIO_NET_HDR_GSO_UDP => 1 << VIRTIO_NET_F_GUEST_UFO,
            _ => return None,
        } | u64::from(kind & VIRTIO_NET_HDR_GSO_ECN != 0) << VIRTIO_NET_F_GUEST_ECN
            | u64::from(flags & VIRTIO_NET_HDR_F_NEEDS_CSUM != 0) << VIRTIO_NET_F_GUEST_CSUM;
        if features & 1 << VIRTIO_NET_F_GUEST_CSUM == 0 {
            // A tap sets DATA_VALID even if checksum offload is off.
            self.flags = 0;
        }
        (needed & !features == 0).then_some(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_driver_gets_no_offload_that_it_declined() {
        let passed = |flags: u32, kind: u32, features| {
            let header = Header { flags: flags as u8, gso_type: kind as u8, ..Header::default() };
            header.for_driver(features).map(|header| u32::from(header.flags))
        };
        let partial = VIRTIO_NET_HDR_F_NEEDS_CSUM;
        let tcp = VIRTIO_NET_HDR_GSO_TCPV4;
        assert_eq!(passed(VIRTIO_NET_HDR_F_DATA_VALID, 0, 0), Some(0));
        assert_eq!(passed(partial, 0, 0), None);
        assert_eq!(passed(partial, 0, OFFLOAD_CHECKSUM), Some(partial));
        assert_eq!(passed(partial, tcp, OFFLOAD_CHECKSUM | OFFLOAD_UDP), None);
        assert_eq!(passed(partial, tcp, OFFLOAD_CHECKSUM | OFFLOAD_TCP), Some(partial));
        let without_ecn = OFFLOAD_CHECKSUM | 1 << VIRTIO_NET_F_GUEST_TSO4;
        assert_eq!(passed(partial, tcp | VIRTIO_NET_HDR_GSO_ECN, without_ecn), None);
        assert_eq!(passed(0, VIRTIO_NET_HDR_GSO_UDP_L4, u64::MAX), None);
    }
}
