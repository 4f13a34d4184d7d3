//! The rtnetlink requests that the runtime makes, on a blocking socket.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::OwnedFd;

use anyhow::Result;
use netlink_packet_core::{
    Emitable, NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REQUEST, NLMSG_DONE,
    NLMSG_ERROR, NetlinkBuffer, NetlinkMessage, NlasIterator, Parseable, parse_i32, parse_mac,
    parse_u32,
};
use netlink_packet_route::address::{AddressAttribute, AddressMessage, AddressScope};
use netlink_packet_route::link::{LinkHeader, LinkLayerType, LinkMessage};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteProtocol,
};
use netlink_packet_route::tc::{
    TcAction, TcActionAttribute, TcActionMirrorOption, TcActionOption, TcActionType, TcAttribute,
    TcFilterU32Option, TcHandle, TcMessage, TcMirror, TcMirrorActionType, TcOption, TcU32Key,
    TcU32Selector, TcU32SelectorFlags,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use rustix::io::retry_on_intr;
use rustix::net::{SocketFlags, SocketType, socket_with};

/// Linux puts at most 32 KiB in each datagram of a dump.
const RECEIVE_BUFFER_LEN: usize = 32 << 10;
/// `ffff:`, the handle that an ingress qdisc always has.
const INGRESS_QDISC: TcHandle = TcHandle { major: 0xffff, minor: 0 };

#[derive(Default)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub mtu: u32,
    pub is_loopback: bool,
    /// `None` unless the link is Ethernet.
    pub ethernet_address: Option<[u8; 6]>,
}

pub struct Address {
    pub link: u32,
    pub ip: IpAddr,
    pub prefix_len: u8,
    pub is_global: bool,
}

pub struct Route {
    pub link: u32,
    pub destination: IpAddr,
    pub prefix_len: u8,
    pub gateway: Option<IpAddr>,
}

pub struct Netlink(OwnedFd);

impl Netlink {
    /// Opens a socket in the calling thread's network namespace.
    pub fn open() -> io::Result<Self> {
        let family = rustix::net::AddressFamily::NETLINK;
        Ok(Self(socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, None)?))
    }

    /// Returns the payload of each reply before the acknowledgement or the end of the dump.
    fn request(&self, request: RouteNetlinkMessage, flags: u16) -> Result<Vec<Vec<u8>>> {
        let mut message = NetlinkMessage::from(request);
        message.header.flags = NLM_F_REQUEST | flags;
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        retry_on_intr(|| rustix::io::write(&self.0, &bytes))?;

        let mut payloads = Vec::new();
        let mut buffer = vec![0; RECEIVE_BUFFER_LEN];
        loop {
            let len = retry_on_intr(|| rustix::io::read(&self.0, &mut buffer[..]))?;
            let mut offset = 0;
            while offset < len {
                let reply = NetlinkBuffer::new_checked(&buffer[offset..len])?;
                if matches!(reply.message_type(), NLMSG_DONE | NLMSG_ERROR) {
                    // Both begin with 0 or a negative errno.
                    return match parse_i32(reply.payload().get(..4).unwrap_or_default())? {
                        0 => Ok(payloads),
                        code => Err(io::Error::from_raw_os_error(-code).into()),
                    };
                }
                payloads.push(reply.payload().to_vec());
                offset += (reply.length() as usize).next_multiple_of(4);
            }
        }
    }

    pub fn links(&self) -> Result<Vec<Link>> {
        let request = RouteNetlinkMessage::GetLink(LinkMessage::default());
        self.request(request, NLM_F_DUMP)?.iter().map(|payload| parse_link(payload)).collect()
    }

    pub fn addresses(&self) -> Result<Vec<Address>> {
        let request = RouteNetlinkMessage::GetAddress(AddressMessage::default());
        let mut addresses = Vec::new();
        for payload in self.request(request, NLM_F_DUMP)? {
            let AddressMessage { header, attributes, .. } = AddressMessage::parse(&payload[..])?;
            let mut own_ip = None;
            for attribute in attributes {
                match attribute {
                    AddressAttribute::Local(ip) => own_ip = Some(ip),
                    // Next to `Local`, this is the address of a point-to-point peer.
                    AddressAttribute::Address(ip) if own_ip.is_none() => own_ip = Some(ip),
                    _ => {}
                }
            }
            if let Some(ip) = own_ip {
                let is_global = header.scope == AddressScope::Universe;
                let prefix_len = header.prefix_len;
                addresses.push(Address { link: header.index, ip, prefix_len, is_global });
            }
        }
        Ok(addresses)
    }

    /// The routes of the main table that have one output interface. Those that the kernel derives from
    /// addresses are left out, since the guest's kernel derives them too.
    pub fn routes(&self) -> Result<Vec<Route>> {
        let request = RouteNetlinkMessage::GetRoute(RouteMessage::default());
        let mut routes = Vec::new();
        for payload in self.request(request, NLM_F_DUMP)? {
            let RouteMessage { header, attributes, .. } = RouteMessage::parse(&payload[..])?;
            if header.table != RouteHeader::RT_TABLE_MAIN
                || header.protocol == RouteProtocol::Kernel
            {
                continue;
            }
            let mut destination = match header.address_family {
                AddressFamily::Inet => Ipv4Addr::UNSPECIFIED.into(),
                AddressFamily::Inet6 => Ipv6Addr::UNSPECIFIED.into(),
                _ => continue,
            };
            let mut link = None;
            let mut gateway = None;
            for attribute in attributes {
                match attribute {
                    RouteAttribute::Oif(index) => link = Some(index),
                    RouteAttribute::Gateway(address) => gateway = to_ip(address),
                    RouteAttribute::Destination(address) => {
                        destination = to_ip(address).unwrap_or(destination)
                    }
                    _ => {}
                }
            }
            if let Some(link) = link {
                let prefix_len = header.destination_prefix_length;
                routes.push(Route { link, destination, prefix_len, gateway });
            }
        }
        Ok(routes)
    }

    /// Transmits each frame that the link `from` receives on the link `to` instead.
    pub fn redirect_ingress(&self, from: u32, to: u32) -> Result<()> {
        let flags = NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL;
        self.request(RouteNetlinkMessage::NewQueueDiscipline(ingress_qdisc(from)), flags)?;
        self.request(RouteNetlinkMessage::NewTrafficFilter(redirect_filter(from, to)), flags)?;
        Ok(())
    }

    /// Deletes the qdisc's filters with it.
    pub fn delete_ingress_qdisc(&self, link: u32) -> Result<()> {
        self.request(RouteNetlinkMessage::DelQueueDiscipline(ingress_qdisc(link)), NLM_F_ACK)?;
        Ok(())
    }
}

