//! Small packets a second between a guest and its host, with and without the patches for rings.
//!
//! `--hardware` needs the host series in the running kernel.

#[path = "guests/mod.rs"]
mod guests;

use std::io::{self, Write};
use std::net::UdpSocket;
use std::time::Duration;
use std::{env, fs};

use guests::files::{make_initramfs, scratch, shell};
use guests::host::{self, Host};
use guests::hosts::Hosts;
use guests::meter::Meter;
use guests::report::table;
use ringlet::{Network, Ring, Vm, Vsock};
use socket2::{Domain, SockAddr, Socket, Type};

const GUEST: &str = "--guest";
const HOST_ADDRESS: &str = "10.9.0.1";
const GUEST_ADDRESS: &str = "10.9.0.2";
/// Packets end at the first port, unread. Orders and receipts go to the second.
const SINK: u16 = 7000;
const CONTROL: u16 = 7001;
/// With its headers and checksum, a frame of 64 bytes.
const PAYLOAD: [u8; 18] = [0; 18];
/// Half a ring, so that none is dropped.
const BURST: usize = 128;
const PACKETS: usize = 100 * BURST;
const WORK: [&str; 3] = ["Net, to host", "Net, to guest", "vsock, to host"];

struct Row {
    name: &'static str,
    vhost: bool,
    ring: Ring,
    /// The device's bits for the packed ring and for in-order completion.
    features: &'static str,
}

/// In pairs, of which the second is the baseline.
const ROWS: &[Row] = &[
    Row { name: "Kernel vhost, packed", vhost: true, ring: Ring::Packed, features: "10" },
    Row { name: "Kernel vhost, split", vhost: true, ring: Ring::Split, features: "00" },
    Row { name: "Ringlet, packed, in order", vhost: false, ring: Ring::Packed, features: "11" },
    Row { name: "Ringlet, packed, stock guest", vhost: false, ring: Ring::Packed, features: "10" },
];

/// Thousands of packets a second, and exits for a hundred packets.
type Figure = [f64; 2];

struct End {
    control: UdpSocket,
    /// It sends the packets too.
    sink: UdpSocket,
}

impl End {
    fn new(own: &str, other: &str) -> Self {
        let [control, sink] = [CONTROL, SINK].map(|port| {
            let socket = UdpSocket::bind((own, port)).unwrap();
            socket.connect((other, port)).map(|()| socket).unwrap()
        });
        Self { control, sink }
    }

    fn say(&self, word: &str) {
        self.control.send(word.as_bytes()).unwrap();
    }

    /// Gives receipts until another word comes.
    fn listen(&self) -> String {
        let mut word = [0; 16];
        loop {
            match self.control.recv(&mut word).map(|len| &word[..len]).unwrap() {
                b"got it?" => self.say("yes"),
                other => return String::from_utf8_lossy(other).into(),
            }
        }
    }

    fn send_packets(&self) {
        for _ in 0..PACKETS / BURST {
            (1..BURST).for_each(|_| _ = self.sink.send(&PAYLOAD).unwrap());
            self.say("got it?");
            assert_eq!(self.listen(), "yes");
        }
    }
}

fn guest() {
    let end = End::new(GUEST_ADDRESS, HOST_ADDRESS);
    end.say(&fs::read_to_string("/sys/class/net/eth0/device/features").unwrap()[34..36]);
    loop {
        if end.listen() == "net" {
            end.send_packets();
            end.say("done");
        } else {
            let mut stream = Socket::new(Domain::VSOCK, Type::STREAM, None).unwrap();
            stream.connect(&SockAddr::vsock(libc::VMADDR_CID_HOST, SINK.into())).unwrap();
            (0..PACKETS).for_each(|_| stream.write_all(&[0; 64]).unwrap());
        }
    }
}

