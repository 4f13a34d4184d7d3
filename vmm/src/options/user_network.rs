//! The flags for a user network, which `ringlet run` and `ringlet vm` share.

use std::net::{Ipv4Addr, SocketAddrV4};

use crate::config::{AllowRule, Network};
use crate::error::{Result, invalid};

#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub(super) struct UserNetworkFlags {
    /// Forward a port of the host, on 127.0.0.1 by default, to the guest; implies a user network
    #[arg(long, short, value_name = "[ADDRESS:]HOST:GUEST[/udp]", value_parser = parse_published_port)]
    publish: Vec<PublishedPort>,
    /// Give the guest a network on which it can reach and look up only these, such as *.example.com:443
    #[arg(long, value_name = "HOST|CIDR[:PORT]", value_delimiter = ',')]
    allow: Vec<AllowRule>,
    /// Let the guest reach this port of the host's loopback, at 10.0.2.2, or at its own localhost in `run`
    #[arg(long, value_name = "PORT", value_delimiter = ',')]
    host_port: Vec<u16>,
}

#[derive(Clone, Debug)]
struct PublishedPort {
    host: SocketAddrV4,
    guest_port: u16,
    is_udp: bool,
}

impl UserNetworkFlags {
    /// The user network, if the flags imply one or one is `given`.
    pub fn apply(&self, given: Option<Network>) -> Option<Network> {
        let is_open = given.is_some() || !self.publish.is_empty();
        if !is_open && self.allow.is_empty() && self.host_port.is_empty() {
            return None;
        }
        let mut network = given.unwrap_or_else(Network::user);
        if !is_open || !self.allow.is_empty() {
            network = network.allow_only(self.allow.iter().cloned());
        }
        for &PublishedPort { host, guest_port, is_udp } in &self.publish {
            let publish = if is_udp { Network::publish_udp } else { Network::publish };
            network = publish(network, host, guest_port);
        }
        for &port in &self.host_port {
            network = network.host_port(port);
        }
        Some(network)
    }
}

fn parse_published_port(text: &str) -> Result<PublishedPort> {
    let (ports, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
    let is_udp = protocol.eq_ignore_ascii_case("udp");
    if (is_udp || protocol.eq_ignore_ascii_case("tcp"))
        && let Some((host, guest)) = ports.rsplit_once(':')
        && let Ok(guest_port) = guest.parse()
    {
        let on_loopback = host.parse().map(|port| SocketAddrV4::new(Ipv4Addr::LOCALHOST, port));
        if let Ok(host) = on_loopback.or(host.parse()) {
            return Ok(PublishedPort { host, guest_port, is_udp });
        }
    }
    invalid!(
        "write two ports, as in 8080:80 or 5353:53/udp, or 0.0.0.0:8080:80 with an IPv4 address"
    )
}
