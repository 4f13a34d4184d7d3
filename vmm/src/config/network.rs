//! The config of a network card.

use std::net::{IpAddr, SocketAddrV4};
use std::os::fd::{OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use ringlet_devices::net::firewall::AllowRule;
use ringlet_devices::net::firewall::Policy;
use ringlet_devices::net::{MIN_MTU, OFFLOAD_CHECKSUM, OFFLOAD_TCP, OFFLOAD_UDP, QUEUE_SIZE};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::check::{check_queue_size, check_queues, check_vhost_user_keys};
use super::formats::{describe_format, parse_scalar};
use super::{RateLimit, Source};
use crate::error::{Result, invalid};
use crate::passt;

/// An IP address, and the length of its network's prefix in bits.
type Prefix = (IpAddr, u8);

/// A network card, and its backend.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename = "Net", default = "Network::defaults")]
#[must_use]
pub struct Network {
    /// A tap interface, which is created if need be, and brought up. By default a new one, such as vmtap0.
    #[serde(rename = "tap")]
    pub(crate) tap: Option<String>,
    /// Instead of a name, an open fd of the tap for each queue pair. The API takes them by SCM_RIGHTS.
    #[serde(rename = "fds", skip_serializing)]
    pub(crate) fd_numbers: Vec<RawFd>,
    /// The card's MAC address. By default a random, locally administered one.
    #[serde(rename = "mac", with = "Mac")]
    pub(crate) mac: Option<[u8; 6]>,
    /// An IP address for the host's end of a tap that is given by name.
    #[serde(rename = "ip", with = "Ip")]
    host_address: Option<IpAddr>,
    /// The netmask of that address. By default 24 bits, or 64 for IPv6.
    #[serde(rename = "mask", with = "Ip")]
    host_mask: Option<IpAddr>,
    /// The MAC address of the host's end.
    #[serde(rename = "host_mac", with = "Mac")]
    pub(crate) host_mac: Option<[u8; 6]>,
    /// The MTU of the guest's interface, and of a tap that is given by name.
    #[serde(rename = "mtu")]
    pub(crate) mtu: Option<u16>,
    /// Receive and transmit queues together: an even number up to 64. By default 2, or 2 for each fd.
    #[serde(rename = "num_queues", with = "QueuePairs")]
    pub(crate) pairs: Option<u16>,
    /// The size of each virtqueue: a power of two from 32 to 1024.
    #[serde(rename = "queue_size")]
    pub(crate) queue_size: u16,
    /// A limit on each direction.
    #[serde(rename = "rate_limiter_config")]
    pub(crate) rate_limit: Option<RateLimit>,
    /// The id of a group whose limit the card shares, instead of having its own. Ringlet's own.
    #[serde(rename = "rate_limit_group")]
    pub(crate) rate_limit_group: Option<String>,
    /// Have the host kernel's vhost-net move the tap's frames. Ringlet's own.
    #[serde(rename = "vhost")]
    pub(crate) vhost: bool,
    /// Use a vhost-user daemon instead of a tap.
    #[serde(rename = "vhost_user")]
    pub(crate) vhost_user: bool,
    /// The daemon's socket.
    #[serde(rename = "vhost_socket")]
    pub(crate) socket: Option<Source>,
    /// Offer checksum offload, which the other offloads need.
    #[serde(rename = "offload_csum")]
    pub(crate) checksum_offload: bool,
    /// Offer TCP segmentation offload.
    #[serde(rename = "offload_tso")]
    pub(crate) tcp_offload: bool,
    /// Offer UDP fragmentation offload.
    #[serde(rename = "offload_ufo")]
    pub(crate) udp_offload: bool,
    /// The device's name in the API. Ringlet chooses one by default.
    #[serde(rename = "id")]
    pub(crate) id: String,
    /// Whether the backend is passt.
    #[serde(rename = "_user")]
    is_user: bool,
    /// Each host address that passt listens on, with the guest's port.
    #[serde(rename = "_published")]
    pub(crate) published: Vec<(SocketAddrV4, u16)>,
    #[serde(rename = "_published_udp")]
    pub(crate) published_udp: Vec<(SocketAddrV4, u16)>,
    /// With `None`, the guest has no allow-list.
    #[serde(rename = "_allowed")]
    #[cfg_attr(test, schemars(skip))]
    pub(crate) allowed: Option<Vec<AllowRule>>,
    #[serde(rename = "_host_ports")]
    pub(crate) host_ports: Vec<u16>,
    #[serde(rename = "_addresses")]
    pub(crate) addresses: Vec<Prefix>,
    /// Each destination, with its gateway.
    #[serde(rename = "_routes")]
    pub(crate) routes: Vec<(Prefix, Option<IpAddr>)>,
    /// Whether the guest can be asked to announce itself after a migration.
    #[serde(rename = "_announces")]
    pub(crate) announces: bool,
    /// Deserializing never fills this, so no JSON and no snapshot can name one of this process's fds.
    #[serde(skip)]
    tap_fds: Arc<[OwnedFd]>,
}

/// A network card's backend.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Connection<'a> {
    User,
    Tap(&'a str),
    /// Empty in a config from a snapshot.
    TapFds(&'a [OwnedFd]),
    VhostUser(&'a Path),
}

impl Network {
    fn defaults() -> Self {
        Self {
            tap: None,
            fd_numbers: Vec::new(),
            announces: false,
            mac: None,
            host_address: None,
            host_mask: None,
            host_mac: None,
            rate_limit: None,
            rate_limit_group: None,
            mtu: None,
            pairs: None,
            queue_size: QUEUE_SIZE,
            vhost: false,
            vhost_user: false,
            socket: None,
            checksum_offload: true,
            tcp_offload: true,
            udp_offload: true,
            id: String::new(),
            is_user: false,
            published: Vec::new(),
            published_udp: Vec::new(),
            allowed: None,
            host_ports: Vec::new(),
            addresses: Vec::new(),
            routes: Vec::new(),
            tap_fds: Arc::default(),
        }
    }

    /// A network through the host's own sockets, which needs the program `passt` and no privilege. The
    /// guest is 10.0.2.15: Ringlet's agent sets that up, and any other init can ask by DHCP. The agent
    /// also sets up IPv6 if the host has it.
    ///
    /// The guest can't reach the host's loopback, link-local addresses or a cloud's metadata service.
    pub fn user() -> Self {
        Self { is_user: true, mtu: Some(passt::MAX_MTU), ..Self::defaults() }
    }

    /// The tap interface `name`, which is created if need be, and brought up. An empty name makes a new
    /// tap, such as `vmtap0`.
    pub fn tap(name: impl Into<String>) -> Self {
        Self { tap: Some(name.into()), ..Self::defaults() }
    }

    /// A tap that is open with `IFF_TAP | IFF_NO_PI | IFF_VNET_HDR`, once for each queue pair.
    pub fn tap_queues(queues: impl IntoIterator<Item = OwnedFd>) -> Self {
        Self::defaults().with_tap_fds(queues.into_iter().collect())
    }

    /// The vhost-user daemon at `socket`.
    pub fn vhost_user(socket: impl Into<PathBuf>) -> Self {
        Self { vhost_user: true, socket: Some(Source::from_path(socket)), ..Self::defaults() }
    }

    /// Forwards TCP connections from the address `host` to a port of the guest. Only a
    /// [`user`](Self::user) network can do that.
    pub fn publish(mut self, host: SocketAddrV4, guest_port: u16) -> Self {
        self.published.push((host, guest_port));
        self
    }

    /// Like [`publish`](Self::publish), for UDP.
    pub fn publish_udp(mut self, host: SocketAddrV4, guest_port: u16) -> Self {
        self.published_udp.push((host, guest_port));
        self
    }

    /// Lets the guest of a [`user`](Self::user) network reach and look up nothing but what these rules,
    /// and those of earlier calls, allow. The host enforces that.
    pub fn allow_only(mut self, rules: impl IntoIterator<Item = AllowRule>) -> Self {
        self.allowed.get_or_insert_default().extend(rules);
        self
    }

    /// Lets the guest of a [`user`](Self::user) network reach one TCP and UDP port of the host's
    /// loopback, at 10.0.2.2. Commands also find it at `host.ringlet.internal`, and over TCP at the
    /// guest's own `localhost`.
    pub fn host_port(mut self, port: u16) -> Self {
        if !self.host_ports.contains(&port) {
            self.host_ports.push(port);
        }
        self
    }

    /// Gives the guest's interface an IP address, with a prefix length of `bits`. Only a VM that
    /// takes commands sets this up.
    pub fn address(mut self, address: IpAddr, bits: u8) -> Self {
        self.addresses.push((address, bits));
        self
    }

    /// Gives the guest a route to `network` through this interface, via `gateway` if there is one.
    /// The default route has 0 `bits`. Only a VM that takes commands sets this up.
    pub fn route(mut self, network: IpAddr, bits: u8, gateway: Option<IpAddr>) -> Self {
        self.routes.push(((network, bits), gateway));
        self
    }

    /// The card's MAC address. The default is a random, locally administered one.
    pub fn mac(self, mac: [u8; 6]) -> Self {
        Self { mac: Some(mac), ..self }
    }

    /// The MTU of the guest's interface, and of a tap that is given by name.
    pub fn mtu(self, mtu: u16) -> Self {
        Self { mtu: Some(mtu), ..self }
    }

    /// Gives the host's end of a tap that is given by name this address and netmask.
    pub fn host_address(self, address: IpAddr, mask: IpAddr) -> Self {
        Self { host_address: Some(address), host_mask: Some(mask), ..self }
    }

    /// The size of each virtqueue: a power of two from 32 to 1024, by default 256.
    pub fn queue_size(self, size: u16) -> Self {
        Self { queue_size: size, ..self }
    }

    /// Limits each direction.
    pub fn rate_limit(self, limit: RateLimit) -> Self {
        Self { rate_limit: Some(limit), ..self }
    }

    /// Shares the limit of a [group](crate::VmBuilder::rate_limit_group) with its other cards.
    pub fn rate_limit_group(self, id: impl Into<String>) -> Self {
        Self { rate_limit_group: Some(id.into()), ..self }
    }

    /// The number of pairs of a receive and a transmit queue, from 1 to 32.
    pub fn queue_pairs(self, pairs: u16) -> Self {
        Self { pairs: Some(pairs), ..self }
    }

    /// Has the host kernel's vhost-net move a tap's frames. The virtqueues are then packed only if
    /// that kernel supports it.
    pub fn vhost(self, vhost: bool) -> Self {
        Self { vhost, ..self }
    }

    /// Whether checksum offload is offered, as it is by default. The other offloads need it.
    pub fn checksum_offload(self, on: bool) -> Self {
        Self { checksum_offload: on, ..self }
    }

    /// Whether TCP segmentation offload is offered, as it is by default.
    pub fn tcp_offload(self, on: bool) -> Self {
        Self { tcp_offload: on, ..self }
    }

    /// Whether UDP fragmentation offload is offered, as it is by default.
    pub fn udp_offload(self, on: bool) -> Self {
        Self { udp_offload: on, ..self }
    }

    /// Sets the tap's fds, which also give the default number of queue pairs.
    pub(crate) fn with_tap_fds(mut self, fds: Vec<OwnedFd>) -> Self {
        self.pairs.get_or_insert(fds.len().try_into().unwrap_or(u16::MAX));
        Self { tap_fds: fds.into(), ..self }
    }

    /// Makes this a [`user`](Self::user) network.
    pub(crate) fn into_user(self) -> Self {
        Self { is_user: true, mtu: self.mtu.or(Some(passt::MAX_MTU)), ..self }
    }

    /// Gives a card for which a user has named no backend a new tap.
    pub(crate) fn default_to_new_tap(&mut self) {
        if !self.is_user && !self.vhost_user && self.socket.is_none() && self.tap_fds.is_empty() {
            self.tap.get_or_insert_default();
        }
    }

    /// The address of the host's end, with the length of its prefix.
    pub(crate) fn host_prefix(&self) -> Result<Option<Prefix>> {
        let (address, mask) = match (self.host_address, self.host_mask) {
            (None, None) => return Ok(None),
            (None, Some(_)) => invalid!("`mask=` goes with `ip=`"),
            (Some(address), None) => {
                return Ok(Some((address, if address.is_ipv4() { 24 } else { 64 })));
            }
            (Some(address), Some(mask)) => (address, mask),
        };
        let bits = match mask {
            IpAddr::V4(mask) => u128::from(mask.to_bits()) << 96,
            IpAddr::V6(mask) => mask.to_bits(),
        };
        if address.is_ipv4() != mask.is_ipv4() || bits.leading_ones() != bits.count_ones() {
            invalid!("{mask} is no netmask for {address}; one for IPv4 is like 255.255.255.0");
        }
        Ok(Some((address, bits.leading_ones() as u8)))
    }

    pub(crate) fn connection(&self) -> Connection<'_> {
        match (&self.socket, &self.tap) {
            _ if self.is_user => Connection::User,
            (Some(socket), _) if self.vhost_user => Connection::VhostUser(socket),
            (_, Some(name)) => Connection::Tap(name),
            (_, None) => Connection::TapFds(&self.tap_fds),
        }
    }

    pub(crate) fn policy(&self) -> Policy {
        Policy {
            allowed: self.allowed.clone(),
            host_ports: self.host_ports.clone(),
            published_udp_ports: self.published_udp.iter().map(|&(_, port)| port).collect(),
        }
    }

    pub(crate) fn pair_count(&self) -> u16 {
        self.pairs.unwrap_or(1)
    }

    /// The virtio feature bits of the offloads that are not offered.
    pub(crate) fn withheld_features(&self) -> u64 {
        let mut withheld = 0;
        for (is_on, features) in [
            (self.checksum_offload, OFFLOAD_CHECKSUM | OFFLOAD_TCP | OFFLOAD_UDP),
            (self.tcp_offload, OFFLOAD_TCP),
            (self.udp_offload, OFFLOAD_UDP),
        ] {
            if !is_on {
                withheld |= features;
            }
        }
        withheld
    }

    pub(crate) fn is_user(&self) -> bool {
        self.is_user
    }

    pub(crate) fn is_set_up_by_agent(&self) -> bool {
        self.is_user || !self.addresses.is_empty() || !self.routes.is_empty()
    }

    /// Fails unless the keys name exactly one backend.
    pub(crate) fn check_backend(&self) -> Result<()> {
        if self.is_user {
            if self.tap.is_some() || self.socket.is_some() || !self.tap_fds.is_empty() {
                invalid!("a user network has no tap and no socket");
            }
            return Ok(());
        }
        let local = [("tap", self.tap.is_some()), ("fd", !self.tap_fds.is_empty())];
        check_vhost_user_keys(self.vhost_user, &self.socket, &local)
    }

    pub(super) fn check(&self, has_agent: bool) -> Result<()> {
        self.check_addresses(has_agent)?;
        let pairs = usize::from(self.pair_count());
        check_queues("a network card", 2 * pairs)?;
        self.check_backend()?;
        check_queue_size(self.queue_size)?;
        if (self.host_prefix()?.is_some() || self.host_mac.is_some()) && self.tap.is_none() {
            invalid!("`ip=`, `mask=` and `host_mac=` are only for a tap that Ringlet opens itself");
        }
        let max_mtu = if self.is_user { passt::MAX_MTU } else { u16::MAX };
        if let Some(mtu) = self.mtu
            && !(MIN_MTU..=max_mtu).contains(&mtu)
        {
            invalid!("this network's MTU is from {MIN_MTU} to {max_mtu}, not {mtu}");
        }
        if self.mac.is_some_and(|mac| mac[0] & 1 != 0 || mac == [0; 6]) {
            invalid!("a card's MAC address is not zero, and its first byte is even");
        }
        match self.connection() {
            Connection::User | Connection::VhostUser(_) if self.vhost => {
                invalid!("the kernel's vhost serves only taps; give a tap, or leave out vhost=on");
            }
            Connection::User if pairs > 1 => invalid!("a user network has one pair of queues"),
            Connection::TapFds(fds) if fds.len() != pairs => {
                invalid!("{pairs} pairs of queues take as many file descriptors of the tap");
            }
            _ => self.check_ports(),
        }
    }

    fn check_addresses(&self, has_agent: bool) -> Result<()> {
        let addresses = self.addresses.iter().map(|&prefix| (prefix, None));
        for ((address, bits), gateway) in addresses.chain(self.routes.iter().copied()) {
            if !has_agent {
                invalid!(
                    "a guest with its own init sets its network up itself; leave out {address}"
                );
            }
            if bits > if address.is_ipv4() { 32 } else { 128 } {
                invalid!("the prefix of {address}/{bits} is longer than its address");
            }
            if gateway.is_some_and(|gateway| gateway.is_ipv4() != address.is_ipv4()) {
                invalid!("the gateway for {address}/{bits} must have the same version of IP");
            }
        }
        Ok(())
    }

    fn check_ports(&self) -> Result<()> {
        if !self.is_user && (self.policy().needs_firewall() || !self.published.is_empty()) {
            invalid!(
                "only a user network can publish ports, open the host's or have an allow-list"
            );
        }
        if self.host_ports.contains(&0) {
            invalid!("a port of the host is from 1 to 65535");
        }
        for published in [&self.published, &self.published_udp] {
            for (index, &(host, guest_port)) in published.iter().enumerate() {
                if host.port() == 0 || guest_port == 0 {
                    invalid!("a published port is from 1 to 65535");
                }
                if published[..index].iter().any(|(other, _)| other.port() == host.port()) {
                    invalid!("the host's port {} is published twice", host.port());
                }
            }
        }
        if let Some((_, port)) =
            self.published.iter().find(|(_, port)| self.host_ports.contains(port))
        {
            invalid!("the guest's port {port} leads to the host, and so can't be published");
        }
        Ok(())
    }
}

/// An optional IP address, as text in snapshots too.
struct Ip;
describe_format!(Ip, "ADDRESS", { "type": "string" });

impl Ip {
    fn serialize<S: Serializer>(address: &Option<IpAddr>, out: S) -> Result<S::Ok, S::Error> {
        address.map(|address| address.to_string()).serialize(out)
    }

    fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Option<IpAddr>, D::Error> {
        parse_scalar(input, |text| {
            text.parse().map(Some).map_err(|_| format!("`{text}` is not an address like 10.0.0.1"))
        })
    }
}

/// An optional MAC address, as six pairs of hex digits.
struct Mac;
describe_format!(Mac, "ADDRESS", { "type": "string" });

impl Mac {
    fn serialize<S: Serializer>(mac: &Option<[u8; 6]>, out: S) -> Result<S::Ok, S::Error> {
        mac.map(|mac| mac.map(|byte| format!("{byte:02x}")).join(":")).serialize(out)
    }

    fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Option<[u8; 6]>, D::Error> {
        parse_scalar(input, |text| match Self::parse(text) {
            Some(mac) => Ok(Some(mac)),
            None => Err(format!("`{text}` is not an address like 02:00:00:12:34:ab")),
        })
    }

    fn parse(text: &str) -> Option<[u8; 6]> {
        let mut bytes = Vec::new();
        for digits in text.split([':', '-']) {
            if digits.len() != 2 {
                return None;
            }
            bytes.push(u8::from_str_radix(digits, 16).ok()?);
        }
        bytes.try_into().ok()
    }
}

/// An optional number of queue pairs, written as the number of queues.
struct QueuePairs;
describe_format!(QueuePairs, "N", { "type": "integer" });

impl QueuePairs {
    fn serialize<S: Serializer>(pairs: &Option<u16>, out: S) -> Result<S::Ok, S::Error> {
        pairs.map(|pairs| 2 * u32::from(pairs)).serialize(out)
    }

    fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u16>, D::Error> {
        match Option::<u16>::deserialize(input)? {
            Some(queues) if queues % 2 != 0 => Err(de::Error::custom(
                "this counts receive and transmit queues, so it must be even",
            )),
            queues => Ok(queues.map(|queues| queues / 2)),
        }
    }
}
