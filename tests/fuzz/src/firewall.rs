//! An allow-list's rules, and the frames that its firewall gets from either side.

use arbitrary::{Result, Unstructured};
use ringlet_devices::net::firewall::{AllowRule, Firewall, GUEST, NAME_SERVER, Policy, Verdict};

/// A UDP datagram between port 53 of two addresses.
fn datagram(from: [u8; 4], to: [u8; 4], payload: &[u8]) -> Vec<u8> {
    let len = |headers: usize| ((headers + payload.len()) as u16).to_be_bytes();
    let ip = [&[0x45, 0][..], &len(28), &[0, 0, 0, 0, 9, 17, 0, 0], &from, &to].concat();
    [&[0; 12][..], &[8, 0], &ip, &[0, 53, 0, 53], &len(8), &[0, 0], payload].concat()
}

pub fn frames(input: &mut Unstructured) -> Result<()> {
    let mut rules = vec!["*.test".parse().unwrap()];
    if let Ok(rule) = input.arbitrary::<&str>()?.parse::<AllowRule>() {
        assert_eq!(rule.to_string().parse(), Ok(rule.clone()));
        rules.push(rule);
    }
    let policy =
        Policy { allowed: Some(rules), host_ports: vec![80], published_udp_ports: vec![53] };
    let mut firewall = Firewall::new(policy);
    let bytes = crate::rest(input)?;
    let [guest, name_server] = [GUEST.v4, NAME_SERVER.v4].map(|address| address.octets());
    firewall.check(bytes);
    firewall.check(&datagram(guest, name_server, bytes));
    firewall.observe(&datagram(name_server, guest, bytes));
    // Whatever the name server has said, the host's loopback stays closed.
    assert_ne!(firewall.check(&datagram(guest, [10, 0, 2, 2], &[])), Verdict::Pass);
    firewall.observe(bytes);
    Ok(())
}
