//! Stops a guest on a user network from reaching addresses that only the host should reach: the
//! host's loopback, its link-local neighbours, and cloud metadata services, which hand out
//! credentials.
//!
//! passt makes the guest's connections from the host's own network stack, where a firewall can't
//! tell them from the host's. So the guest's frames are filtered instead.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The largest MTU of a user network. The socket splits frames of 32 KiB or more, and older
/// versions of passt then lose track of the framing. They would parse payload bytes as a new frame,
/// which the filter has not checked.
pub const MAX_USER_MTU: u16 = 32_000;
/// The longest frame: the MTU, an Ethernet header and two VLAN tags.
const MAX_LEN: usize = MAX_USER_MTU as usize + 22;

const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const VLAN_TAGS: [u16; 3] = [0x8100, 0x88a8, 0x9100];
const TCP: u8 = 6;
const UDP: u8 = 17;
const DNS_PORT: u16 = 53;

/// Networks, each with its prefix length.
const PRIVATE_V4: [(Ipv4Addr, u32); 6] = [
    // Linux treats 0.0.0.0 as the host itself.
    (Ipv4Addr::UNSPECIFIED, 8),
    (Ipv4Addr::LOCALHOST, 8),
    (Ipv4Addr::new(169, 254, 0, 0), 16),
    // The metadata services of Alibaba Cloud, Azure (WireServer) and Oracle's older cloud.
    (Ipv4Addr::new(100, 100, 100, 200), 32),
    (Ipv4Addr::new(168, 63, 129, 16), 32),
    (Ipv4Addr::new(192, 0, 0, 192), 32),
];
const PRIVATE_V6: [(Ipv6Addr, u32); 6] = [
    (Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0), 10),
    // The metadata services of AWS, Google Cloud, Oracle Cloud, Akamai and Scaleway.
    (Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0), 64),
    (Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254), 128),
    (Ipv6Addr::new(0xfd00, 0xc1, 0, 0, 0, 0, 0xa9fe, 0xa9fe), 128),
    (Ipv6Addr::new(0xfd00, 0xa9fe, 0xa9fe, 0, 0, 0, 0, 1), 128),
    (Ipv6Addr::new(0xfd00, 0x42, 0, 0, 0, 0, 0, 0x42), 128),
];
/// The 96-bit prefixes of IPv6 addresses that embed an IPv4 address: IPv4-compatible (which covers
/// `::` and `::1`), IPv4-mapped, and NAT64.
const IPV4_IN_IPV6: [u128; 3] = [0, 0xffff, 0x0064_ff9b << 64];

/// Decides which of a guest's frames may leave.
#[derive(Clone, Debug, Default)]
pub struct EgressFilter {
    name_servers: Vec<Ipv4Addr>,
}

impl EgressFilter {
    /// A filter that also allows DNS queries to the name servers in the host's `resolv.conf`. A
    /// cloud's name server may be at its metadata address, and passt's DHCP server gives the guest
    /// that address.
    pub fn for_host(resolv_conf: &str) -> Self {
        let name_server = |line: &str| {
            let mut words = line.split_whitespace();
            words.next().filter(|&word| word == "nameserver")?;
            words.next()?.parse::<Ipv4Addr>().ok()
        };
        let servers = resolv_conf.lines().filter_map(name_server);
        let is_elsewhere = |server: &Ipv4Addr| !server.is_loopback() && !server.is_unspecified();
        Self { name_servers: servers.filter(is_elsewhere).collect() }
    }

    /// Whether an Ethernet frame may leave. Pass a copy, so that the guest can't change the frame
    /// after the check.
    pub fn allows(&self, frame: &[u8]) -> bool {
        if frame.len() > MAX_LEN {
            return false;
        }
        let Some((ether_type, packet)) = payload(frame) else { return true };
        // passt decides by the EtherType, and ignores the version in the IP header.
        let destination = match ether_type {
            IPV4 => field::<4>(packet, 16).map(IpAddr::from),
            IPV6 => field::<16>(packet, 24).map(IpAddr::from),
            _ => None,
        };
        match destination {
            Some(IpAddr::V4(address)) if is_private_v4(address) => {
                self.name_servers.contains(&address) && is_dns(packet)
            }
            Some(IpAddr::V6(address)) => !is_private_v6(address),
            _ => true,
        }
    }
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

/// The frame's EtherType and payload, after any VLAN tags.
fn payload(frame: &[u8]) -> Option<(u16, &[u8])> {
    let mut offset = 12;
    loop {
        let ether_type = u16::from_be_bytes(field(frame, offset)?);
        if !VLAN_TAGS.contains(&ether_type) {
            return Some((ether_type, &frame[offset + 2..]));
        }
        offset += 4;
    }
}

/// Whether no guest may reach this address.
pub(super) fn is_private(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => is_private_v4(address),
        IpAddr::V6(address) => is_private_v6(address),
    }
}

fn is_private_v4(address: Ipv4Addr) -> bool {
    let common_bits = |other: Ipv4Addr| (address.to_bits() ^ other.to_bits()).leading_zeros();
    PRIVATE_V4.iter().any(|&(network, prefix_len)| common_bits(network) >= prefix_len)
}

fn is_private_v6(address: Ipv6Addr) -> bool {
    let bits = address.to_bits();
    if IPV4_IN_IPV6.contains(&(bits >> 32)) {
        return is_private_v4(Ipv4Addr::from_bits(bits as u32));
    }
    let common_bits = |other: Ipv6Addr| (bits ^ other.to_bits()).leading_zeros();
    PRIVATE_V6.iter().any(|&(network, prefix_len)| common_bits(network) >= prefix_len)
}

/// Whether an IPv4 packet is for the DNS port. Fragments never count, since an overlapping fragment
/// could change the port.
fn is_dns(packet: &[u8]) -> bool {
    const MORE_FRAGMENTS_AND_OFFSET: u16 = 0x3fff;
    let Some(header) = field::<20>(packet, 0) else { return false };
    let header_len = usize::from(header[0] & 0xf) * 4;
    header_len >= header.len()
        && u16::from_be_bytes([header[6], header[7]]) & MORE_FRAGMENTS_AND_OFFSET == 0
        && [TCP, UDP].contains(&header[9])
        && field(packet, header_len + 2) == Some(DNS_PORT.to_be_bytes())
}
