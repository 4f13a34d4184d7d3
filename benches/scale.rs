//! What ten times the work costs in time, and in the VMM's private memory.

#[path = "guests/mod.rs"]
mod guests;

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use guests::files::{make_initramfs, scratch};
use guests::host::{self, Host};
use guests::hosts::Hosts;
use guests::report::table;
use guests::vmm::{Guest, Vmm};
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};

const GUEST: &str = "--guest";
const PORT: u32 = 7000;
const MEMORY_MIB: u32 = 256;
/// For the host to clear away the last VM, or for a guest to settle.
const REST: Duration = Duration::from_secs(2);
const COLUMNS: [&str; 6] = ["ms", "ms at 10x", "Ratio", "KiB", "KiB at 10x", "Ratio"];
const INIT: &str = "stty -echo; ulimit -n 20000; mount -t devtmpfs none /dev; echo ready
    while read -r line; do eval \"$line\"; echo done; done";

#[derive(Clone, Copy, Deserialize, Serialize)]
enum Work {
    /// vsock connections that each carry a byte both ways, and stay open.
    Connections,
    /// Files of a share that the guest looks up.
    Files,
    /// Disks with a queue each, which the guest finds and reads from.
    Queues,
    /// Guests that boot one after the other, and stay.
    Vms,
    /// The MiB of a guest that boots.
    Ram,
}

const ROWS: [(Work, u32, &str); 5] = [
    (Work::Connections, 200, "connections"),
    (Work::Files, 1000, "files"),
    (Work::Queues, 2, "queues"),
    (Work::Vms, 1, "VM"),
    (Work::Ram, MEMORY_MIB, "MiB of RAM"),
];

fn connect(count: u32) {
    let connect = |_| {
        let mut stream = Socket::new(Domain::VSOCK, Type::STREAM, None).unwrap();
        stream.connect(&SockAddr::vsock(libc::VMADDR_CID_HOST, PORT)).unwrap();
        stream.write_all(&[0]).and_then(|()| stream.read_exact(&mut [0])).map(|()| stream).unwrap()
    };
    let _streams: Vec<_> = (0..count).map(connect).collect();
    println!("done");
    thread::sleep(Duration::MAX);
}

fn accept(listener: &UnixListener) -> UnixStream {
    let (mut stream, _) = listener.accept().unwrap();
    stream.read_exact(&mut [0]).and_then(|()| stream.write_all(&[0])).map(|()| stream).unwrap()
}

fn boot(mib: u32, devices: &str) -> Guest {
    let flags = "vm --kernel kernel --initramfs initramfs --serial tty --console off";
    let flags = format!("{flags} --memory size={mib}M {devices} --cmdline");
    let mut guest = Guest::start(&flags, &["console=ttyS0 loglevel=2 pci=noearly"]);
    guest.expect("ready");
    guest
}

/// Milliseconds and KiB, from the start of the first VM.
fn cost(work: Work, count: u32) -> [f64; 2] {
    let directory = tempfile::tempdir_in(".").unwrap();
    let path = directory.path().file_name().unwrap().display();
    if let Work::Files | Work::Queues = work {
        (0..count).for_each(|it| fs::write(format!("{path}/{it}"), [0; 4096]).unwrap());
    }
    let mib = if let Work::Ram = work { count } else { MEMORY_MIB };
    let do_in = |mut guest: Guest, line: &str, meanwhile: &mut dyn FnMut()| {
        guest.say(&format!("{line}\n"));
        meanwhile();
        guest.expect("done");
        vec![guest]
    };
    thread::sleep(REST);
    let (start, mut streams) = (Instant::now(), Vec::new());
    let guests = match work {
        Work::Connections => {
            let listener = UnixListener::bind(format!("{path}/vsock_{PORT}")).unwrap();
            let guest = boot(mib, &format!("--vsock cid=3,socket={path}/vsock"));
            let mut accept_all = || streams.extend((0..count).map(|_| accept(&listener)));
            do_in(guest, &format!("/program {GUEST} {count}"), &mut accept_all)
        }
        Work::Files => {
            let guest = boot(mib, &format!("--fs tag=files,path={path}"));
            do_in(guest, "mount -t virtiofs files /files; du -s /files", &mut || {})
        }
        Work::Queues => {
            let disks: String = (0..count).map(|it| format!(" --disk path={path}/{it}")).collect();
            do_in(boot(mib, &disks), "find /dev -name 'vd*' -exec cat {} + > /dev/null", &mut || {})
        }
        Work::Vms => (0..count).map(|_| boot(mib, "")).collect(),
        Work::Ram => Vec::from_iter((count > 0).then(|| boot(mib, ""))),
    };
    let time = start.elapsed().as_secs_f64() * 1e3;
    [time, guests.iter().map(|it| it.overhead(mib).private_mib * 1024.0).sum()]
}

fn measure((work, count): (Work, u32), host: &Host) {
    ringlet_program::raise_fd_limit();
    host.prepare_to_time(&Vmm::Ringlet.program().unwrap());
    // This one fills the caches.
    boot(MEMORY_MIB, "");
    [0, count, 10 * count].iter().skip(host.reported).for_each(|&it| host::report(&cost(work, it)));
}

fn main() {
    host::serve(measure);
    if let [_, role, count] = &Vec::from_iter(env::args())[..]
        && role == GUEST
    {
        return connect(count.parse().unwrap());
    }
    let (hosts, scratch) = (Hosts::from_arguments(), scratch());
    let kernel = ringlet_kernel::build(None, |_| {}).unwrap();
    let initramfs = make_initramfs(scratch.path(), INIT, &[]);
    let rows: Vec<_> = ROWS.into_iter().filter(|(.., name)| hosts.wants(name)).collect();
    let figures = hosts.medians(&rows, |&(work, count, _)| {
        let costs: Vec<[f64; 2]> =
            hosts.run((work, count), [&kernel, &initramfs], Duration::from_secs(80));
        // What a run with none costs would hide the growth.
        [0, 1].map(|kind| [1, 2].map(|run| costs[run][kind] - costs[0][kind])).concat()
    });
    let rows = rows.iter().zip(&figures).map(|((_, count, name), figures)| {
        let cells = figures.chunks(2).flat_map(|it| [it[0], it[1], it[1] / it[0]]);
        (format!("{count} {name}"), cells.map(|it| format!("{it:.1}")))
    });
    hosts.publish("scale", "Ten times the work", &table(&COLUMNS, rows));
}
