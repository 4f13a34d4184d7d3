//! Copies the namespace's addresses, routes, rules and permanent neighbours to the guest.
//!
//! Each setting is the netlink message that makes it, with the guest's interface indexes.

use std::io;
use std::mem;

use anyhow::Result;
use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_route::address::{AddressAttribute, AddressFlags, AddressMessage};
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkMessage};
use netlink_packet_route::neighbour::{NeighbourAttribute, NeighbourMessage, NeighbourState};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteNextHopFlags, RouteProtocol,
};
use netlink_packet_route::rule::{RuleAttribute, RuleFlags, RuleMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};

use super::interfaces::Interfaces;
use super::netlink::{Link, Netlink};

/// In the order in which they can be made.
#[derive(Default)]
pub struct Settings(Vec<Message>);

fn is_ip(family: AddressFamily) -> bool {
    matches!(family, AddressFamily::Inet | AddressFamily::Inet6)
}

fn link_for_guest(link: &Link, interfaces: &Interfaces) -> Option<Message> {
    let mut message = LinkMessage::default();
    message.header.index =
        interfaces.guest_index(link.index).filter(|&index| index != Link::LOOPBACK)?;
    message.header.change_mask = LinkFlags::Up;
    message.header.flags.set(LinkFlags::Up, link.is_up);
    message.attributes.push(LinkAttribute::Mtu(link.mtu_of_nic().into()));
    Some(Message::SetLink(message))
}

fn address_for_guest(mut address: AddressMessage, interfaces: &Interfaces) -> Option<Message> {
    use AddressAttribute::{Address, Broadcast, Flags, Local};
    address.header.index = interfaces.guest_index(address.header.index)?;
    address.header.flags = Default::default();
    address
        .attributes
        .retain(|attribute| matches!(attribute, Address(_) | Local(_) | Broadcast(_)));
    // The route to the address's network is copied with the others, since an engine may have removed it.
    address.attributes.push(Flags(AddressFlags::Nodad | AddressFlags::Noprefixroute));
    Some(Message::NewAddress(address))
}

fn route_for_guest(mut route: RouteMessage, interfaces: &Interfaces) -> Option<Message> {
    let header = &mut route.header;
    let is_kernels = header.protocol == RouteProtocol::Kernel;
    if !is_ip(header.address_family) || is_kernels && header.table == libc::RT_TABLE_LOCAL {
        return None;
    }
    // The other flags report a state, and Linux refuses them.
    header.flags &= RouteFlags::Onlink;
    route.attributes.retain(|attribute| {
        !matches!(attribute, RouteAttribute::CacheInfo(_) | RouteAttribute::NhId(_))
    });
    for attribute in &mut route.attributes {
        match attribute {
            RouteAttribute::Oif(index) => *index = interfaces.guest_index(*index)?,
            RouteAttribute::MultiPath(hops) => {
                for hop in hops {
                    hop.interface_index = interfaces.guest_index(hop.interface_index)?;
                    hop.flags &= RouteNextHopFlags::Onlink;
                }
            }
            RouteAttribute::Destination(RouteAddress::Inet6(network))
                if is_kernels && network.is_unicast_link_local() =>
            {
                return None;
            }
            _ => {}
        }
    }
    Some(Message::NewRoute(route))
}

fn has_gateway(route: &RouteMessage) -> bool {
    use RouteAttribute::{Gateway, MultiPath, Via};
    route.attributes.iter().any(|attribute| matches!(attribute, Gateway(_) | Via(_) | MultiPath(_)))
}

fn rule_for_guest(mut rule: RuleMessage) -> Option<Message> {
    let is_default = rule.attributes.contains(&RuleAttribute::Protocol(RouteProtocol::Kernel));
    rule.header.flags &= RuleFlags::Invert;
    // A dump leaves the priority 0 out, and without a priority Linux would choose another.
    if !rule.attributes.iter().any(|attribute| matches!(attribute, RuleAttribute::Priority(_))) {
        rule.attributes.push(RuleAttribute::Priority(0));
    }
    (is_ip(rule.header.family) && !is_default).then_some(Message::NewRule(rule))
}

