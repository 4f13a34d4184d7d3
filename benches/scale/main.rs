//! What ten times the work costs in time, and in the VMM's private memory.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use ringlet_bench_support::files::{make_initramfs, scratch};
use ringlet_bench_support::host::{self, Host};
use ringlet_bench_support::hosts::Hosts;
use ringlet_bench_support::report::table;
use ringlet_bench_support::vmm::{Guest, Vmm};
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};

const GUEST: &str = "--guest";
const PORT: u32 = 7000;
const MEMORY_MIB: u32 = 256;
/// Time for the host to tear down the previous VM.
const SETTLE_TIME: Duration = Duration::from_secs(2);
const COLUMNS: [&str; 6] = ["ms", "ms at 10x", "Ratio", "KiB", "KiB at 10x", "Ratio"];
const INIT: &str = include_str!("init.sh");

#[derive(Clone, Copy, Deserialize, Serialize)]
enum Work {
    /// vsock connections that each carry a byte both ways, and stay open.
    Connections,
    /// Files of a share that the guest looks up.
    Files,
    /// Disks with a queue each, which the guest finds and reads from.
    Queues,
    /// Guests that boot one after the other, and keep running.
    Vms,
    /// The RAM of a guest that boots, in MiB.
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
        stream.write_all(&[0]).unwrap();
        stream.read_exact(&mut [0]).unwrap();
        stream
    };
    let _streams: Vec<_> = (0..count).map(connect).collect();
    println!("done");
    thread::sleep(Duration::MAX);
}

fn accept(listener: &UnixListener) -> UnixStream {
    let (mut stream, _) = listener.accept().unwrap();
    stream.read_exact(&mut [0]).unwrap();
    stream.write_all(&[0]).unwrap();
    stream
}

fn boot(mib: u32, devices: &str) -> Guest {
    let flags = "vm --kernel kernel --initramfs initramfs --serial tty --console off";
    let flags = format!("{flags} --memory size={mib}M {devices} --cmdline");
    let parameters = format!("{} loglevel=2 pci=noearly", Vmm::Ringlet.console());
    let mut guest = Guest::start(&flags, &[&parameters]);
    guest.expect("ready");
    guest
}

/// Returns the milliseconds since the first VM's start, and the KiB of the VMMs' private memory.
fn cost(work: Work, count: u32) -> [f64; 2] {
    let directory = tempfile::tempdir_in(".").unwrap();
    let path = directory.path().file_name().unwrap().display();
    if let Work::Files | Work::Queues = work {
        for index in 0..count {
            fs::write(format!("{path}/{index}"), [0; 4096]).unwrap();
        }
    }
    let mib = if let Work::Ram = work { count } else { MEMORY_MIB };
    let run_in_guest = |mut guest: Guest, line: &str, meanwhile: &mut dyn FnMut()| {
        guest.send(&format!("{line}\n"));
        meanwhile();
        guest.expect("done");
        vec![guest]
    };
    thread::sleep(SETTLE_TIME);
    let start = Instant::now();
    let mut streams = Vec::new();
    let guests = match work {
        Work::Connections => {
            let listener = UnixListener::bind(format!("{path}/vsock_{PORT}")).unwrap();
            let guest = boot(mib, &format!("--vsock cid=3,socket={path}/vsock"));
            let mut accept_all = || streams.extend((0..count).map(|_| accept(&listener)));
            run_in_guest(guest, &format!("/program {GUEST} {count}"), &mut accept_all)
        }
        Work::Files => {
            let guest = boot(mib, &format!("--fs tag=files,path={path}"));
            run_in_guest(guest, "mount -t virtiofs files /files; du -s /files", &mut || {})
        }
        Work::Queues => {
            let disks: String =
                (0..count).map(|index| format!(" --disk path={path}/{index}")).collect();
            run_in_guest(
                boot(mib, &disks),
                "find /dev -name 'vd*' -exec cat {} + > /dev/null",
                &mut || {},
            )
        }
        Work::Vms => (0..count).map(|_| boot(mib, "")).collect(),
        Work::Ram if count == 0 => Vec::new(),
        Work::Ram => vec![boot(mib, "")],
    };
    let time = start.elapsed().as_secs_f64() * 1e3;
    [time, guests.iter().map(|guest| guest.overhead(mib).private_mib * 1024.0).sum()]
}

fn measure((work, count): (Work, u32), host: &Host) {
    ringlet_program::raise_fd_limit();
    host.prepare_to_time(&Vmm::Ringlet.program().unwrap());
    // The first boot warms the host's caches.
    boot(MEMORY_MIB, "");
    for amount in [0, count, 10 * count].into_iter().skip(host.reported) {
        host::report(&cost(work, amount));
    }
}

fn main() {
    ringlet_bench_support::init!();
    host::serve(measure);
    if let [_, role, count] = &Vec::from_iter(env::args())[..]
        && role == GUEST
    {
        return connect(count.parse().unwrap());
    }
    let hosts = Hosts::from_arguments();
    let scratch = scratch();
    let kernel = ringlet_kernel::build(None, |_| {}).unwrap();
    let initramfs = make_initramfs(scratch.path(), INIT, &[]);
    let rows: Vec<_> = ROWS.into_iter().filter(|(.., name)| hosts.wants(name)).collect();
    let figures = hosts.medians(&rows, |&(work, count, _)| {
        let costs: Vec<[f64; 2]> =
            hosts.run((work, count), [&kernel, &initramfs], Duration::from_secs(80));
        // Subtract the cost of a run with no work, which would hide the growth.
        [0, 1].map(|kind| [1, 2].map(|run| costs[run][kind] - costs[0][kind])).concat()
    });
    let rows = rows.iter().zip(&figures).map(|((_, count, name), figures)| {
        let cells = figures.chunks(2).flat_map(|pair| [pair[0], pair[1], pair[1] / pair[0]]);
        (format!("{count} {name}"), cells.map(|cell| format!("{cell:.1}")))
    });
    hosts.publish("scale", "Ten times the work", &table(&COLUMNS, rows));
}
