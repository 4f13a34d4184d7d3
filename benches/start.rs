//! From a VMM's start to its guest's init, and what the idle VM then costs.

#[path = "guests/mod.rs"]
mod guests;

use std::time::{Duration, Instant};
use std::{env, fs, thread};

use guests::files::{scratch, shell};
use guests::host::{self, Host};
use guests::hosts::Hosts;
use guests::report::{cells, left_out, median, table};
use guests::vmm::{Guest, Overhead, Vmm, firecracker_config};
use serde_json::json;

const PARAMETERS: &str = "console=ttyS0 loglevel=2 pci=noearly";
const MEMORY_MIB: u32 = 256;
const SAMPLES: usize = 3;
/// For the host to clear away the last VM, or for a guest to settle.
const REST: Duration = Duration::from_secs(2);
const COLUMNS: [&str; 4] = ["To init, ms", "Resident, MiB", "Private, MiB", "Wake-ups when idle"];

/// Each has its sandbox, no API, and the fewest devices that it can have. The flag gives Firecracker
/// what the others always have, which is a PCI bus with an entropy device.
type Contender = (Vmm, bool);
const CONTENDERS: [(&str, Contender); 4] = [
    ("Ringlet", (Vmm::Ringlet, false)),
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
        Vmm::Ringlet => (format!("vm {flags}"), PARAMETERS),
        Vmm::CloudHypervisor => (flags, PARAMETERS),
        Vmm::Firecracker => (format!("--no-api --level Error {pci} --config-file"), "config"),
    };
    thread::sleep(REST);
    let start = Instant::now();
    let mut guest = Guest::start(&flags, &[last]);
    guest.expect("ready");
    (guest, start.elapsed().as_secs_f64() * 1e3)
}

fn measure(contender: Contender, host: &Host) {
    host.prepare_to_time(&contender.0.program().unwrap());
    // This one fills the caches.
    let (guest, _) = boot(contender);
    thread::sleep(REST);
    let Overhead { resident_mib, private_mib } = guest.overhead(MEMORY_MIB);
    let before = guest.sleeps();
    thread::sleep(REST);
    let wakeups = guest.sleeps() - before;
    drop(guest);
    let time = median((0..SAMPLES).map(|_| boot(contender).1)).unwrap();
    host::report(&[time, resident_mib, private_mib, wakeups as f64]);
}

fn main() {
    host::serve(measure);
    let (hosts, scratch) = (Hosts::from_arguments(), scratch());
    env::set_current_dir(&scratch).unwrap();
    shell(
        r"printf '#!/busybox sh\necho ready; read -r line\n' > init; chmod +x init; cp /bin/busybox .
        ls init busybox | busybox cpio -o -H newc > initramfs 2> /dev/null",
    );
    let initramfs = scratch.path().join("initramfs");
    let kernels: [(_, fn() -> _); 2] = [
        ("the baseline kernel", || ringlet_kernel::build_baseline(|_| {})),
        ("Ringlet's kernel", || ringlet_kernel::build(None, |_| {})),
    ];
    let (mut rows, mut missing) = (Vec::new(), String::new());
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
    let table = table(&COLUMNS, rows.iter().zip(figures).map(|(row, it)| (&row.0, cells(&it))));
    hosts.publish("start", "Start", &format!("{table}\n{missing}"));
}
