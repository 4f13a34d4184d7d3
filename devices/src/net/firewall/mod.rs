//! Decides which frames may leave a user network that has an allow-list, or that reaches the host's
//! loopback.
//!
//! Such a network has passt map the gateway's address to the host's loopback, so this is all that
//! guards the loopback. A name is allowed by letting its DNS queries pass, and then the addresses in
//! the answers.

mod packet;
mod rule;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet, VecDeque};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use etherparse::TransportSlice;
use packet::Packet;
use ringlet_sys::warn_limited;
pub use rule::AllowRule;

/// The guest's addresses on a user network.
pub const GUEST: Addresses = Addresses::ending_in(15);
/// The gateway's.
pub const GATEWAY: Addresses = Addresses::ending_in(2);
/// The name server's, which forwards to the host's.
pub const NAME_SERVER: Addresses = Addresses::ending_in(3);

const DNS_PORT: u16 = 53;
const DHCP_SERVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::BROADCAST), 67);
const ARP: [u8; 2] = [8, 6];
const NEIGHBOUR_SOLICITATION: u8 = 135;
/// The most addresses from DNS answers, and the most UDP clients, that are remembered.
const MAX_ENTRIES: usize = 1 << 16;
/// How long after its last datagram a UDP client may be answered. passt has the same limit.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(180);

/// The two addresses of a node on a user network.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Addresses {
    pub v4: Ipv4Addr,
    pub v6: Ipv6Addr,
}

impl Addresses {
    const fn ending_in(last: u8) -> Self {
        let v6 = Ipv6Addr::new(0xfd72, 0x696e, 0x676c, 0, 0, 0, 0, last as u16);
        Self { v4: Ipv4Addr::new(10, 0, 2, last), v6 }
    }

    fn has(self, address: IpAddr) -> bool {
        address == self.v4 || address == self.v6
    }
}

/// What a guest may reach.
#[derive(Clone, Default)]
pub struct Policy {
    /// `None` allows everything but the host's loopback.
    pub allowed: Option<Vec<AllowRule>>,
    /// The ports of the host's loopback that are open to the guest.
    pub host_ports: Vec<u16>,
    /// The guest's UDP ports that are published, and that may therefore answer their clients.
    pub published_udp_ports: Vec<u16>,
}

impl Policy {
    /// Whether the guest's frames must pass a [`Firewall`].
    pub fn needs_firewall(&self) -> bool {
        self.allowed.is_some()
            || !self.host_ports.is_empty()
            || !self.published_udp_ports.is_empty()
    }
}

/// What becomes of a guest's frame.
#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// It leaves.
    Pass,
    /// It is dropped, and the guest gets this frame, if any, in reply.
    Refuse(Option<Vec<u8>>),
}

/// A [`Policy`], and what has been learned from the frames to the guest.
pub struct Firewall {
    policy: Policy,
    /// The addresses of allowed names, each with the port of its rule.
    resolved: HashSet<(IpAddr, Option<u16>)>,
    /// The same, oldest first.
    resolved_order: VecDeque<(IpAddr, Option<u16>)>,
    /// When each client last sent to a published UDP port.
    clients: HashMap<(SocketAddr, u16), Instant>,
    last_cleanup: Instant,
}

fn is_name_server(address: SocketAddr) -> bool {
    NAME_SERVER.has(address.ip()) && address.port() == DNS_PORT
}

impl Firewall {
    /// A firewall that has seen no frame yet.
    pub fn new(policy: Policy) -> Self {
        Self {
            policy,
            resolved: HashSet::new(),
            resolved_order: VecDeque::new(),
            clients: HashMap::new(),
            last_cleanup: Instant::now(),
        }
    }

