//! The description of a network card.

use std::net::{IpAddr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use ringlet_agent::protocol::Prefix;
use ringlet_devices::net::{MIN_MTU, OFFLOAD_CHECKSUM, OFFLOAD_TCP, OFFLOAD_UDP};

use super::Init;
use super::check::check_queues;
use crate::error::invalid;
use crate::{Result, passt};

/// A network card, and what it is connected to.
#[derive(Clone, Debug)]
#[must_use]
pub struct Network {
    pub(crate) id: String,
    pub(crate) connection: Connection,
    pub(crate) published: Vec<(SocketAddrV4, u16)>,
    pub(crate) addresses: Vec<Prefix>,
    pub(crate) routes: Vec<(Prefix, Option<IpAddr>)>,
    pub(crate) mac: Option<[u8; 6]>,
    pub(crate) mtu: Option<u16>,
    pub(crate) pairs: u16,
    /// The offloads that are turned off, as feature bits.
    pub(crate) declined: u64,
    pub(crate) vhost: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Connection {
    User,
    Tap(String),
    TapQueues(Arc<[OwnedFd]>),
    VhostUser(PathBuf),
}

impl Network {
    fn new(connection: Connection) -> Self {
        let (id, published, addresses, routes, mac, mtu) = Default::default();
        Self {
            id,
            connection,
            published,
            addresses,
            routes,
            mac,
            mtu,
            pairs: 1,
            declined: 0,
            vhost: false,
        }
    }

    /// IPv4 through the host's own sockets, which takes the program `passt` and no privilege. The
    /// guest is 10.0.2.15: a VM that takes commands is set up so, and any other can ask by DHCP.
    ///
    /// It doesn't reach the host's loopback, link-local addresses or a cloud's metadata service.
    pub fn user() -> Self {
        Self { mtu: Some(passt::MAX_MTU), ..Self::new(Connection::User) }
    }

    /// The tap interface `name`, which is made if need be, and brought up.
    pub fn tap(name: impl Into<String>) -> Self {
        Self::new(Connection::Tap(name.into()))
    }

    /// A tap that is open with `IFF_TAP | IFF_NO_PI | IFF_VNET_HDR`, once for each pair of queues.
    pub fn tap_queues(queues: impl IntoIterator<Item = OwnedFd>) -> Self {
        let queues: Arc<[_]> = queues.into_iter().collect();
        let pairs = queues.len().try_into().unwrap_or(u16::MAX);
        Self { pairs, ..Self::new(Connection::TapQueues(queues)) }
    }

    /// The vhost-user daemon at `socket`.
    pub fn vhost_user(socket: impl Into<PathBuf>) -> Self {
        Self::new(Connection::VhostUser(socket.into()))
    }

    /// Forwards TCP connections from the address `host` to a port of the guest. Only a
    /// [`user`](Self::user) network can.
    pub fn publish(mut self, host: SocketAddrV4, guest_port: u16) -> Self {
        self.published.push((host, guest_port));
        self
    }

    /// Gives the guest's interface an IP address, in a network whose prefix has so many `bits`. Only
    /// a VM that takes commands sets this up.
    pub fn address(mut self, address: IpAddr, bits: u8) -> Self {
        self.addresses.push((address, bits));
        self
    }

    /// Likewise, has the guest reach a network through this interface, and a `gateway` if given. The
    /// default route has a prefix of 0 `bits`.
    pub fn route(mut self, network: IpAddr, bits: u8, gateway: Option<IpAddr>) -> Self {
        self.routes.push(((network, bits), gateway));
        self
    }

    /// The card's address. The default is a random local one.
    pub fn mac(self, mac: [u8; 6]) -> Self {
        Self { mac: Some(mac), ..self }
    }

    /// The MTU of the guest's interface, and of a tap that is opened by name.
    pub fn mtu(self, mtu: u16) -> Self {
        Self { mtu: Some(mtu), ..self }
    }

    /// The number of pairs of a receive and a transmit queue, from 1 to 32.
    pub fn queue_pairs(self, pairs: u16) -> Self {
        Self { pairs, ..self }
    }

    /// Has the host's kernel move the frames of a tap, with vhost-net. The rings are then packed
    /// only if that kernel offers it.
    pub fn vhost(self, vhost: bool) -> Self {
        Self { vhost, ..self }
    }

    /// Whether checksums may be left to the receiver, as by default. The other offloads need this.
    pub fn checksum_offload(self, on: bool) -> Self {
        self.offload(OFFLOAD_CHECKSUM, on)
    }

    /// Whether TCP segmentation may be left to the receiver, as by default.
    pub fn tcp_offload(self, on: bool) -> Self {
        self.offload(OFFLOAD_TCP, on)
    }

    /// Whether UDP fragmentation may be left to the receiver, as by default.
    pub fn udp_offload(self, on: bool) -> Self {
        self.offload(OFFLOAD_UDP, on)
    }

    fn offload(self, features: u64, on: bool) -> Self {
        Self {
            declined: if on { self.declined & !features } else { self.declined | features },
            ..self
        }
    }

    pub(crate) fn withheld_features(&self) -> u64 {
        let dependents = OFFLOAD_TCP | OFFLOAD_UDP;
        self.declined | if self.declined & OFFLOAD_CHECKSUM != 0 { dependents } else { 0 }
    }

    pub(crate) fn is_user(&self) -> bool {
        matches!(self.connection, Connection::User)
    }

    pub(crate) fn is_set_up_by_agent(&self) -> bool {
        self.is_user() || self.addresses.len() + self.routes.len() > 0
    }

    fn check_addresses(&self, init: &Init) -> Result<()> {
        let addresses = self.addresses.iter().map(|&prefix| (prefix, None));
        for ((address, bits), gateway) in addresses.chain(self.routes.iter().copied()) {
            if matches!(init, Init::Own { .. }) {
                invalid!(
                    "a guest with its own init sets its network up itself; leave out {address}"
                );
            } else if bits > if address.is_ipv4() { 32 } else { 128 } {
                invalid!("the prefix of {address}/{bits} is longer than its address");
            } else if gateway.is_some_and(|it| it.is_ipv4() != address.is_ipv4()) {
                invalid!("the gateway for {address}/{bits} must have the same version of IP");
            }
        }
        Ok(())
    }

    pub(super) fn check(&self, init: &Init) -> Result<()> {
        self.check_addresses(init)?;
        check_queues("a network card", 2 * usize::from(self.pairs))?;
        let max_mtu = if self.is_user() { passt::MAX_MTU } else { u16::MAX };
        if let Some(mtu) = self.mtu.filter(|mtu| !(MIN_MTU..=max_mtu).contains(mtu)) {
            invalid!("this network's MTU is from {MIN_MTU} to {max_mtu}, not {mtu}");
        }
        if self.mac.is_some_and(|mac| mac[0] & 1 != 0 || mac == [0; 6]) {
            invalid!("a card's MAC address is not zero, and its first byte is even");
        }
        match &self.connection {
            Connection::User | Connection::VhostUser(_) if self.vhost => {
                invalid!("the kernel's vhost serves only taps; give a tap, or leave out vhost=on");
            }
            Connection::User if self.pairs > 1 => invalid!("a user network has one pair of queues"),
            Connection::TapQueues(queues) if queues.len() != usize::from(self.pairs) => {
                invalid!("{} pairs of queues take as many descriptors of the tap", self.pairs);
            }
            _ => self.check_published(),
        }
    }

    fn check_published(&self) -> Result<()> {
        for (index, &(host, guest_port)) in self.published.iter().enumerate() {
            if !self.is_user() {
                invalid!("only a user network can publish ports");
            }
            if host.port() == 0 || guest_port == 0 {
                invalid!("a published port is from 1 to 65535");
            }
            if self.published[..index].iter().any(|(other, _)| other.port() == host.port()) {
                invalid!("the host's port {} is published twice", host.port());
            }
        }
        Ok(())
    }
}
