//! The socket device (virtio 1.2, section 5.10), with Unix sockets as the host's ends.
//!
//! A host program connects to the device's socket, sends `CONNECT <port>\n` and reads
//! `OK <port>\n`. A guest's connection to port `n` of the host goes to the socket `<path>_<n>`.

mod connection;
mod host;
mod muxer;
pub mod packet;

use std::io;
use std::path::Path;
use std::sync::Arc;

pub use host::Connector;
use host::Host;
pub use muxer::MAX_CONNECTIONS;
use muxer::Muxer;
use ringlet_virtqueue::features;
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;

use crate::{Device, Worker};

/// Receive, transmit, and events, of which there are none to report.
pub const QUEUE_SIZES: [u16; 3] = [256, 256, 8];

/// Stream sockets between a guest and its host.
pub struct Vsock {
    guest_cid: u32,
    host: Arc<Host>,
}

impl Vsock {
    /// A device that listens at `socket`, if given, and is reachable through its [`Connector`].
    pub fn new(guest_cid: u32, socket: Option<&Path>) -> io::Result<Self> {
        Ok(Self { guest_cid, host: Arc::new(Host::new(socket)?) })
    }

    /// The way to the guest from inside this process.
    pub fn connector(&self) -> Connector {
        Connector::new(&self.host)
    }
}

impl Device for Vsock {
    fn id(&self) -> u32 {
        VIRTIO_ID_VSOCK
    }

    fn features(&self) -> u64 {
        features::IN_ORDER
    }

    fn queue_sizes(&self) -> Vec<u16> {
        QUEUE_SIZES.into()
    }

    fn config(&self) -> Vec<u8> {
        u64::from(self.guest_cid).to_le_bytes().to_vec()
    }

    fn workers(&self, _features: u64) -> Vec<Worker> {
        let muxer = Muxer::new(self.guest_cid.into(), self.host.clone());
        vec![Worker::new("virtio-vsock", [0, 1], muxer)]
    }
}
