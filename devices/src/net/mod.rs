//! The network device (virtio 1.2, section 5.1).
//!
//! [`Net`] is the data path, which moves frames between each queue pair and its [`Link`]. [`Nic`]
//! adds the parts that stay in the VMM even when a daemon runs the data path: the MAC address and
//! the control queue.

mod discard;
mod egress;
pub mod firewall;
mod header;
mod link;
mod nic;
mod pair;
mod receive_buffers;
mod sink;
mod stream;
mod tap;
mod tap_batch;
mod tap_interface;
mod wire;

use std::sync::Arc;

pub use discard::Discard;
pub use egress::{EgressFilter, MAX_USER_MTU};
pub use header::{Header, OFFLOAD_CHECKSUM, OFFLOAD_TCP, OFFLOAD_UDP};
pub use link::Link;
pub use nic::{Announcement, Nic};
use pair::Pair;
use parking_lot::Mutex;
pub use receive_buffers::ReceiveSpace;
use ringlet_virtqueue::features;
pub use sink::{Counters, Sink};
pub use stream::Stream;
pub use tap::{Tap, send_rarp};
pub use tap_interface::{TapInterface, keep_address_sockets};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{VIRTIO_NET_F_MQ, VIRTIO_NET_F_MRG_RXBUF};
pub use wire::Wire;

use crate::rate_limit::{RateLimiter, Throttle};
use crate::roles;
use crate::runtime::{Activation, Counts, Device, Traffic, Worker};

/// The default size of each virtqueue.
pub const QUEUE_SIZE: u16 = 256;
/// The smallest MTU that virtio allows.
pub const MIN_MTU: u16 = 68;
/// The features that a data path may offer. The others need control commands that [`Nic`] doesn't
/// implement.
pub const DATA_PATH_FEATURES: u64 = OFFLOAD_CHECKSUM
    | OFFLOAD_TCP
    | OFFLOAD_UDP
    | 1 << VIRTIO_NET_F_MRG_RXBUF
    | 1 << VIRTIO_NET_F_MQ;
/// An Ethernet header with a VLAN tag.
const LINK_HEADER: usize = 18;
/// The longest frame, which holds an IPv6 packet of the maximum size.
const MAX_FRAME: usize = LINK_HEADER + 40 + u16::MAX as usize;

/// The data path of a network device.
pub struct Net {
    /// These are trait objects because a generic worker loop would be compiled in the caller's
    /// crate, which is optimized for size.
    links: Vec<Arc<Mutex<dyn Link>>>,
    offloads: u64,
    traffic: Vec<Arc<Traffic>>,
    mtu: Option<u16>,
    /// For the frames that the guest receives, and for those that it transmits.
    limiters: [Option<Arc<RateLimiter>>; 2],
}

impl Net {
    /// Creates a device with one queue pair for each link. Received packets that exceed `mtu` are
    /// dropped, unless they are GSO packets.
    pub fn new(links: Vec<impl Link>, mtu: Option<u16>) -> Self {
        let traffic = Traffic::for_workers(links.len());
        let offloads = links.first().map_or(0, Link::offloads);
        let links = links.into_iter().map(|link| Arc::new(Mutex::new(link)) as _).collect();
        Self { links, offloads, traffic, mtu, limiters: [None, None] }
    }

    /// Limits the frames that the guest receives, and those that it transmits.
    pub fn with_limiters(self, limiters: [Option<Arc<RateLimiter>>; 2]) -> Self {
        Self { limiters, ..self }
    }
}

impl Device for Net {
    fn id(&self) -> u32 {
        VIRTIO_ID_NET
    }

    fn features(&self) -> u64 {
        let multiqueue = u64::from(self.links.len() > 1) << VIRTIO_NET_F_MQ;
        self.offloads | multiqueue | 1 << VIRTIO_NET_F_MRG_RXBUF | features::IN_ORDER
    }

    fn queue_sizes(&self) -> Vec<u16> {
        vec![QUEUE_SIZE; 2 * self.links.len()]
    }

    fn counts(&self) -> Counts {
        Traffic::sum(&self.traffic, ["rx_frames", "rx_bytes", "tx_frames", "tx_bytes"])
    }

    fn workers(&self, &Activation { features, .. }: &Activation) -> Vec<Worker> {
        let worker = |(index, link): (usize, &Arc<Mutex<dyn Link>>)| {
            let throttles = self.limiters.each_ref().map(Throttle::new);
            let traffic = self.traffic[index].clone();
            let pair = Pair::new(link.clone(), traffic, throttles, features, self.mtu);
            Worker::new("virtio-net", [2 * index, 2 * index + 1], pair).in_role(roles::NETWORK)
        };
        self.links.iter().enumerate().map(worker).collect()
    }
}
