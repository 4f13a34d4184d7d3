//! The time from a VMM's start to its guest's init, and what the idle VM then costs.

use std::time::{Duration, Instant};
use std::{env, fs, thread};

use ringlet_bench_support::files::{scratch, shell};
use ringlet_bench_support::host::{self, Host};
use ringlet_bench_support::hosts::Hosts;
use ringlet_bench_support::report::{cells, left_out, median, table};
use ringlet_bench_support::vmm::{Guest, Overhead, Vmm, firecracker_config};
use serde_json::json;

const PARAMETERS: &str = "console=ttyS0 loglevel=2 pci=noearly";
const MEMORY_MIB: u32 = 256;
const SAMPLES: usize = 3;
/// Time for the host to tear down the previous VM, or for a guest to become idle.
const SETTLE_TIME: Duration = Duration::from_secs(2);
const COLUMNS: [&str; 4] = ["To init, ms", "Resident, MiB", "Private, MiB", "Wake-ups when idle"];

/// A VMM, and whether to give it a PCI bus with an entropy device, which Cloud Hypervisor always
/// has. Each runs with its sandbox, without an API, and with as few devices as possible.
type Contender = (Vmm, bool);
const CONTENDERS: [(&str, Contender); 5] = [
    ("Ringlet", (Vmm::Ringlet, false)),
    ("Ringlet with PCI and entropy", (Vmm::Ringlet, true)),
    ("Firecracker", (Vmm::Firecracker, false)),
    ("Firecracker with PCI and entropy", (Vmm::Firecracker, true)),
    ("Cloud Hypervisor", (Vmm::CloudHypervisor, false)),
];

fn boot((vmm, adds_devices): Contender) -> (Guest, f64) {
    let mut config = firecracker_config(PARAMETERS, MEMORY_MIB);
    config["entropy"] = adds_devices.then(|| json!({})).into();
    fs::write("config", config.to_string()).unwrap();
    let pci = if adds_devices { "--enable-pci" } else { "" };
    let flags = format!(
        "--kernel kernel --initramfs initramfs --serial tty --console off --memory size={MEMORY_MIB}M --cmdline"
    );
    let (flags, last) = match vmm {
        Vmm::Ringlet if adds_devices => (format!("vm {flags}"), PARAMETERS),
        Vmm::Ringlet => (format!("vm --transport mmio --rng off {flags}"), PARAMETERS),
        Vmm::CloudHypervisor => (flags, PARAMETERS),
        Vmm::Firecracker => (format!("--no-api --level Error {pci} --config-file"), "config"),
    };
    thread::sleep(SETTLE_TIME);
    let start = Instant::now();
    let mut guest = Guest::start(&flags, &[last]);
    guest.expect("ready");
    (guest, start.elapsed().as_secs_f64() * 1e3)
}

fn measure(contender: Contender, host: &Host) {
    host.prepare_to_time(&contender.0.program().unwrap());
    // The first boot warms the host's caches.
    let (guest, _) = boot(contender);
    thread::sleep(SETTLE_TIME);
    let Overhead { resident_mib, private_mib } = guest.overhead(MEMORY_MIB);
    let before = guest.context_switches();
    thread::sleep(SETTLE_TIME);
    let wakeups = guest.context_switches() - before;
    drop(guest);
    let time = median((0..SAMPLES).map(|_| boot(contender).1)).unwrap();
    host::report(&[time, resident_mib, private_mib, wakeups as f64]);
}

fn main() {
    ringlet_bench_support::init!();
    host::serve(measure);
    let hosts = Hosts::from_arguments();
    let scratch = scratch();
    env::set_current_dir(&scratch).unwrap();
    shell(include_str!("make-initramfs.sh"));
    let initramfs = scratch.path().join("initramfs");
    let kernels: [(_, fn() -> _); 2] = [
        ("the baseline kernel", || ringlet_kernel::build_baseline(|_| {})),
        ("Ringlet's kernel", || ringlet_kernel::build(None, |_| {})),
    ];
    let mut rows = Vec::new();
    let mut missing = String::new();
    for (kernel, build) in kernels {
        for (name, contender) in CONTENDERS {
            let name = format!("{name}, on {kernel}");
            match contender.0.program() {
                _ if !hosts.wants(&name) => {}
                Ok(_) => rows.push((name, contender, build().unwrap())),
                Err(program) => missing += &left_out(name, program),
            }
        }
    }
    let figures = hosts.medians(&rows, |(_, contender, kernel)| {
        hosts.run(contender, [kernel, &initramfs], Duration::from_secs(30)).pop().unwrap()
    });
    let table =
        table(&COLUMNS, rows.iter().zip(figures).map(|(row, figures)| (&row.0, cells(&figures))));
    hosts.publish("start", "Start", &format!("{table}\n{missing}"));
}