    /// Judges an Ethernet frame from the guest.
    pub fn check(&self, frame: &[u8]) -> Verdict {
        if frame.get(12..14) == Some(&ARP) {
            return Verdict::Pass;
        }
        let Some(packet) = Packet::parse(frame) else { return Verdict::Refuse(None) };
        let Packet { source, destination, .. } = packet;
        match &packet.transport {
            // passt answers these two itself.
            TransportSlice::Icmpv6(icmp) if icmp.type_u8() == NEIGHBOUR_SOLICITATION => {
                Verdict::Pass
            }
            TransportSlice::Udp(_) if destination == DHCP_SERVER => Verdict::Pass,
            // passt takes any source for the guest's address, and then sends some datagrams there.
            _ if !GUEST.has(source.ip()) => Verdict::Refuse(None),
            // passt opens a connection only for a SYN without ACK, and ignores any other stray segment.
            TransportSlice::Tcp(tcp) if tcp.ack() => Verdict::Pass,
            TransportSlice::Udp(_) if is_name_server(destination) => self.check_query(&packet),
            TransportSlice::Udp(_) if self.is_client(destination, source.port()) => Verdict::Pass,
            _ if self.allows(destination) => Verdict::Pass,
            TransportSlice::Tcp(tcp) if !tcp.syn() => Verdict::Refuse(None),
            _ if destination.ip().is_multicast() => Verdict::Refuse(None),
            _ => {
                warn_limited!("blocked the guest from {destination}, which is not allowed");
                Verdict::Refuse(packet.reset())
            }
        }
    }

    fn is_client(&self, client: SocketAddr, port: u16) -> bool {
        self.clients.get(&(client, port)).is_some_and(|last| last.elapsed() < CLIENT_TIMEOUT)
    }

    fn allows(&self, destination: SocketAddr) -> bool {
        let (address, port) = (destination.ip(), destination.port());
        if GATEWAY.has(address) {
            return self.policy.host_ports.contains(&port);
        }
        let Some(rules) = &self.policy.allowed else { return true };
        // Any name server carries data anywhere, so only a rule with its port lets one be reached.
        let ports = if port == DNS_PORT { &[Some(port)][..] } else { &[Some(port), None] };
        rules.iter().any(|rule| ports.contains(&rule.port) && rule.has_address(address))
            || ports.iter().any(|&port| self.resolved.contains(&(address, port)))
    }

    fn check_query(&self, packet: &Packet) -> Verdict {
        let Some(rules) = &self.policy.allowed else { return Verdict::Pass };
        let Some((query, name)) = packet.dns() else { return Verdict::Refuse(None) };
        if rules.iter().any(|rule| rule.has_name(&name)) {
            return Verdict::Pass;
        }
        warn_limited!("blocked the guest from looking up {name}, which is not allowed");
        Verdict::Refuse(packet.no_such_name(query))
    }

    /// Learns from an Ethernet frame, before the guest gets it.
    pub fn observe(&mut self, frame: &[u8]) {
        let Some(packet) = Packet::parse(frame) else { return };
        if !matches!(packet.transport, TransportSlice::Udp(_)) {
            return;
        }
        if is_name_server(packet.source) {
            self.learn_addresses(&packet);
        } else if self.policy.published_udp_ports.contains(&packet.destination.port()) {
            self.learn_client((packet.source, packet.destination.port()));
        }
    }

    fn learn_addresses(&mut self, packet: &Packet) {
        let (Some(rules), Some((answer, name))) = (&self.policy.allowed, packet.dns()) else {
            return;
        };
        for rule in rules.iter().filter(|rule| rule.has_name(&name)) {
            for address in packet::addresses(&answer) {
                if self.resolved.insert((address, rule.port)) {
                    self.resolved_order.push_back((address, rule.port));
                }
                if self.resolved.len() > MAX_ENTRIES
                    && let Some(oldest) = self.resolved_order.pop_front()
                {
                    self.resolved.remove(&oldest);
                }
            }
        }
    }

    fn learn_client(&mut self, client: (SocketAddr, u16)) {
        if self.last_cleanup.elapsed() > CLIENT_TIMEOUT {
            self.last_cleanup = Instant::now();
            self.clients.retain(|_, last| last.elapsed() < CLIENT_TIMEOUT);
        }
        if self.clients.len() < MAX_ENTRIES || self.clients.contains_key(&client) {
            self.clients.insert(client, Instant::now());
        }
    }
}
