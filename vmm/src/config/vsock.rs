//! The description of the socket device.

use std::path::PathBuf;

use ringlet_devices::vsock::packet::SocketType;
use ringlet_devices::vsock::{Forward, Options};

use super::Init;
use crate::Result;
use crate::error::invalid;

/// The guest's vsock address, and the Unix sockets through which the host reaches it.
///
/// This process needs none of those: see [`Vm::vsock`](crate::Vm::vsock).
#[derive(Clone, Debug)]
#[must_use]
pub struct Vsock {
    pub(crate) id: String,
    pub(crate) cid: u32,
    pub(crate) options: Options,
    pub(crate) daemon: Option<PathBuf>,
    pub(crate) vhost: bool,
}

/// The first address that is not reserved.
impl Default for Vsock {
    fn default() -> Self {
        Self::new(3)
    }
}

impl Vsock {
    /// Gives the guest the address `cid`, from 3 up.
    pub fn new(cid: u32) -> Self {
        Self { id: String::new(), cid, options: Options::default(), daemon: None, vhost: false }
    }

    /// The device of the vhost-user daemon at `socket`, which decides all else. Only a guest with
    /// its own init can have one.
    pub fn vhost_user(socket: impl Into<PathBuf>) -> Self {
        Self { daemon: Some(socket.into()), ..Self::default() }
    }

    /// Has the host's kernel serve the device, with vhost-vsock. Programs of the host then use
    /// `AF_VSOCK`, and no other VM there may have this CID. Only a guest with its own init can have
    /// one. The rings are packed only if that kernel offers it.
    pub fn vhost(self, vhost: bool) -> Self {
        Self { vhost, ..self }
    }

    /// Listens at `path`, where a client sends `CONNECT <port>\n` and reads `OK <n>\n`. The guest's
    /// connections to the host's port `n` go to the Unix socket `<path>_<n>`.
    pub fn socket(mut self, path: impl Into<PathBuf>) -> Self {
        self.options.socket = Some(path.into());
        self
    }

    fn forward(mut self, forward: Forward) -> Self {
        self.options.forwards.push(forward);
        self
    }

    /// Listens at `path`, and joins each client to the guest's stream `port` with no handshake.
    pub fn forward_to_guest(self, port: u32, path: impl Into<PathBuf>) -> Self {
        self.forward(Forward::ToGuest { path: path.into(), port, socket_type: SocketType::Stream })
    }

    /// The same with `SOCK_SEQPACKET` on both sides.
    pub fn forward_seqpacket_to_guest(self, port: u32, path: impl Into<PathBuf>) -> Self {
        let socket_type = SocketType::Seqpacket;
        self.forward(Forward::ToGuest { path: path.into(), port, socket_type })
    }

    /// Joins the guest's connections to the host's `port`, of either type, to the listener at `path`.
    pub fn forward_to_host(self, port: u32, path: impl Into<PathBuf>) -> Self {
        self.forward(Forward::ToHost { port, path: path.into() })
    }

    pub(super) fn check(&self, init: &Init) -> Result<()> {
        if let cid @ (0..=2 | u32::MAX) = self.cid {
            invalid!("the vsock CID {cid} is reserved; choose one from 3 to {}", u32::MAX - 1);
        }
        if (self.daemon.is_some() || self.vhost) && matches!(init, Init::Agent(_)) {
            invalid!("commands travel over vsock, so a VM that takes them serves it itself");
        }
        let Options { socket, forwards, .. } = &self.options;
        if self.daemon.is_some() && (socket.is_some() || !forwards.is_empty()) {
            invalid!("a daemon decides where vsock leads; give such options to the daemon");
        }
        if self.vhost && (self.daemon.is_some() || socket.is_some() || !forwards.is_empty()) {
            invalid!("with vhost=on the host uses AF_VSOCK; leave out Unix sockets and daemons");
        }
        Ok(())
    }
}
