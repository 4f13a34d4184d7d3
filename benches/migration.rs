//! Live migration between two processes of one host: its downtime, its bytes and its time.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::ChildStdout;
use std::time::{Duration, Instant};
use std::{env, fs, hint, io, thread};

use ringlet_bench_support::files::{make_initramfs, scratch, shell};
use ringlet_bench_support::host::{self, Host, in_memory};
use ringlet_bench_support::hosts::Hosts;
use ringlet_bench_support::machine::SETTLE_TIME;
use ringlet_bench_support::report::{against_best, cells, left_out, table};
use ringlet_bench_support::vmm::{Guest, Vmm};
use ringlet_benches::Goal;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const INIT: &str = "mount -t devtmpfs none /dev; exec /program --guest \"$@\"";
const COLUMNS: [&str; 3] = ["Downtime, ms", "Sent, MiB", "Time, ms"];
const MIB: usize = 1 << 20;
const PAGE: usize = 4096;
/// The guest writes a byte to its serial port this often.
const HEARTBEAT: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
enum Work {
    /// 1 GiB, of which half is in use.
    Idle,
    /// The same, while the guest rewrites that half at 100 MiB a second.
    Busy,
    /// The same, while the guest rewrites 16 MiB as fast as it can.
    Hot,
    /// 4 GiB, of which the guest has used and freed 3.5.
    Freed,
    /// 1 GiB in shared memory, with `local=on`.
    Local,
    /// The same with 4 GiB.
    LargeLocal,
}

impl Work {
    const ALL: [Self; 6] =
        [Self::Idle, Self::Busy, Self::Hot, Self::Freed, Self::Local, Self::LargeLocal];

    fn is_local(self) -> bool {
        matches!(self, Self::Local | Self::LargeLocal)
    }

    fn memory_mib(self) -> usize {
        if matches!(self, Self::Freed | Self::LargeLocal) { 4096 } else { 1024 }
    }

    /// The goal for each column that has one.
    fn goals(self) -> [Option<f64>; 3] {
        match self {
            Self::Idle | Self::Busy | Self::Hot => [Some(0.5), None, None],
            Self::Freed => [None, Some(0.2), Some(0.2)],
            Self::Local | Self::LargeLocal => [Some(1.0), None, Some(1.0)],
        }
    }
}

/// Writes a word to each page.
fn touch(memory: &mut [u8], value: u64) {
    for page in hint::black_box(memory).chunks_mut(PAGE) {
        page[..8].copy_from_slice(&value.to_le_bytes());
    }
}

fn guest(work: Work) {
    let used_mib = if work == Work::Freed { 3584 } else { work.memory_mib() / 2 };
    let mut memory = vec![0; used_mib * MIB];
    touch(&mut memory, 1);
    if work == Work::Freed {
        memory = Vec::new();
        // Linux reports free pages in several passes, two seconds apart.
        thread::sleep(Duration::from_secs(40));
    }
    println!("ready");
    let start = Instant::now();
    let mut rewritten_mib = 0;
    loop {
        io::stdout().write_all(b".").and_then(|()| io::stdout().flush()).unwrap();
        let beat = Instant::now();
        while work == Work::Hot && beat.elapsed() < HEARTBEAT {
            touch(&mut memory[rewritten_mib % 16 * MIB..][..MIB], rewritten_mib as u64);
            rewritten_mib += 1;
        }
        if work == Work::Busy && rewritten_mib < start.elapsed().as_millis() as usize / 10 {
            touch(&mut memory[rewritten_mib % used_mib * MIB..][..MIB], rewritten_mib as u64);
            rewritten_mib += 1;
        }
        thread::sleep(HEARTBEAT.saturating_sub(beat.elapsed()));
    }
}

/// Sends a request. The connection must stay open until the server has answered.
fn request(socket: &str, route: &str, body: &Value) -> UnixStream {
    let mut api = UnixStream::connect(socket).unwrap();
    let body = body.to_string();
    let length = body.len();
    let request = format!("PUT /api/v1/{route} HTTP/1.1\r\nContent-Length: {length}\r\n\r\n{body}");
    api.write_all(request.as_bytes()).unwrap();
    api
}

