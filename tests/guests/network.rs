//! NICs in the VMM. Each scenario has a network namespace of its own.

use std::net::{TcpListener, TcpStream, UdpSocket};
use std::process::{Command, Stdio};
use std::{fs, thread};

use ringlet_test_driver::daemon::Daemon;

use crate::emulate::without_kvm;
use crate::own_init::*;
use crate::support::*;

crate::scenarios! {
    a_tap_carries_several_queues_with_offloads {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any,
        isolated: true, seconds: 15,
    }
    an_inherited_tap_gets_no_offload_that_was_declined {
        kernels: [Ringlet], rings: [Packed, Split], host: Any,
        isolated: true, quick: [(Ringlet, Split)], seconds: 15,
    }
    a_user_network_leads_out_and_publishes_ports {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any,
        isolated: true, seconds: 10,
    }
    a_user_network_leads_out_of_an_emulated_host {
        kernels: [Ringlet], rings: [Packed], host: Native,
        isolated: true, quick: [], rest: Exotic, seconds: 20,
    }
    there_is_no_network_by_default {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true,
    }
}

const SH: Script = Script::new(include_str!("network.sh"));

/// Makes `tap0`, where the host is 10.9.0.1.
pub fn make_tap(flags: &str) {
    host(&format!(
        "ip tuntap add tap0 mode tap {flags}; ip address add 10.9.0.1/24 dev tap0; ip link set tap0 up"
    ));
}

pub const JOIN_TAP: &str = "ip address add 10.9.0.2/24 dev eth0; ip link set eth0 up";

/// The bytes and the frames that the guest has sent.
pub fn received_by_tap() -> (u64, u64) {
    let table = fs::read_to_string("/proc/self/net/dev").unwrap();
    let mut fields = table.split_once("tap0:").unwrap().1.split_whitespace();
    [0, 1].map(|_| fields.next().unwrap().parse().unwrap()).into()
}

pub fn iperf3_server() -> Daemon {
    let mut command = Command::new("iperf3");
    command
        .args(["--server", "--forceflush", "--interval=0", "--bind=10.9.0.1"])
        .stdout(Stdio::piped());
    // iperf3 resizes a file that it has unlinked, which 9p can't do.
    command.env("TMPDIR", ".");
    let mut server = Daemon::spawn(command);
    read_until(server.child.stdout.as_mut().unwrap(), "Server listening");
    server
}

/// Runs traffic both ways. Returns the guest's description of its NIC, and the mean sizes of the
/// frames that it sent and received.
fn measure(guest: &Guest, flags: &str, wrap: impl Fn(Command) -> Command) -> (Values, [u64; 2]) {
    let script = SH.call("exchange_traffic");
    let _server = iperf3_server();
    let listener = TcpListener::bind("10.9.0.1:7000").unwrap();
    let flags = format!("--cpus boot=2 --fs tag=host,path=/,readonly=on --net {flags}");
    let mut vm = Session::start(wrap(vm(guest, &flags, "", &script)));
    let nic = vm.values_until("connecting");
    let data = noise(1 << 20);
    assert!(exchange(&listener.accept().unwrap().0, &data) == data);
    assert_eq!(vm.expect("sent\n"), "");
    let (bytes, frames) = received_by_tap();
    vm.say("\n");
    let received = vm.values_until("received").number("mean_frame");
    vm.finish();
    (nic, [bytes / frames, received])
}

fn a_tap_carries_several_queues_with_offloads(guest: &Guest) {
    make_tap("multi_queue");
    let (nic, means) = measure(guest, "tap=tap0,num_queues=4,mtu=1000", |vm| vm);
    // The features are checksums, the MTU, the MAC address, segmentation both ways, and mergeable buffers.
    nic.assert(&[
        ("mtu", "1000"),
        ("queues", "rx-0\nrx-1\ntx-0\ntx-1"),
        ("features", "1101010111111111"),
    ]);
    assert!(host("ip link show tap0").contains(" mtu 1000 "));
    assert!(means.iter().all(|&mean| mean > 1100), "frames were segmented: {means:?}");
}

/// `command`, with an fd of `tap0` in place of the word `DESCRIPTOR`.
pub fn with_tap_open(command: Command) -> Command {
    wrapped(&["sh", "-ec", &SH.call(r#"with_tap_open "$@""#), "sh"], &command)
}

fn an_inherited_tap_gets_no_offload_that_was_declined(guest: &Guest) {
    make_tap("");
    let (nic, means) = measure(guest, "fd=[DESCRIPTOR],offload_csum=off", with_tap_open);
    nic.assert(&[("mtu", "1500"), ("queues", "rx-0\ntx-0"), ("features", "0000010000000001")]);
    assert!(means.iter().all(|&mean| mean <= 1526), "{means:?}");
}

fn check_user_network(guest: &Guest, wrap: impl Fn(Command) -> Command) {
    host(&SH.call("fake_outside_world"));
    let outside = TcpListener::bind("192.0.2.1:7000").unwrap();
    let name_server = UdpSocket::bind("192.0.2.1:53").unwrap();
    let _private = TcpListener::bind("127.0.0.1:7001").unwrap();
    thread::spawn(move || {
        let (_, client) = name_server.recv_from(&mut [0; 99]).unwrap();
        name_server.send_to(b"answer\n", client).unwrap();
    });
    let script = SH.call("use_user_network");
    let mut run = Session::start(wrap(guest.shell("--net --publish 8080:80", &script)));
    run.values_until("connecting")
        .assert(&[("dns_reply", "answer"), ("reached_hosts_loopback", "no")]);
    let data = noise(1 << 20);
    assert!(exchange(&outside.accept().unwrap().0, &data) == data);

    run.expect("listening");
    assert!(TcpStream::connect("192.0.2.1:8080").is_err(), "the port is only on loopback");
    assert!(exchange(&TcpStream::connect("127.0.0.1:8080").unwrap(), &data) == data);
    assert!(run.0.wait_with_output().unwrap().status.success());
    assert!(TcpStream::connect("127.0.0.1:8080").is_err(), "passt has ended");
}

fn a_user_network_leads_out_and_publishes_ports(guest: &Guest) {
    check_user_network(guest, |run| run);
}

fn a_user_network_leads_out_of_an_emulated_host(guest: &Guest) {
    check_user_network(guest, |run| without_kvm(&run));
}

fn there_is_no_network_by_default(guest: &Guest) {
    assert_eq!(guest.shell("", "ls /sys/class/net").ok(), "lo\n");
}
