//! What a user network takes from the host's own.

use std::fs;
use std::net::Ipv4Addr;

use ringlet_devices::net::EgressFilter;
use ringlet_devices::net::firewall::NAME_SERVER;

/// Set on an emulated host whose outer machine has IPv6.
pub const OUTER_IPV6_VARIABLE: &str = "RINGLET_OUTER_IPV6";

fn resolv_conf() -> String {
    String::from_utf8_lossy(&fs::read("/etc/resolv.conf").unwrap_or_default()).into()
}

/// Drops frames for link-local addresses, apart from DNS queries to the host's name servers.
pub fn egress_filter() -> EgressFilter {
    EgressFilter::for_host(&resolv_conf())
}

/// If the host has an IPv6 address that leads beyond its links, an interface with a link-local
/// address. passt has IPv6 only if it is given such an interface.
pub(super) fn ipv6_interface() -> Option<String> {
    const GLOBAL: &str = "00";
    const LINK: &str = "20";
    let table = fs::read_to_string("/proc/net/if_inet6").ok()?;
    let with_scope = |wanted| {
        table.lines().find_map(|line| match Vec::from_iter(line.split_whitespace())[..] {
            [_, _, _, scope, _, name] if scope == wanted => Some(name),
            _ => None,
        })
    };
    with_scope(GLOBAL).and(with_scope(LINK)).map(Into::into)
}

/// Whether a guest gets IPv6.
pub fn has_ipv6() -> bool {
    std::env::var_os(OUTER_IPV6_VARIABLE).is_some() || ipv6_interface().is_some()
}

/// The text of a guest's `/etc/resolv.conf`.
pub fn guest_resolv_conf() -> String {
    translate(&resolv_conf())
}

fn translate(hosts: &str) -> String {
    let mut servers = Vec::new();
    let mut domains = Vec::new();
    for line in hosts.lines() {
        let mut words = line.split_whitespace().take_while(|word| !word.starts_with(['#', ';']));
        match words.next() {
            Some("nameserver") => servers.extend(words.next()),
            // As in glibc, the last of these lines wins.
            Some("search" | "domain") => domains = words.collect(),
            _ => {}
        }
    }
    // passt forwards a query in the version of IP that it came in.
    let needs_ipv6 =
        !servers.is_empty() && servers.iter().all(|server| server.parse::<Ipv4Addr>().is_err());
    let server = if needs_ipv6 { NAME_SERVER.v6.to_string() } else { NAME_SERVER.v4.to_string() };
    let mut text = format!("nameserver {server}\n");
    if !domains.is_empty() {
        text += &format!("search {}\n", domains.join(" "));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_guest_gets_the_search_domains_and_a_name_server_that_works() {
        assert_eq!(translate(""), "nameserver 10.0.2.3\n");
        let hosts =
            "domain old\r\nnameserver ::1\r\nnameserver\t127.0.0.53\r\nsearch a.test\tb # c\r\n";
        assert_eq!(translate(hosts), "nameserver 10.0.2.3\nsearch a.test b\n");
        assert_eq!(
            translate("#search a\nnameserver 2001:db8::1"),
            "nameserver fd72:696e:676c::3\n"
        );
    }
}