/// When the first byte has come, or with `wants_last` the last.
fn time_of_byte(mut serial: ChildStdout, wants_last: bool) -> thread::JoinHandle<Instant> {
    thread::spawn(move || {
        // This thread must not wait for a CPU. Only root may ask for that.
        let _ = rustix::process::setpriority_process(None, -20);
        let mut time = None;
        while (wants_last || time.is_none()) && serial.read(&mut [0; 4096]).unwrap() > 0 {
            time = Some(Instant::now());
        }
        // The VMM goes on writing.
        thread::spawn(move || io::copy(&mut serial, &mut io::sink()));
        time.expect("the guest runs on both sides")
    })
}

fn loopback_bytes() -> f64 {
    let table = fs::read_to_string("/proc/self/net/dev").unwrap();
    table.split_once("lo:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

fn measure((vmm, work): (Vmm, Work), _: &Host) {
    in_memory(&vmm.program().unwrap(), "vmm");
    shell("busybox ip link set lo up 2> /dev/null || true");
    // Cloud Hypervisor has no TLS unless it is asked.
    let common = match vmm {
        Vmm::Ringlet => "vm --no-migration-tls",
        // With Debian 12's libc, its own filter kills it in a local migration.
        _ if work.is_local() => "--seccomp log",
        _ => "",
    };
    let flags = format!(
        "{common} --api-socket from --kernel kernel --initramfs initramfs --serial tty --console off \
        --memory size={}M,shared={} --balloon size=0,free_page_reporting=on --cmdline",
        work.memory_mib(),
        if work.is_local() { "on" } else { "off" }
    );
    let mut sender = Guest::start(&flags, &[&format!("{} loglevel=2 -- {work:?}", vmm.console())]);
    sender.expect("ready");
    let last_byte = time_of_byte(sender.0.child.stdout.take().unwrap(), true);
    let mut receiver = Guest::start(&format!("{common} --api-socket to"), &[]);
    let first_byte = time_of_byte(receiver.0.child.stdout.take().unwrap(), false);
    while !Path::new("to").exists() {
        thread::sleep(HEARTBEAT);
    }
    let url = if work.is_local() { "unix:link" } else { "tcp:127.0.0.1:9000" };
    let _receiving = request("to", "vm.receive-migration", &json!({ "receiver_url": url }));
    thread::sleep(SETTLE_TIME);

    let bytes_before = loopback_bytes();
    let start = Instant::now();
    let body = json!({ "destination_url": url, "local": work.is_local() });
    let _sending = request("from", "vm.send-migration", &body);
    let [arrived, left] = [first_byte, last_byte].map(|thread| thread.join().unwrap());
    let sent_mib = (loopback_bytes() - bytes_before) / MIB as f64;
    let [downtime, time] = [left, start].map(|since| (arrived - since).as_secs_f64() * 1e3);
    host::report(&[downtime, sent_mib, time]);
}

fn main() {
    ringlet_bench_support::init!();
    host::serve(measure);
    if let [_, role, work] = &Vec::from_iter(env::args())[..]
        && role == "--guest"
    {
        return guest(serde_json::from_value(work.as_str().into()).unwrap());
    }
    let hosts = Hosts::from_arguments().for_busy_guests().with_memory("10G");
    let scratch = scratch();
    let kernel = ringlet_kernel::build(None, |_| {}).unwrap();
    let initramfs = make_initramfs(scratch.path(), INIT, &[]);
    let mut text = String::new();
    let mut ratios = Vec::new();
    for work in Work::ALL {
        let mut vmms = Vec::new();
        for vmm in [Vmm::Ringlet, Vmm::CloudHypervisor] {
            match vmm.program() {
                _ if !hosts.wants(&format!("{work:?}: {vmm}")) => {}
                Ok(_) => vmms.push(vmm),
                Err(program) => text += &left_out(vmm, program),
            }
        }
        let figures = hosts.medians(&vmms, |&vmm| {
            hosts.run((vmm, work), [&kernel, &initramfs], Duration::from_secs(600)).pop().unwrap()
        });
        for (index, goal) in work.goals().into_iter().enumerate() {
            let column = Vec::from_iter(vmms.iter().zip(figures.iter().map(|row| row[index])));
            let name = format!("Migration, {work:?}: {}", COLUMNS[index]);
            ratios.extend(goal.and_then(|goal| against_best(&name, &column, Goal::AtMost(goal))));
        }
        if !vmms.is_empty() {
            let rows = vmms.iter().zip(figures.iter().map(|row| cells(row)));
            text += &format!("\n## {work:?}\n\n{}", table(&COLUMNS, rows));
        }
    }
    hosts.publish("migration", "Live migration", &text);
    hosts.save_ratios("migration", &ratios);
}