/// Parses only the attributes that are needed. `LinkMessage` parses them all, and so fails on any
/// driver's attribute that a newer kernel has changed.
fn parse_link(payload: &[u8]) -> Result<Link> {
    let header = LinkHeader::parse(payload)?;
    let is_loopback = header.link_layer_type == LinkLayerType::Loopback;
    let mut link = Link { index: header.index, is_loopback, ..Link::default() };
    for attribute in NlasIterator::new(&payload[header.buffer_len()..]) {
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

fn to_ip(address: RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(ip) => Some(ip.into()),
        RouteAddress::Inet6(ip) => Some(ip.into()),
        _ => None,
    }
}

fn ingress_qdisc(link: u32) -> TcMessage {
    let mut qdisc = TcMessage::with_index(link as i32);
    qdisc.header.parent = TcHandle::INGRESS;
    qdisc.header.handle = INGRESS_QDISC;
    qdisc.attributes.push(TcAttribute::Kind("ingress".into()));
    qdisc
}

/// What `tc` writes as `protocol all u32 match u8 0 0 action mirred egress redirect dev TO`.
fn redirect_filter(from: u32, to: u32) -> TcMessage {
    let mut match_all = TcU32Selector::default();
    match_all.flags = TcU32SelectorFlags::Terminal;
    match_all.nkeys = 1;
    match_all.keys = vec![TcU32Key::default()];

    let mut redirect = TcMirror::default();
    redirect.generic.action = TcActionType::Stolen;
    redirect.eaction = TcMirrorActionType::EgressRedir;
    redirect.ifindex = to;
    let parameters = TcActionOption::Mirror(TcActionMirrorOption::Parms(redirect));
    let mut action = TcAction::default();
    action.attributes = vec![
        TcActionAttribute::Kind("mirred".into()),
        TcActionAttribute::Options(vec![parameters]),
    ];

    let mut filter = TcMessage::with_index(from as i32);
    filter.header.parent = INGRESS_QDISC;
    // The lower half is the protocol. The upper half is the priority, which Linux chooses if it is 0.
    filter.header.info = (libc::ETH_P_ALL as u16).to_be().into();
    filter.attributes = vec![
        TcAttribute::Kind("u32".into()),
        TcAttribute::Options(vec![
            TcOption::U32(TcFilterU32Option::Selector(match_all)),
            TcOption::U32(TcFilterU32Option::Action(vec![action])),
        ]),
    ];
    filter
}
