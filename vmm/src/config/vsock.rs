//! The config of the vsock device.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Source;
use super::check::check_exactly_one;
use crate::error::{Result, invalid};

/// The first CID that is not reserved.
const DEFAULT_CID: u32 = 3;

/// The guest's vsock address, and the Unix sockets through which the host reaches it.
///
/// The process that runs the VM needs no socket: see [`Vm::vsock`](crate::Vm::vsock).
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename = "Vsock", default = "Vsock::defaults")]
#[must_use]
pub struct Vsock {
    /// The guest's address, from 3 up. A vhost-user daemon chooses it itself.
    #[serde(rename = "cid", skip_serializing_if = "Option::is_none")]
    pub(crate) cid: Option<u32>,
    /// The Unix socket to create for clients of the host, or else the vhost-user daemon's socket.
    #[serde(rename = "socket")]
    pub(crate) socket: Option<Source>,
    /// Have the host kernel's vhost-vsock serve the device, for AF_VSOCK clients. Ringlet's own.
    #[serde(rename = "vhost")]
    pub(crate) vhost: bool,
    /// Use a vhost-user daemon. Ringlet's own.
    #[serde(rename = "vhost_user", skip_serializing_if = "std::ops::Not::not")]
    pub(crate) vhost_user: bool,
    /// The device's name in the API. Ringlet chooses one by default.
    #[serde(rename = "id")]
    pub(crate) id: String,
    #[serde(rename = "_forwards")]
    #[cfg_attr(test, schemars(skip))]
    pub(crate) forwards: Vec<VsockForward>,
    /// Whether [`socket`](Self::socket) was called on a vhost-user device, which is an error.
    #[serde(skip)]
    has_extra_socket: bool,
}

/// A Unix socket that stands for one vsock port, so that its clients need no handshake.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename = "VsockForward")]
pub(crate) struct VsockForward {
    /// Listen on the socket, and connect each client to this port of the guest.
    #[serde(rename = "to_guest")]
    pub to_guest: Option<u32>,
    /// Instead, connect the guest to the listener at the socket when it connects to this host port.
    #[serde(rename = "to_host")]
    pub to_host: Option<u32>,
    /// The Unix socket.
    #[serde(rename = "socket")]
    pub socket: Source,
    /// With to_guest, use SOCK_SEQPACKET on both sides.
    #[serde(rename = "seqpacket")]
    pub seqpacket: Option<bool>,
}

impl VsockForward {
    pub(crate) fn check(&self) -> Result<()> {
        check_exactly_one(&[
            ("to_guest", self.to_guest.is_some()),
            ("to_host", self.to_host.is_some()),
        ])?;
        if self.to_host.is_some() && self.seqpacket.is_some() {
            invalid!("the guest chooses the type; leave out `seqpacket=`");
        }
        Ok(())
    }
}

/// A device with the first CID that is not reserved.
impl Default for Vsock {
    fn default() -> Self {
        Self::new(DEFAULT_CID)
    }
}

impl Vsock {
    fn defaults() -> Self {
        Self {
            cid: None,
            socket: None,
            vhost: false,
            vhost_user: false,
            id: String::new(),
            forwards: Vec::new(),
            has_extra_socket: false,
        }
    }

    /// Gives the guest the address `cid`, from 3 up.
    pub fn new(cid: u32) -> Self {
        Self { cid: Some(cid), ..Self::defaults() }
    }

    /// The device of the vhost-user daemon at `socket`, which decides everything else. Only a guest
    /// with its own init can have such a device.
    pub fn vhost_user(socket: impl Into<PathBuf>) -> Self {
        Self { vhost_user: true, socket: Some(Source::from_path(socket)), ..Self::defaults() }
    }

    /// Has the host kernel's vhost-vsock serve the device. Programs of the host then use `AF_VSOCK`,
    /// and no other VM on the host may have this CID. Only a guest with its own init can have such a
    /// device. The virtqueues are packed only if the host's kernel supports it.
    pub fn vhost(self, vhost: bool) -> Self {
        Self { vhost, ..self }
    }

    /// Listens at `path`, where a client sends `CONNECT <port>\n` and reads `OK <n>\n`. The guest's
    /// connections to the host's port `n` go to the Unix socket `<path>_<n>`.
    pub fn socket(self, path: impl Into<PathBuf>) -> Self {
        Self { socket: Some(Source::from_path(path)), has_extra_socket: self.vhost_user, ..self }
    }

    /// Listens at `path`, and connects each client to the guest's stream `port` with no handshake.
    pub fn forward_to_guest(self, port: u32, path: impl Into<PathBuf>) -> Self {
        let socket = Source::from_path(path);
        self.forward(VsockForward { to_guest: Some(port), to_host: None, socket, seqpacket: None })
    }

    /// Like [`forward_to_guest`](Self::forward_to_guest), with `SOCK_SEQPACKET` on both sides.
    pub fn forward_seqpacket_to_guest(self, port: u32, path: impl Into<PathBuf>) -> Self {
        let socket = Source::from_path(path);
        let seqpacket = Some(true);
        self.forward(VsockForward { to_guest: Some(port), to_host: None, socket, seqpacket })
    }

    /// Forwards the guest's connections to the host's `port`, of either socket type, to the listener
    /// at `path`.
    pub fn forward_to_host(self, port: u32, path: impl Into<PathBuf>) -> Self {
        let socket = Source::from_path(path);
        self.forward(VsockForward { to_guest: None, to_host: Some(port), socket, seqpacket: None })
    }

    pub(crate) fn forward(mut self, forward: VsockForward) -> Self {
        self.forwards.push(forward);
        self
    }

    pub(crate) fn guest_cid(&self) -> u32 {
        self.cid.unwrap_or(DEFAULT_CID)
    }

    /// The socket of the vhost-user daemon, if the device has one.
    pub(crate) fn daemon_socket(&self) -> Option<&Path> {
        if self.vhost_user { self.socket.as_deref() } else { None }
    }

    /// Fails unless the keys that the backend needs are given, and no others.
    pub(crate) fn check_backend(&self) -> Result<()> {
        match (self.vhost_user, self.cid) {
            (true, Some(_)) => invalid!("a daemon chooses the CID itself; leave out `cid=`"),
            (true, None) if self.socket.is_none() => invalid!("`socket=` is missing"),
            (false, None) if !self.vhost => invalid!("`cid=` is missing"),
            _ => Ok(()),
        }
    }

    pub(super) fn check(&self, has_agent: bool) -> Result<()> {
        self.check_backend()?;
        if let Some(cid @ (0..=2 | u32::MAX)) = self.cid {
            invalid!("the vsock CID {cid} is reserved; choose one from 3 to {}", u32::MAX - 1);
        }
        if (self.vhost_user || self.vhost) && has_agent {
            invalid!("commands travel over vsock, so a VM that takes them serves it itself");
        }
        if self.vhost_user && (self.has_extra_socket || !self.forwards.is_empty()) {
            invalid!("a daemon decides where vsock leads; give such options to the daemon");
        }
        if self.vhost && (self.socket.is_some() || !self.forwards.is_empty()) {
            invalid!("with vhost=on the host uses AF_VSOCK; leave out Unix sockets and daemons");
        }
        self.forwards.iter().try_for_each(VsockForward::check)
    }
}
