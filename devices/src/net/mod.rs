//! The network device (virtio 1.2, section 5.1).
//!
//! [`Net`] moves frames between pairs of queues and a [`Link`] for each pair. [`Nic`] adds what
//! belongs to the VMM even when a daemon moves the frames: the address and the control queue.

mod egress;
mod header;
mod inbox;
mod link;
mod nic;
mod pair;
mod sink;
mod stream;
mod tap;
mod wire;

use std::sync::Arc;

pub use egress::{EgressFilter, MAX_USER_MTU};
pub use header::{Header, OFFLOAD_CHECKSUM, OFFLOAD_TCP, OFFLOAD_UDP};
pub use inbox::Room;
pub use link::Link;
pub use nic::Nic;
use pair::Pair;
use parking_lot::Mutex;
use ringlet_virtqueue::features;
pub use sink::{Counters, Sink};
pub use stream::Stream;
pub use tap::Tap;
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{VIRTIO_NET_F_MQ, VIRTIO_NET_F_MRG_RXBUF};
pub use wire::Wire;

use crate::roles;
use crate::runtime::{Activation, Counts, Device, Traffic, Worker};

/// The size of each queue.
pub const QUEUE_SIZE: u16 = 256;
/// The smallest MTU that virtio allows.
pub const MIN_MTU: u16 = 68;
/// The features that a data path may have. Others need more of a control queue than [`Nic`] has.
pub const DATA_PATH_FEATURES: u64 = OFFLOAD_CHECKSUM
    | OFFLOAD_TCP
    | OFFLOAD_UDP
    | 1 << VIRTIO_NET_F_MRG_RXBUF
    | 1 << VIRTIO_NET_F_MQ;
/// An Ethernet header with a VLAN tag.
const LINK_HEADER: usize = 18;
/// The longest frame, which is an IPv6 packet of the largest size.
const MAX_FRAME: usize = LINK_HEADER + 40 + u16::MAX as usize;

/// The data path of a network card.
pub struct Net {
    /// With a type parameter, the loop would be compiled in the caller's crate, and there for size.
    links: Vec<Arc<Mutex<dyn Link>>>,
    offloads: u64,
    traffic: Vec<Arc<Traffic>>,
    mtu: Option<u16>,
}

impl Net {
    /// A pair of queues for each link. Received packets over `mtu` are dropped, unless they are to
    /// be segmented.
    pub fn new(links: Vec<impl Link>, mtu: Option<u16>) -> Self {
        let traffic = Traffic::for_workers(links.len());
        let offloads = links.first().map_or(0, Link::offloads);
        let links = links.into_iter().map(|link| Arc::new(Mutex::new(link)) as _).collect();
        Self { links, offloads, traffic, mtu }
    }
}

impl Device for Net {
    fn id(&self) -> u32 {
        VIRTIO_ID_NET
    }

    fn features(&self) -> u64 {
        let several = u64::from(self.links.len() > 1) << VIRTIO_NET_F_MQ;
        self.offloads | several | 1 << VIRTIO_NET_F_MRG_RXBUF | features::IN_ORDER
    }

    fn queue_sizes(&self) -> Vec<u16> {
        vec![QUEUE_SIZE; 2 * self.links.len()]
    }

    fn counts(&self) -> Counts {
        Traffic::sum(&self.traffic, ["rx_frames", "rx_bytes", "tx_frames", "tx_bytes"])
    }

    fn workers(&self, &Activation { features, .. }: &Activation) -> Vec<Worker> {
        let worker = |(index, link): (usize, &Arc<Mutex<dyn Link>>)| {
            let pair = Pair::new(link.clone(), self.traffic[index].clone(), features, self.mtu);
            Worker::new("virtio-net", [2 * index, 2 * index + 1], pair).in_role(roles::NETWORK)
        };
        self.links.iter().enumerate().map(worker).collect()
    }
}
