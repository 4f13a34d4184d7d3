//! The tc filters that carry frames between an interface and its tap.

use anyhow::{Context, Result};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::tc::{
    TcAction, TcActionAttribute, TcActionMirrorOption, TcActionOption, TcActionType, TcAttribute,
    TcFilterU32Option, TcHandle, TcMessage, TcMirror, TcMirrorActionType, TcOption, TcU32Key,
    TcU32Selector, TcU32SelectorFlags,
};

use super::dns::HOST_PORTS;
use super::netlink::Netlink;

/// `ffff:`, the handle that an ingress qdisc always has.
const INGRESS_QDISC: TcHandle = TcHandle { major: 0xffff, minor: 0 };

/// A filter's priority, of which the lowest is tried first, and its EtherType.
type Class = (u16, i32);
const DNS_REPLIES: Class = (1, libc::ETH_P_IP);
const ARP_REPLIES: Class = (2, libc::ETH_P_ARP);
const EVERYTHING: Class = (3, libc::ETH_P_ALL);

/// An offset from the network header, a mask, and the value that the masked 32 bits must have.
type Key = (i32, u32, u32);

/// Transmits each frame that one link receives on the other instead.
pub fn redirect(host: &Netlink, interface: u32, tap: u32) -> Result<()> {
    // An earlier VM in this namespace may have ended without being deleted yet.
    let _ = remove_redirect(host, interface);
    for (from, to) in [(interface, tap), (tap, interface)] {
        host.change(Message::NewQueueDiscipline(ingress_qdisc(from)), NLM_F_CREATE | NLM_F_EXCL)?;
        let action = mirred(TcMirrorActionType::EgressRedir, TcActionType::Stolen, to);
        add_filter(host, from, EVERYTHING, &[(0, 0, 0)], Some(action))?;
    }
    Ok(())
}

/// Deletes the qdisc, and its filters with it.
pub fn remove_redirect(host: &Netlink, interface: u32) -> Result<()> {
    host.change(Message::DelQueueDiscipline(ingress_qdisc(interface)), 0)
}

/// Lets the namespace's own stack query DNS servers over IPv4, beside the guest.
pub fn pass_dns_replies(host: &Netlink, interface: u32, tap: &str) -> Result<()> {
    let has_no_options = (0, 0x0f00_0000, 0x0500_0000);
    let is_first_fragment = (4, 0x0000_1fff, 0);
    let first_port = u32::from(*HOST_PORTS.start());
    let has_ports = (20, 0xffff_0000 | first_port, 53 << 16 | first_port);
    add_filter(
        host,
        interface,
        DNS_REPLIES,
        &[has_no_options, is_first_fragment, has_ports],
        None,
    )?;

    let tap = host.links()?.into_iter().find(|link| link.name == tap).context("a tap has gone")?;
    let copy = mirred(TcMirrorActionType::EgressMirror, TcActionType::Ok, tap.index);
    let is_reply = (4, 0xffff, libc::ARPOP_REPLY.into());
    add_filter(host, interface, ARP_REPLIES, &[is_reply], Some(copy))
}

fn ingress_qdisc(link: u32) -> TcMessage {
    let mut qdisc = TcMessage::with_index(link as i32);
    qdisc.header.parent = TcHandle::INGRESS;
    qdisc.header.handle = INGRESS_QDISC;
    qdisc.attributes.push(TcAttribute::Kind("ingress".into()));
    qdisc
}

fn mirred(kind: TcMirrorActionType, verdict: TcActionType, to: u32) -> TcAction {
    let mut mirror = TcMirror::default();
    mirror.generic.action = verdict;
    mirror.eaction = kind;
    mirror.ifindex = to;
    let parameters = TcActionOption::Mirror(TcActionMirrorOption::Parms(mirror));
    let mut action = TcAction::default();
    action.attributes = vec![
        TcActionAttribute::Kind("mirred".into()),
        TcActionAttribute::Options(vec![parameters]),
    ];
    action
}

/// Without an `action`, the matching frames go to the namespace's own stack.
fn add_filter(
    host: &Netlink,
    link: u32,
    (priority, ether_type): Class,
    keys: &[Key],
    action: Option<TcAction>,
) -> Result<()> {
    let mut selector = TcU32Selector::default();
    selector.flags = TcU32SelectorFlags::Terminal;
    selector.nkeys = keys.len() as u8;
    for &(offset, mask, value) in keys {
        let mut key = TcU32Key::default();
        key.off = offset;
        key.mask = mask;
        key.val = value;
        selector.keys.push(key);
    }
    let mut options = vec![TcOption::U32(TcFilterU32Option::Selector(selector))];
    options.extend(action.map(|action| TcOption::U32(TcFilterU32Option::Action(vec![action]))));

    let mut filter = TcMessage::with_index(link as i32);
    filter.header.parent = INGRESS_QDISC;
    filter.header.info = u32::from(priority) << 16 | u32::from((ether_type as u16).to_be());
    filter.attributes = vec![TcAttribute::Kind("u32".into()), TcAttribute::Options(options)];
    host.change(Message::NewTrafficFilter(filter), NLM_F_CREATE | NLM_F_EXCL)
}
