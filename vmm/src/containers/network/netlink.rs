//! Netlink requests, to the host's kernel or to the guest's.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Result, ensure};
use netlink_packet_core::{
    Emitable, NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
    NetlinkMessage, NlasIterator, Parseable, parse_i32, parse_mac, parse_u32,
};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{
    LinkAttribute, LinkFlags, LinkHeader, LinkLayerType, LinkMessage,
};
use netlink_packet_route::neighbour::NeighbourMessage;
use netlink_packet_route::route::RouteMessage;
use netlink_packet_route::rule::RuleMessage;
use ringlet_agent::relay::sockets::{receive_datagram, send_datagram};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, Protocol, RecvFlags, SocketFlags, SocketType, socket_with};

/// Linux puts at most 32 KiB in each datagram of a dump.
const RECEIVE_BUFFER_LEN: usize = 32 << 10;
/// Bounds the memory that a guest's reply can take.
const MAX_REPLY_LEN: usize = 64 << 20;

#[derive(Default)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub mtu: u32,
    pub is_up: bool,
    /// `None` unless the link is Ethernet.
    pub ethernet_address: Option<[u8; 6]>,
}

impl Link {
    /// The index of `lo` in every namespace.
    pub const LOOPBACK: u32 = 1;
}

fn open_socket(protocol: Option<Protocol>) -> io::Result<OwnedFd> {
    Ok(socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?)
}

/// A socket that is readable after a change to links, addresses, routes, rules or neighbours.
pub struct Changes(OwnedFd);

impl Changes {
    pub fn subscribe() -> io::Result<Self> {
        use libc::{
            RTNLGRP_IPV4_IFADDR, RTNLGRP_IPV4_ROUTE, RTNLGRP_IPV4_RULE, RTNLGRP_IPV6_IFADDR,
            RTNLGRP_IPV6_ROUTE, RTNLGRP_IPV6_RULE, RTNLGRP_LINK, RTNLGRP_NEIGH,
        };
        let groups = [
            [RTNLGRP_LINK, RTNLGRP_NEIGH].as_slice(),
            &[RTNLGRP_IPV4_IFADDR, RTNLGRP_IPV4_ROUTE, RTNLGRP_IPV4_RULE],
            &[RTNLGRP_IPV6_IFADDR, RTNLGRP_IPV6_ROUTE, RTNLGRP_IPV6_RULE],
        ];
        let mask = groups.concat().iter().map(|group| 1 << (group - 1)).sum();
        let socket = open_socket(None)?;
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, mask))?;
        Ok(Self(socket))
    }

    /// Discards the messages. A dump shows what has changed, even if some were lost.
    pub fn clear(&self) {
        while let Ok(_) | Err(Errno::NOBUFS) =
            rustix::net::recv(&self.0, &mut [0], RecvFlags::DONTWAIT)
        {}
    }
}

impl AsFd for Changes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub enum Netlink {
    Host(OwnedFd),
    Guest(UnixStream),
}

impl Netlink {
    /// Opens a socket in the calling thread's network namespace. The default protocol is rtnetlink.
    pub fn open(protocol: Option<Protocol>) -> io::Result<Self> {
        open_socket(protocol).map(Self::Host)
    }

    pub fn in_guest(stream: UnixStream) -> Self {
        Self::Guest(stream)
    }

    fn receive(&self) -> io::Result<Vec<u8>> {
        match self {
            Self::Guest(stream) => receive_datagram(stream),
            Self::Host(socket) => {
                let mut buffer = vec![0; RECEIVE_BUFFER_LEN];
                let len = retry_on_intr(|| rustix::io::read(socket, &mut buffer[..]))?;
                buffer.truncate(len);
                Ok(buffer)
            }
        }
    }

