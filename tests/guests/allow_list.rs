//! What a user network lets through. Each scenario has a network namespace of its own, in which
//! addresses on the loopback interface play the outside world.

use std::io::Write;
use std::net::{IpAddr, TcpListener, UdpSocket};
use std::process::Command;
use std::sync::mpsc;
use std::thread;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};

use crate::emulate::without_kvm;
use crate::own_init::Session;
use crate::support::*;

crate::scenarios! {
    an_open_network_has_ipv6_search_domains_and_udp_ports {
        kernels: [Ringlet, Distribution], rings: [Packed], host: Any, isolated: true, seconds: 10,
    }
    only_what_is_allowed_is_reached_or_looked_up {
        kernels: [Ringlet], rings: [Packed, Split], host: Any, isolated: true, seconds: 10,
    }
    an_allow_list_holds_on_an_emulated_host {
        kernels: [Ringlet], rings: [Packed], host: Native,
        isolated: true, quick: [], rest: Exotic, seconds: 20,
    }
    a_host_port_alone_opens_nothing_else {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true,
    }
}

const SH: Script = Script::new(include_str!("allow_list.sh"));

fn answer(query: &[u8], questions: &mpsc::Sender<String>) -> Vec<u8> {
    let question = Packet::parse(query).unwrap().questions.remove(0);
    let name = question.qname.to_string();
    let mut reply = Packet::new_reply(u16::from_be_bytes([query[0], query[1]]));
    reply.set_flags(PacketFlag::RECURSION_AVAILABLE);
    let address: Option<IpAddr> = match &*name {
        "good.test" | "db.corp.test" => "192.0.2.10".parse().ok(),
        "six.good.test" => "2001:db8::10".parse().ok(),
        "evil.test" => "192.0.2.66".parse().ok(),
        "rebound.good.test" => "10.0.2.2".parse().ok(),
        _ => None,
    };
    let data = match (address, question.qtype) {
        (Some(IpAddr::V4(address)), QTYPE::TYPE(TYPE::A)) => Some(RData::A(address.into())),
        (Some(IpAddr::V6(address)), QTYPE::TYPE(TYPE::AAAA)) => Some(RData::AAAA(address.into())),
        _ => None,
    };
    if address.is_none() {
        *reply.rcode_mut() = RCODE::NameError;
    }
    let record = |data| ResourceRecord::new(question.qname.clone(), CLASS::IN, 60, data);
    reply.answers.extend(data.map(record));
    reply.questions.push(question.clone());
    let _ = questions.send(name);
    reply.build_bytes_vec().unwrap()
}

/// Starts a name server, and servers that say hello at ports 80 and 81 of every address. Returns the
/// names that are looked up.
fn fake_outside_world() -> mpsc::Receiver<String> {
    host(&SH.call("add_addresses"));
    for listener in [80, 81].map(|port| TcpListener::bind(("::", port)).unwrap()) {
        thread::spawn(move || {
            listener.incoming().flatten().for_each(|mut client| drop(client.write_all(b"hello")))
        });
    }
    let (sender, questions) = mpsc::channel();
    let name_server = UdpSocket::bind("192.0.2.1:53").unwrap();
    thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((len, client)) = name_server.recv_from(&mut query) {
            name_server.send_to(&answer(&query[..len], &sender), client).unwrap();
        }
    });
    questions
}

/// Tries each `HOST:PORT`, and expects it to answer or not. Returns the log.
#[track_caller]
fn check(mut run: Command, targets: &[(&str, &str)]) -> String {
    let output = run.args(targets.iter().map(|(target, _)| target)).feed(b"");
    assert!(output.status.success(), "{}", text(&output.stderr));
    Values::parse(text(&output.stdout)).assert(targets);
    text(&output.stderr).into()
}

fn prober(guest: &Guest, flags: &str) -> Command {
    let mut run = guest.shell(flags, &SH.call(r#"probe "$@""#));
    run.arg("sh");
    run
}

fn an_open_network_has_ipv6_search_domains_and_udp_ports(guest: &Guest) {
    let _questions = fake_outside_world();
    let script = SH.call("probe db:80 six.good.test:80; probe_ipv6_gateway");
    guest.shell("--net", &script).values().assert(&[
        ("db:80", "yes"),
        ("six.good.test:80", "yes"),
        ("reached_hosts_loopback", "no"),
    ]);

    let script = SH.call("echo_one_datagram; probe 10.0.2.2:80 evil.test:80");
    let mut run = Session::start(guest.shell("--publish 5353:53/udp", &script));
    run.expect("listening\n");
    let client = UdpSocket::bind("127.0.0.1:0").unwrap();
    client.connect("127.0.0.1:5353").unwrap();
    client.send(b"ping").unwrap();
    let mut reply = [0; 4];
    assert_eq!((client.recv(&mut reply).unwrap(), &reply), (4, b"ping"));
    let output = run.0.wait_with_output().unwrap();
    Values::parse(text(&output.stdout)).assert(&[("10.0.2.2:80", "no"), ("evil.test:80", "yes")]);
}

fn check_allow_list(guest: &Guest, wrap: fn(Command) -> Command) {
    let questions = fake_outside_world();
    let flags = "--allow good.test:80,*.good.test --allow 192.0.2.32/27:81";
    let targets = [
        ("192.0.2.10:80", "no"),
        ("good.test:80", "yes"),
        ("good.test:81", "no"),
        ("six.good.test:81", "yes"),
        ("rebound.good.test:80", "no"),
        ("evil.test:80", "no"),
        ("192.0.2.66:80", "no"),
        ("2001:db8::66:80", "no"),
        ("192.0.2.40:81", "yes"),
        ("192.0.2.40:80", "no"),
    ];
    let log = check(wrap(prober(guest, flags)), &targets);
    assert!(log.contains("from looking up evil.test") && log.contains("192.0.2.66:80"), "{log}");
    let names = Vec::from_iter(questions.try_iter());
    assert!(!names.is_empty() && names.iter().all(|name| name.ends_with("good.test")), "{names:?}");
}

fn only_what_is_allowed_is_reached_or_looked_up(guest: &Guest) {
    check_allow_list(guest, |run| run);
}

fn an_allow_list_holds_on_an_emulated_host(guest: &Guest) {
    check_allow_list(guest, |run| without_kvm(&run));
}

fn a_host_port_alone_opens_nothing_else(guest: &Guest) {
    let questions = fake_outside_world();
    let targets = [
        ("localhost:80", "yes"),
        ("host.ringlet.internal:80", "yes"),
        ("host.ringlet.internal:81", "no"),
        ("192.0.2.10:80", "no"),
        ("good.test:80", "no"),
    ];
    check(prober(guest, "--host-port 80"), &targets);
    assert_eq!(questions.try_recv().ok(), None);
}
