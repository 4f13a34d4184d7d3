//! The vsock device (virtio 1.2, section 5.10). On the host, each connection ends in a Unix socket
//! or in an in-process pipe.

mod backlog;
mod client;
mod connection;
mod credit;
mod endpoints;
mod handshake;
mod host;
mod local;
mod muxer;
mod notifier;
pub mod packet;
mod pipe;
mod receive_buffers;
mod table;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use credit::MAX_CONNECTIONS;
use host::Host;
pub use local::{Connector, Listener};
use muxer::Muxer;
use packet::SocketType;
pub use pipe::Pipe;
use ringlet_sandbox::Rule;
use ringlet_sys::socket_file::{Inherited, SocketFile};
use ringlet_virtqueue::features;
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;

use crate::roles;
use crate::runtime::{Activation, Device, Worker};

/// The sizes of the receive, transmit and event virtqueues. The device sends no events.
pub const QUEUE_SIZES: [u16; 3] = [256, 256, 8];

const FEATURE_STREAM: u64 = 1 << 0;
const FEATURE_SEQPACKET: u64 = 1 << 1;
/// The device-specific feature bits.
pub const FEATURES: u64 = FEATURE_STREAM | FEATURE_SEQPACKET;

/// A Unix socket that is tied to one vsock port, so that no `CONNECT` handshake is needed.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Forward {
    /// The device listens at `path`, and forwards each client to the guest's `port`.
    ToGuest { path: PathBuf, port: u32, socket_type: SocketType },
    /// The guest's connections to the host's `port` go to `path`.
    ToHost { port: u32, path: PathBuf },
}

/// The device's optimizations. Benchmarks turn them off to measure each.
#[derive(Clone, Copy, Debug)]
pub struct Optimizations {
    /// Send a credit update only when the guest may be about to run out of credit.
    pub lazy_credit: bool,
    /// Send several of the guest's packets with one system call.
    pub gathered_writes: bool,
    /// Fill several of the guest's buffers with one system call.
    pub scattered_reads: bool,
}

impl Default for Optimizations {
    fn default() -> Self {
        Self { lazy_credit: true, gathered_writes: true, scattered_reads: true }
    }
}

/// How the host reaches a guest.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Where clients send `CONNECT <port>`. The guest reaches port `n` at `<socket>_<n>`.
    pub socket: Option<PathBuf>,
    /// Sockets that are tied to one port each.
    pub forwards: Vec<Forward>,
    /// Listeners to use in place of new ones.
    pub inherited: Inherited,
    /// All are on by default.
    pub optimizations: Optimizations,
}

impl Options {
    /// The sandbox rules that let the device remove its sockets when it is dropped.
    pub fn rules(&self) -> Vec<Rule> {
        let forwards = self.forwards.iter().filter_map(|forward| match forward {
            Forward::ToGuest { path, .. } => Some(path),
            Forward::ToHost { .. } => None,
        });
        self.socket.iter().chain(forwards).map(|path| Rule::to_remove(path)).collect()
    }
}

/// Why the device can't be created.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages document the variants")]
pub enum Error {
    #[error("can't use {} as a vsock socket", path.display())]
    Socket { path: PathBuf, source: io::Error },
    #[error("the host's vsock port {0} is forwarded twice")]
    Repeated(u32),
    #[error("can't create the vsock device")]
    System(#[from] io::Error),
}

impl Error {
    fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| Self::Socket { path: path.into(), source }
    }
}

/// `SOCK_STREAM` and `SOCK_SEQPACKET` connections between a guest and its host.
pub struct Vsock {
    guest_cid: u32,
    host: Arc<Host>,
    optimizations: Optimizations,
}

impl Vsock {
    /// A device that listens as `options` say, and is also reachable through its [`Connector`].
    pub fn new(guest_cid: u32, options: Options) -> Result<Self, Error> {
        let Options { socket, forwards, inherited, optimizations } = options;
        Ok(Self {
            guest_cid,
            host: Arc::new(Host::new(socket, forwards, &inherited)?),
            optimizations,
        })
    }

    /// The sockets at which the device listens.
    pub fn sockets(&self) -> impl Iterator<Item = Arc<SocketFile>> {
        self.host.listeners.iter().map(|listener| listener.socket.clone())
    }

    /// A handle for making connections from inside this process.
    pub fn connector(&self) -> Connector {
        Connector::new(&self.host)
    }
}

impl Device for Vsock {
    fn id(&self) -> u32 {
        VIRTIO_ID_VSOCK
    }

    fn features(&self) -> u64 {
        FEATURES | features::IN_ORDER
    }

    fn queue_sizes(&self) -> Vec<u16> {
        QUEUE_SIZES.into()
    }

    fn config(&self) -> Vec<u8> {
        u64::from(self.guest_cid).to_le_bytes().to_vec()
    }

    fn workers(&self, &Activation { features, .. }: &Activation) -> Vec<Worker> {
        let has_seqpacket = features & FEATURE_SEQPACKET != 0;
        let muxer =
            Muxer::new(self.guest_cid.into(), has_seqpacket, self.host.clone(), self.optimizations);
        vec![Worker::new("virtio-vsock", [0, 1], muxer).in_role(roles::SOCKETS)]
    }
}