fn neighbour_for_guest(
    mut neighbour: NeighbourMessage,
    interfaces: &Interfaces,
) -> Option<Message> {
    use NeighbourAttribute::{Destination, LinkLayerAddress};
    let header = &mut neighbour.header;
    header.ifindex = interfaces.guest_index(header.ifindex)?;
    let is_wanted = is_ip(header.family) && header.state == NeighbourState::Permanent;
    neighbour
        .attributes
        .retain(|attribute| matches!(attribute, Destination(_) | LinkLayerAddress(_)));
    is_wanted.then_some(Message::NewNeighbour(neighbour))
}

fn removal_of(setting: &Message) -> Option<Message> {
    match setting.clone() {
        Message::NewAddress(address) => Some(Message::DelAddress(address)),
        Message::NewRoute(route) => Some(Message::DelRoute(route)),
        Message::NewRule(rule) => Some(Message::DelRule(rule)),
        Message::NewNeighbour(neighbour) => Some(Message::DelNeighbour(neighbour)),
        _ => None,
    }
}

fn make(setting: &Message, guest: &Netlink) -> Result<()> {
    let (kind, flags, family) = match setting {
        Message::NewAddress(address) => ("an address", NLM_F_EXCL, Some(address.header.family)),
        Message::NewRoute(route) => ("a route", NLM_F_APPEND, Some(route.header.address_family)),
        Message::NewRule(rule) => ("a rule", NLM_F_EXCL, Some(rule.header.family)),
        Message::NewNeighbour(other) => ("a neighbour", NLM_F_REPLACE, Some(other.header.family)),
        _ => ("an interface's state", 0, None),
    };
    let Err(error) = guest.change(setting.clone(), NLM_F_CREATE | flags) else { return Ok(()) };
    match error.downcast_ref().and_then(io::Error::raw_os_error) {
        Some(libc::EEXIST) => Ok(()),
        // The guest's kernel lacks IPv6, or has it turned off.
        Some(libc::EACCES | libc::EAFNOSUPPORT | libc::EOPNOTSUPP)
            if family == Some(AddressFamily::Inet6) =>
        {
            Ok(())
        }
        _ => Err(error.context(format!("the guest refuses {kind}, {setting:?}"))),
    }
}

impl Settings {
    pub fn of(host: &Netlink, links: &[Link], interfaces: &Interfaces) -> Result<Self> {
        let mut settings =
            Vec::from_iter(links.iter().filter_map(|link| link_for_guest(link, interfaces)));
        for address in host.addresses()? {
            settings.extend(address_for_guest(address, interfaces));
        }
        let mut routes = host.routes()?;
        // Linux refuses a gateway that it has no route to.
        routes.sort_by_key(has_gateway);
        for route in routes {
            settings.extend(route_for_guest(route, interfaces));
        }
        settings.extend(host.rules()?.into_iter().filter_map(rule_for_guest));
        for neighbour in host.neighbours()? {
            settings.extend(neighbour_for_guest(neighbour, interfaces));
        }
        Ok(Self(settings))
    }

    /// Leaves alone what the containers have set up themselves. After an error, the rest is still tried.
    pub fn change_to(&mut self, wanted: Self, guest: &Netlink) -> Result<()> {
        let mut old = mem::replace(self, wanted).0;
        let gone = Vec::from_iter(old.iter().rev().filter(|setting| !self.0.contains(setting)));
        for removal in gone.iter().copied().filter_map(removal_of) {
            // It may have gone with its address or its interface.
            let _ = guest.change(removal, 0);
        }
        // A removal can take routes with it that the host has made again.
        if !gone.is_empty() {
            old.clear();
        }
        let new = self.0.iter().filter(|setting| !old.contains(setting));
        Vec::from_iter(new.map(|setting| make(setting, guest))).into_iter().collect()
    }
}
