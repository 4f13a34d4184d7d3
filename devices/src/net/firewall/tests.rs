use etherparse::{IpHeaders, PacketBuilder, PacketBuilderStep};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Question, RCODE, ResourceRecord, TYPE};

use super::*;

const SOURCE: &str = "10.0.2.15:4000";
const RESOLVER: &str = "10.0.2.3:53";

fn firewall(rules: &[&str]) -> Firewall {
    let allowed = Some(rules.iter().map(|rule| rule.parse().unwrap()).collect());
    Firewall::new(Policy { allowed, host_ports: vec![5432], published_udp_ports: vec![4000] })
}

fn ip(from: &str, to: &str) -> (PacketBuilderStep<IpHeaders>, u16, u16) {
    let [from, to]: [SocketAddr; 2] = [from, to].map(|text| text.parse().unwrap());
    let link = PacketBuilder::ethernet2([2; 6], [4; 6]);
    let step = match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => link.ipv4(from.octets(), to.octets(), 9),
        (_, IpAddr::V6(to)) => link.ipv6(GUEST.v6.octets(), to.octets(), 9),
        _ => unreachable!(),
    };
    (step, from.port(), to.port())
}

fn syn(to: &str) -> Vec<u8> {
    let (step, from, to) = ip(SOURCE, to);
    let mut frame = Vec::new();
    step.tcp(from, to, 7, 100).syn().write(&mut frame, &[]).unwrap();
    frame
}

fn udp(from: &str, to: &str, payload: &[u8]) -> Vec<u8> {
    let (step, from, to) = ip(from, to);
    let mut frame = Vec::new();
    step.udp(from, to).write(&mut frame, payload).unwrap();
    frame
}

fn dns(names: &[&str], answer: Option<[u8; 4]>) -> Vec<u8> {
    let mut message = simple_dns::Packet::new_query(9);
    for name in names.iter().map(|name| Name::new_unchecked(name)) {
        message.questions.push(Question::new(
            name.clone(),
            TYPE::A.into(),
            CLASS::IN.into(),
            false,
        ));
        let record = |address| RData::A(Ipv4Addr::from(address).into());
        message.answers.extend(answer.map(|a| ResourceRecord::new(name, CLASS::IN, 1, record(a))));
    }
    message.build_bytes_vec().unwrap()
}

fn passes(firewall: &Firewall, frame: &[u8]) -> bool {
    firewall.check(frame) == Verdict::Pass
}

#[test]
fn only_listed_addresses_and_ports_are_reached() {
    let firewall = firewall(&["10.0.0.0/8", "192.0.2.1:443", "2001:db8::/32", "192.0.2.2:53"]);
    for to in ["10.1.1.1:1", "192.0.2.1:443", "[2001:db8::5]:80", "10.0.2.2:5432", "192.0.2.2:53"] {
        assert!(passes(&firewall, &syn(to)) && passes(&firewall, &udp(SOURCE, to, b"")), "{to}");
    }
    let gateway = format!("[{}]:22", GATEWAY.v6);
    for to in ["192.0.2.1:80", "[2001:db9::5]:80", "10.0.2.2:22", &gateway, "10.1.1.1:53"] {
        assert!(matches!(firewall.check(&syn(to)), Verdict::Refuse(Some(_))), "{to}");
        assert!(!passes(&firewall, &udp(SOURCE, to, b"")), "{to}");
    }
    assert!(!passes(&firewall, &syn(RESOLVER)));
    assert!(!passes(&firewall, &udp("192.0.2.9:1", "10.0.2.2:5432", b"")), "a forged source");

    let mut fragment = syn("192.0.2.1:443");
    fragment[14 + 6] |= 0x20;
    let plain = syn("192.0.2.1:443");
    let tagged = [&plain[..12], &[0x81, 0, 0, 1], &plain[12..]].concat();
    assert!(!passes(&firewall, &fragment) && !passes(&firewall, &tagged));
}

#[test]
fn a_name_opens_the_addresses_that_the_name_server_gives() {
    let mut firewall = firewall(&["good.example:443"]);
    let query = |names: &[&str]| udp(SOURCE, RESOLVER, &dns(names, None));
    assert!(passes(&firewall, &query(&["GOOD.example"])));
    assert!(!passes(&firewall, &query(&["good.example", "secret.evil.example"])));
    let Verdict::Refuse(Some(reply)) = firewall.check(&query(&["secret.good.example"])) else {
        panic!("the query should get an answer");
    };
    assert_eq!(Packet::parse(&reply).unwrap().dns().unwrap().0.rcode(), RCODE::NameError);

    let answer = |from, name, last| udp(from, SOURCE, &dns(&[name], Some([192, 0, 2, last])));
    firewall.observe(&answer(RESOLVER, "good.example", 1));
    firewall.observe(&answer(RESOLVER, "evil.example", 2));
    firewall.observe(&answer("192.0.2.9:53", "good.example", 3));
    assert!(passes(&firewall, &syn("192.0.2.1:443")));
    for to in ["192.0.2.1:80", "192.0.2.2:443", "192.0.2.3:443"] {
        assert!(!passes(&firewall, &syn(to)), "{to}");
    }
}

#[test]
fn only_a_published_port_answers_its_clients() {
    let mut firewall = firewall(&[]);
    let client = "10.0.2.2:40000";
    assert!(!passes(&firewall, &udp(SOURCE, client, b"")));
    for port in [SOURCE, "10.0.2.15:4001"] {
        firewall.observe(&udp(client, port, b""));
    }
    assert!(passes(&firewall, &udp(SOURCE, client, b"")));
    assert!(!passes(&firewall, &udp("10.0.2.15:4001", client, b"")));
    assert!(!passes(&firewall, &syn(client)));
}
