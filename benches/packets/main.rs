//! The rate of small packets between a guest and its host, with and without the kernel patches for
//! rings.
//!
//! `--hardware` needs Ringlet's host patches in the running kernel.

use std::io::{self, Write};
use std::time::Duration;
use std::{env, fs};

use ringlet::{Network, Ring, Vm, Vsock};
use ringlet_bench_support::files::{make_initramfs, scratch};
use ringlet_bench_support::host::{self, Host};
use ringlet_bench_support::hosts::Hosts;
use ringlet_bench_support::machine::TAP;
use ringlet_bench_support::meter::Meter;
use ringlet_bench_support::network::{Endpoint, GUEST_ADDRESS, HOST_ADDRESS, PACKETS, create_tap};
use ringlet_bench_support::report::table;
use ringlet_bench_support::vmm::Vmm;
use socket2::{Domain, SockAddr, Socket, Type};

const GUEST: &str = "--guest";
const VSOCK_PORT: u32 = 7000;
const WORK: [&str; 3] = ["Net, to host", "Net, to guest", "vsock, to host"];

struct Row {
    name: &'static str,
    vhost: bool,
    ring: Ring,
    /// The expected feature bits for the packed ring and for in-order completion.
    features: &'static str,
}

/// The rows come in pairs, and the second of each pair is the baseline.
const ROWS: &[Row] = &[
    Row { name: "Kernel vhost, packed", vhost: true, ring: Ring::Packed, features: "10" },
    Row { name: "Kernel vhost, split", vhost: true, ring: Ring::Split, features: "00" },
    Row { name: "Ringlet, packed, in order", vhost: false, ring: Ring::Packed, features: "11" },
    Row { name: "Ringlet, packed, stock guest", vhost: false, ring: Ring::Packed, features: "10" },
];

/// Thousands of packets a second, and exits for a hundred packets.
type Figure = [f64; 2];

fn guest() {
    let endpoint = Endpoint::new(GUEST_ADDRESS, HOST_ADDRESS);
    endpoint
        .send_command(&fs::read_to_string("/sys/class/net/eth0/device/features").unwrap()[34..36]);
    loop {
        if endpoint.receive_command() == "net" {
            endpoint.send_packets();
            endpoint.send_command("done");
        } else {
            let mut stream = Socket::new(Domain::VSOCK, Type::STREAM, None).unwrap();
            stream.connect(&SockAddr::vsock(libc::VMADDR_CID_HOST, VSOCK_PORT)).unwrap();
            for _ in 0..PACKETS {
                stream.write_all(&[0; 64]).unwrap();
            }
        }
    }
}

fn listen_on_vsock(vhost: bool) -> Socket {
    let (domain, address) = match vhost {
        true => (Domain::VSOCK, SockAddr::vsock(libc::VMADDR_CID_ANY, VSOCK_PORT)),
        false => (Domain::UNIX, SockAddr::unix(format!("vsock_{VSOCK_PORT}")).unwrap()),
    };
    let listener = Socket::new(domain, Type::STREAM, None).unwrap();
    listener.bind(&address).unwrap();
    listener.listen(1).unwrap();
    listener
}

fn measure(name: String, host: &Host) {
    let row = ROWS.iter().find(|row| row.name == name).unwrap();
    create_tap();
    let builder = Vm::builder().kernel("kernel").memory(256 << 20).ring(row.ring);
    let parameters = format!("{} quiet pci=noearly", Vmm::Ringlet.console());
    let builder = builder.own_init(Some("initramfs".into())).command_line(parameters);
    let builder = builder.network(Network::tap(TAP).vhost(row.vhost));
    let vsock =
        if row.vhost { Vsock::new(7042).vhost(true) } else { Vsock::new(3).socket("vsock") };
    let vm = builder.vsock(vsock).prepare().unwrap();
    let endpoint = Endpoint::new(HOST_ADDRESS, GUEST_ADDRESS);
    let vm = vm.start().unwrap();
    endpoint.control.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    endpoint
        .control
        .peek(&mut [0])
        .unwrap_or_else(|_| panic!("the guest is silent: {}", vm.kernel_log()));
    assert_eq!(endpoint.receive_command(), row.features, "the kernels don't give {}", row.name);
    let listener = listen_on_vsock(row.vhost);
    let meter = Meter::new(Vec::new());
    let work: [&dyn Fn(); 3] = [
        &|| {
            endpoint.send_command("net");
            assert_eq!(endpoint.receive_command(), "done");
        },
        &|| endpoint.send_packets(),
        &|| {
            endpoint.send_command("vsock");
            let mut stream = io::BufReader::with_capacity(1 << 16, listener.accept().unwrap().0);
            assert_eq!(io::copy(&mut stream, &mut io::sink()).unwrap(), 64 * PACKETS as u64);
        },
    ];
    for work in &work[host.reported..] {
        let cost = meter.measure(work);
        let packets = PACKETS as f64;
        host::report(&[
            packets / cost.time.as_secs_f64() / 1e3,
            100. * cost.exits as f64 / packets,
        ]);
    }
}

fn main() {
    ringlet_bench_support::init!();
    host::serve(measure);
    if env::args().any(|word| word == GUEST) {
        return guest();
    }
    let hosts = Hosts::from_arguments().for_busy_guests();
    let scratch = scratch();
    let initramfs = make_initramfs(scratch.path(), include_str!("init.sh"), &[]);
    let with_kernel = |row: &'static Row| match row.name.contains("stock") {
        true => (row, ringlet_kernel::build_unpatched(|_| {}).unwrap()),
        false => (row, ringlet_kernel::build(None, |_| {}).unwrap()),
    };
    let rows: Vec<_> = ROWS.iter().filter(|row| hosts.wants(row.name)).map(with_kernel).collect();
    let figures = hosts.medians(&rows, |(row, kernel)| {
        hosts.run::<Figure>(row.name, [kernel, &initramfs], Duration::from_secs(10)).concat()
    });
    let rows = rows.iter().zip(&figures).map(|((row, _), figures)| {
        (row.name, figures.chunks(2).map(|pair| format!("{:.1} ({:.1})", pair[0], pair[1])))
    });
    hosts.publish("packets", "Thousands of packets a second (exits for 100)", &table(&WORK, rows));
}
