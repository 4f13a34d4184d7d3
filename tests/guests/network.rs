//! Network cards in the VMM. Each scenario has a network namespace of its own.

use std::io::Read;
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::process::{Command, Stdio};
use std::{fs, thread};

use ringlet_test_driver::daemon::Daemon;

use crate::emulate::without_kvm;
use crate::own_init::*;
use crate::support::*;

crate::scenarios! {
    a_tap_carries_several_queues_with_offloads {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any, isolated: true,
    }
    an_inherited_tap_gets_no_offload_that_was_declined {
        kernels: [Ringlet], rings: [Packed, Split], host: Any, isolated: true,
    }
    a_user_network_leads_out_and_publishes_ports {
        kernels: [Ringlet, Distribution], rings: [Packed, Split], host: Any, isolated: true,
    }
    a_user_network_leads_out_of_an_emulated_host {
        kernels: [Ringlet], rings: [Packed], host: Native, isolated: true,
    }
    there_is_no_network_by_default {
        kernels: [Ringlet], rings: [Packed], host: Any, isolated: true,
    }
}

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
    // It resizes a file that it has unlinked, which 9p can't do.
    command.env("TMPDIR", ".");
    let mut server = Daemon::spawn(command);
    read_until(server.child.stdout.as_mut().unwrap(), "Server listening");
    server
}

/// Runs traffic both ways. Returns the guest's report, and the mean frame that it sent and received.
fn measure(guest: &Guest, flags: &str, wrap: impl Fn(Command) -> Command) -> (String, [u64; 2]) {
    let script = format!(
        "{MOUNT_HOST}; {JOIN_TAP}; cd /sys/class/net/eth0; echo $(cat mtu; ls queues; cut -c 1-16 device/features)
        ping -c 1 -s 20000 10.9.0.1 > /dev/null; hosts socat -t 600 TCP:10.9.0.1:7000 EXEC:/bin/cat
        for way in '' --reverse; do hosts iperf3 -c 10.9.0.1 -n 8M --parallel 4 $way > /dev/null
            echo $(($(cat statistics/rx_bytes) / $(cat statistics/rx_packets))); read -r line; done"
    );
    let (_server, listener) = (iperf3_server(), TcpListener::bind("10.9.0.1:7000").unwrap());
    let flags = format!("--cpus boot=2 --fs tag=host,path=/,readonly=on --net {flags}");
    let mut vm = Session::start(wrap(vm(guest, &flags, "", &script)));
    let (report, data) = (vm.expect("\n"), noise(1 << 20));
    assert!(exchange(&listener.accept().unwrap().0, &data) == data);
    vm.expect("\n");
    let (bytes, frames) = received_by_tap();
    vm.say("\n\n");
    let received = vm.expect("\n").parse().unwrap();
    vm.finish();
    (report, [bytes / frames, received])
}

fn a_tap_carries_several_queues_with_offloads(guest: &Guest) {
    make_tap("multi_queue");
    let (report, means) = measure(guest, "tap=tap0,num_queues=4,mtu=1000", |vm| vm);
    // Checksums, the MTU, the address, segmentation both ways, and mergeable buffers.
    assert_eq!(report, "1000 rx-0 rx-1 tx-0 tx-1 1101010111111111");
    assert!(host("ip link show tap0").contains(" mtu 1000 "));
    assert!(means.iter().all(|&mean| mean > 1100), "frames were not left whole: {means:?}");
}

/// The same command, with the number of an open `tap0` in place of the word `DESCRIPTOR`.
pub fn with_tap_open(command: Command) -> Command {
    // TUNSETIFF, for a tap with virtio headers and no packet information.
    let opener = r#"$^F = 99; open(my $tap, "+<", "/dev/net/tun") or die;
        ioctl($tap, 0x400454ca, my $request = pack("Z16 s x22", "tap0", 0x5002)) or die;
        s/DESCRIPTOR/fileno($tap)/e for @ARGV; exec @ARGV"#;
    let mut perl = piped("perl");
    perl.args(["-e", opener]).arg(command.get_program()).args(command.get_args());
    perl
}

fn an_inherited_tap_gets_no_offload_that_was_declined(guest: &Guest) {
    make_tap("");
    let (report, means) = measure(guest, "fd=[DESCRIPTOR],offload_csum=off", with_tap_open);
    assert_eq!(report, "1500 rx-0 tx-0 0000010000000001");
    assert!(means.iter().all(|&mean| mean <= 1526), "{means:?}");
}

fn check_user_network(guest: &Guest, wrap: impl Fn(Command) -> Command) {
    host(
        "ip address add 192.0.2.1/32 dev lo; echo nameserver 192.0.2.1 > resolv.conf
        mount --bind resolv.conf /etc/resolv.conf",
    );
    let (outside, names) = (TcpListener::bind("192.0.2.1:7000"), UdpSocket::bind("192.0.2.1:53"));
    let _private = TcpListener::bind("127.0.0.1:7001").unwrap();
    thread::spawn(move || {
        let names = names.unwrap();
        names.send_to(b"answer\n", names.recv_from(&mut [0; 99]).unwrap().1).unwrap();
    });
    let script = "read _ server < /etc/resolv.conf
        bash -c \"exec 3<> /dev/udp/$server/53; echo question >&3; head -c 7 <&3\"
        socat -u /dev/null TCP:10.0.2.2:7001,connect-timeout=2 2> /dev/null || echo private
        socat -t 600 TCP:192.0.2.1:7000 EXEC:cat
        socat -d -d -t 600 TCP-LISTEN:80 EXEC:cat 2>&1 | (grep -m 1 listening; cat > /dev/null)";
    let mut run = wrap(guest.shell("--net --publish 8080:80", script)).spawn().unwrap();
    let (output, data) = (run.stdout.as_mut().unwrap(), noise(1 << 20));
    assert_eq!(read_until(output, "private\n"), "answer\nprivate\n");
    assert!(exchange(&outside.unwrap().accept().unwrap().0, &data) == data);

    read_until(output, "listening");
    assert!(TcpStream::connect("192.0.2.1:8080").is_err(), "it is published on loopback alone");
    assert!(exchange(&TcpStream::connect("127.0.0.1:8080").unwrap(), &data) == data);
    output.read_to_end(&mut Vec::new()).unwrap();
    assert!(run.wait().unwrap().success());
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
