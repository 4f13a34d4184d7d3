//! The frames that the firewall understands, and the refusals that it sends.

use std::net::{IpAddr, SocketAddr};

use etherparse::{
    IpHeaders, NetSlice, PacketBuilder, PacketBuilderStep, SlicedPacket, TransportSlice,
};
use simple_dns::rdata::RData;
use simple_dns::{OPCODE, PacketFlag, RCODE};

use super::rule::is_label;

const HOP_LIMIT: u8 = 64;

/// An IP packet that is whole and plain. In any other, passt might see different ports.
pub(super) struct Packet<'a> {
    frame: &'a [u8],
    /// The ports are 0 in ICMP.
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub transport: TransportSlice<'a>,
}

impl<'a> Packet<'a> {
    pub fn parse(frame: &'a [u8]) -> Option<Self> {
        let parts = SlicedPacket::from_ethernet(frame).ok()?;
        let (source, destination): (IpAddr, IpAddr) = match parts.net? {
            _ if !parts.link_exts.is_empty() => return None,
            NetSlice::Ipv4(ip) if ip.extensions().is_empty() => {
                (ip.header().source_addr().into(), ip.header().destination_addr().into())
            }
            NetSlice::Ipv6(ip) if ip.extensions().is_empty() => {
                (ip.header().source_addr().into(), ip.header().destination_addr().into())
            }
            _ => return None,
        };
        // A fragment has no transport.
        let transport = parts.transport?;
        let ports = match &transport {
            TransportSlice::Tcp(tcp) => (tcp.source_port(), tcp.destination_port()),
            TransportSlice::Udp(udp) => (udp.source_port(), udp.destination_port()),
            _ => (0, 0),
        };
        let source = (source, ports.0).into();
        Some(Self { frame, source, destination: (destination, ports.1).into(), transport })
    }

    /// The DNS message in a datagram, and the one name that it asks about.
    pub fn dns(&self) -> Option<(simple_dns::Packet<'a>, String)> {
        let TransportSlice::Udp(udp) = &self.transport else { return None };
        let message = simple_dns::Packet::parse(udp.payload()).ok()?;
        let [question] = &message.questions[..] else { return None };
        let labels = Vec::from_iter(question.qname.as_bytes());
        let is_plain = labels.iter().all(|label| is_label(label));
        let name = String::from_utf8_lossy(&labels.join(&b'.')).to_ascii_lowercase();
        (is_plain && message.opcode() == OPCODE::StandardQuery).then_some((message, name))
    }

    fn reply(&self) -> Option<PacketBuilderStep<IpHeaders>> {
        let (to, from) = (self.frame.get(6..12)?, self.frame.get(..6)?);
        let link = PacketBuilder::ethernet2(from.try_into().ok()?, to.try_into().ok()?);
        match (self.destination.ip(), self.source.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                Some(link.ipv4(from.octets(), to.octets(), HOP_LIMIT))
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                Some(link.ipv6(from.octets(), to.octets(), HOP_LIMIT))
            }
            _ => None,
        }
    }

    /// The frame that refuses a TCP connection, so that the guest needn't wait for a timeout.
    pub fn reset(&self) -> Option<Vec<u8>> {
        let TransportSlice::Tcp(tcp) = &self.transport else { return None };
        let reply = self.reply()?.tcp(self.destination.port(), self.source.port(), 0, 0);
        let mut frame = Vec::new();
        reply.rst().ack(tcp.sequence_number().wrapping_add(1)).write(&mut frame, &[]).ok()?;
        Some(frame)
    }

    /// The frame that answers this packet's DNS `query` with NXDOMAIN.
    pub fn no_such_name(&self, query: simple_dns::Packet) -> Option<Vec<u8>> {
        let mut answer = simple_dns::Packet::new_reply(query.id());
        answer.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        *answer.rcode_mut() = RCODE::NameError;
        answer.questions = query.questions;
        let reply = self.reply()?.udp(self.destination.port(), self.source.port());
        let mut frame = Vec::new();
        reply.write(&mut frame, &answer.build_bytes_vec().ok()?).ok()?;
        Some(frame)
    }
}

/// The addresses in a DNS answer.
pub(super) fn addresses(answer: &simple_dns::Packet) -> Vec<IpAddr> {
    let address = |record: &simple_dns::ResourceRecord| match &record.rdata {
        RData::A(a) => Some(a.address.to_be_bytes().into()),
        RData::AAAA(aaaa) => Some(aaaa.address.to_be_bytes().into()),
        _ => None,
    };
    answer.answers.iter().filter_map(address).collect()
}