fn listen_to_vsock(vhost: bool) -> Socket {
    let (domain, address) = match vhost {
        true => (Domain::VSOCK, SockAddr::vsock(libc::VMADDR_CID_ANY, SINK.into())),
        false => (Domain::UNIX, SockAddr::unix(format!("vsock_{SINK}")).unwrap()),
    };
    let listener = Socket::new(domain, Type::STREAM, None).unwrap();
    listener.bind(&address).and_then(|()| listener.listen(1)).map(|()| listener).unwrap()
}

fn measure(name: String, host: &Host) {
    let row = ROWS.iter().find(|it| it.name == name).unwrap();
    // SAFETY: this concerns no descriptor.
    #[allow(unsafe_code)]
    unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) }.unwrap();
    shell(&format!("ip tuntap add tap0 mode tap; ip address add {HOST_ADDRESS}/24 dev tap0"));
    let builder = Vm::builder().kernel("kernel").memory(256 << 20).ring(row.ring);
    let builder =
        builder.own_init(Some("initramfs".into())).command_line("console=ttyS0 quiet pci=noearly");
    let builder = builder.network(Network::tap("tap0").vhost(row.vhost));
    let vsock =
        if row.vhost { Vsock::new(7042).vhost(true) } else { Vsock::new(3).socket("vsock") };
    let vm = builder.vsock(vsock).prepare().unwrap();
    let (end, vm) = (End::new(HOST_ADDRESS, GUEST_ADDRESS), vm.start().unwrap());
    end.control.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    end.control
        .peek(&mut [0])
        .unwrap_or_else(|_| panic!("the guest is silent: {}", vm.kernel_log()));
    assert_eq!(end.listen(), row.features, "the kernels don't give {}", row.name);
    let (listener, meter) = (listen_to_vsock(row.vhost), Meter::new(Vec::new()));
    let work: [&dyn Fn(); 3] = [
        &|| {
            end.say("net");
            assert_eq!(end.listen(), "done");
        },
        &|| end.send_packets(),
        &|| {
            end.say("vsock");
            let mut stream = io::BufReader::with_capacity(1 << 16, listener.accept().unwrap().0);
            assert_eq!(io::copy(&mut stream, &mut io::sink()).unwrap(), 64 * PACKETS as u64);
        },
    ];
    for work in &work[host.reported..] {
        let (cost, packets) = (meter.measure(work), PACKETS as f64);
        host::report(&[
            packets / cost.time.as_secs_f64() / 1e3,
            100. * cost.exits as f64 / packets,
        ]);
    }
}

fn main() {
    host::serve(measure);
    if env::args().any(|it| it == GUEST) {
        return guest();
    }
    let (mut hosts, scratch) = (Hosts::from_arguments(), scratch());
    hosts.kernel =
        hosts.counts_instructions.then(|| ringlet_kernel::build_host(None, |_| {}).unwrap());
    let init = format!(
        "mkdir /sys; mount -t sysfs none /sys; ip address add {GUEST_ADDRESS}/24 dev eth0
        ip link set eth0 up; exec /program {GUEST}"
    );
    let initramfs = make_initramfs(scratch.path(), &init, &[]);
    let with_kernel = |row: &'static Row| match row.name.contains("stock") {
        true => (row, ringlet_kernel::build_unpatched(|_| {}).unwrap()),
        false => (row, ringlet_kernel::build(None, |_| {}).unwrap()),
    };
    let rows: Vec<_> = ROWS.iter().filter(|it| hosts.wants(it.name)).map(with_kernel).collect();
    let figures = hosts.medians(&rows, |(row, kernel)| {
        hosts.run::<Figure>(row.name, [kernel, &initramfs], Duration::from_secs(10)).concat()
    });
    let rows = rows.iter().zip(&figures).map(|((row, _), figures)| {
        (row.name, figures.chunks(2).map(|it| format!("{:.1} ({:.1})", it[0], it[1])))
    });
    hosts.publish("packets", "Thousands of packets a second (exits for 100)", &table(&WORK, rows));
}
