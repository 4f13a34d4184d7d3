//! The nftables rules of the transparent proxy. The numbers are those of `linux/netfilter/nf_tables.h`.

use anyhow::Result;
use netlink_packet_core::{
    DefaultNla, Emitable, NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE, NLM_F_REQUEST,
};

use super::dns;
use super::netlink::{Link, Netlink};

const CHAIN: &str = "loopback";
/// `NFT_TABLE_F_OWNER`: the table goes when its socket closes.
const OWNED: u32 = 2;
/// `NFT_REG_1`.
const REGISTER: u32 = 1;

fn bytes(kind: u16, value: &[u8]) -> DefaultNla {
    DefaultNla::new(kind, value.into())
}

fn number(kind: u16, value: u32) -> DefaultNla {
    bytes(kind, &value.to_be_bytes())
}

fn text(kind: u16, value: &str) -> DefaultNla {
    bytes(kind, &[value.as_bytes(), &[0]].concat())
}

fn encode(attributes: &[DefaultNla]) -> Vec<u8> {
    let mut encoded = vec![0; attributes.buffer_len()];
    attributes.emit(&mut encoded);
    encoded
}

fn nested(kind: u16, attributes: &[DefaultNla]) -> DefaultNla {
    bytes(kind | libc::NLA_F_NESTED as u16, &encode(attributes))
}

fn expression(name: &str, data: &[DefaultNla]) -> DefaultNla {
    nested(1, &[text(1, name), nested(2, data)])
}

fn load_meta(key: i32) -> DefaultNla {
    expression("meta", &[number(1, REGISTER), number(2, key as u32)])
}

/// Loads the address at this offset of the IPv4 header.
fn load_address(offset: u32) -> DefaultNla {
    let base = libc::NFT_PAYLOAD_NETWORK_HEADER as u32;
    expression("payload", &[number(1, REGISTER), number(2, base), number(3, offset), number(4, 4)])
}

fn compare(operator: i32, value: &[u8]) -> DefaultNla {
    expression(
        "cmp",
        &[number(1, REGISTER), number(2, operator as u32), nested(3, &[bytes(1, value)])],
    )
}

/// `iif lo ip saddr != DNS ip daddr != DNS meta l4proto PROTOCOL tproxy to :PORT`
fn rule(protocol: i32, port: u16) -> [DefaultNla; 10] {
    [
        load_meta(libc::NFT_META_IIF),
        compare(libc::NFT_CMP_EQ, &Link::LOOPBACK.to_ne_bytes()),
        load_address(12),
        compare(libc::NFT_CMP_NEQ, &dns::SERVER_IP.octets()),
        load_address(16),
        compare(libc::NFT_CMP_NEQ, &dns::SERVER_IP.octets()),
        load_meta(libc::NFT_META_L4PROTO),
        compare(libc::NFT_CMP_EQ, &[protocol as u8]),
        expression(
            "immediate",
            &[number(1, REGISTER), nested(2, &[bytes(1, &port.to_be_bytes())])],
        ),
        expression("tproxy", &[number(1, libc::NFPROTO_IPV4 as u32), number(3, REGISTER)]),
    ]
}

/// A netlink header, a `struct nfgenmsg` and the attributes.
fn message(kind: i32, flags: u16, attributes: &[DefaultNla]) -> Vec<u8> {
    let body = encode(attributes);
    let len = 20 + body.len() as u32;
    let kind_and_flags = [kind as u16, NLM_F_REQUEST | flags].map(u16::to_ne_bytes);
    let family = [libc::NFPROTO_IPV4 as u8, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8];
    [&len.to_ne_bytes(), kind_and_flags.as_flattened(), &[0; 8], &family, &body].concat()
}

/// Diverts all TCP and UDP on `lo`, except Docker's DNS, to transparent sockets with these ports. The
/// rules last as long as the returned socket.
pub fn divert_loopback(tcp_port: u16, udp_port: u16) -> Result<Netlink> {
    let table = || text(1, &format!("ringlet-{}", std::process::id()));
    let create = |kind: i32, flags: u16, attributes: &[DefaultNla]| {
        message(libc::NFNL_SUBSYS_NFTABLES << 8 | kind, NLM_F_CREATE | flags, attributes)
    };
    let add_rule = |protocol, port, flags| {
        let attributes = [table(), text(2, CHAIN), nested(4, &rule(protocol, port))];
        create(libc::NFT_MSG_NEWRULE, NLM_F_APPEND | flags, &attributes)
    };
    let hook =
        [number(1, libc::NF_INET_PRE_ROUTING as u32), number(2, libc::NF_IP_PRI_MANGLE as u32)];
    let batch = [
        message(libc::NFNL_MSG_BATCH_BEGIN, 0, &[]),
        create(libc::NFT_MSG_NEWTABLE, 0, &[table(), number(2, OWNED)]),
        create(
            libc::NFT_MSG_NEWCHAIN,
            0,
            &[table(), text(3, CHAIN), nested(4, &hook), text(7, "filter")],
        ),
        add_rule(libc::IPPROTO_TCP, tcp_port, 0),
        // Errors come without being asked for, and before this acknowledgement.
        add_rule(libc::IPPROTO_UDP, udp_port, NLM_F_ACK),
        message(libc::NFNL_MSG_BATCH_END, 0, &[]),
    ];
    let netlink = Netlink::open(Some(rustix::net::netlink::NETFILTER))?;
    netlink.exchange(&batch.concat())?;
    Ok(netlink)
}