    /// Returns the payload of each reply before the first acknowledgement or the end of the dump.
    pub fn exchange(&self, datagram: &[u8]) -> Result<Vec<Vec<u8>>> {
        match self {
            Self::Guest(stream) => send_datagram(stream, datagram)?,
            Self::Host(socket) => _ = retry_on_intr(|| rustix::io::write(socket, datagram))?,
        }
        let mut payloads = Vec::new();
        let mut total_len = 0;
        loop {
            let datagram = self.receive()?;
            total_len += datagram.len();
            ensure!(total_len <= MAX_REPLY_LEN, "a netlink reply is too long");
            let mut offset = 0;
            while offset < datagram.len() {
                let reply = NetlinkBuffer::new_checked(&datagram[offset..])?;
                if matches!(reply.message_type(), NLMSG_DONE | NLMSG_ERROR) {
                    // Both begin with 0 or a negative errno.
                    return match parse_i32(reply.payload().get(..4).unwrap_or_default())? {
                        0 => Ok(payloads),
                        code => Err(io::Error::from_raw_os_error(code.wrapping_neg()).into()),
                    };
                }
                payloads.push(reply.payload().to_vec());
                offset += (reply.length() as usize).next_multiple_of(4);
            }
        }
    }

    fn request(&self, request: Message, flags: u16) -> Result<Vec<Vec<u8>>> {
        let mut message = NetlinkMessage::from(request);
        message.header.flags = NLM_F_REQUEST | flags;
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        self.exchange(&bytes)
    }

    pub fn change(&self, request: Message, flags: u16) -> Result<()> {
        self.request(request, NLM_F_ACK | flags).map(drop)
    }

    fn dump<T: Parseable<[u8]>>(&self, request: Message) -> Result<Vec<T>> {
        self.request(request, NLM_F_DUMP)?.iter().map(|payload| Ok(T::parse(payload)?)).collect()
    }

    pub fn links(&self) -> Result<Vec<Link>> {
        let request = Message::GetLink(LinkMessage::default());
        self.request(request, NLM_F_DUMP)?.iter().map(|payload| parse_link(payload)).collect()
    }

    /// Leaves out the addresses that a kernel makes itself: the loopback's, and IPv6 link-local ones.
    pub fn addresses(&self) -> Result<Vec<AddressMessage>> {
        let is_automatic = |attribute: &AddressAttribute| match attribute {
            AddressAttribute::Address(IpAddr::V6(ip)) => {
                ip.is_loopback() || ip.is_unicast_link_local()
            }
            AddressAttribute::Address(IpAddr::V4(ip)) => *ip == std::net::Ipv4Addr::LOCALHOST,
            _ => false,
        };
        let mut addresses: Vec<AddressMessage> =
            self.dump(Message::GetAddress(Default::default()))?;
        addresses.retain(|address| !address.attributes.iter().any(is_automatic));
        Ok(addresses)
    }

    pub fn routes(&self) -> Result<Vec<RouteMessage>> {
        self.dump(Message::GetRoute(Default::default()))
    }

    pub fn rules(&self) -> Result<Vec<RuleMessage>> {
        self.dump(Message::GetRule(Default::default()))
    }

    pub fn neighbours(&self) -> Result<Vec<NeighbourMessage>> {
        self.dump(Message::GetNeighbour(Default::default()))
    }

    pub fn rename(&self, index: u32, name: &str) -> Result<()> {
        let mut link = LinkMessage::default();
        link.header.index = index;
        link.attributes.push(LinkAttribute::IfName(name.into()));
        self.change(Message::SetLink(link), 0)
    }
}

/// Parses only the attributes that are needed. `LinkMessage` parses them all, and so fails on any
/// driver's attribute that a newer kernel has changed.
fn parse_link(payload: &[u8]) -> Result<Link> {
    let header = LinkHeader::parse(payload)?;
    let is_up = header.flags.contains(LinkFlags::Up);
    let mut link = Link { index: header.index, is_up, ..Link::default() };
    for attribute in NlasIterator::new(payload.get(header.buffer_len()..).unwrap_or_default()) {
        let attribute = attribute?;
        let value = attribute.value();
        match attribute.kind() {
            libc::IFLA_IFNAME => {
                link.name = String::from_utf8_lossy(value).trim_end_matches('\0').into()
            }
            libc::IFLA_MTU => link.mtu = parse_u32(value)?,
            libc::IFLA_ADDRESS if header.link_layer_type == LinkLayerType::Ether => {
                link.ethernet_address = parse_mac(value).ok()
            }
            _ => {}
        }
    }
    Ok(link)
}
