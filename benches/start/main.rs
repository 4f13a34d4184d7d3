//! The time from a VMM's start to its guest's init, and what the idle VM then costs.

use std::fs::File;
use std::thread;
use std::time::Duration;

use ringlet_bench_support::files::{make_tiny_initramfs, scratch};
use ringlet_bench_support::host::{self, Host};
use ringlet_bench_support::hosts::Hosts;
use ringlet_bench_support::machine::{DISK, Engine, Machine, SETTLE_TIME};
use ringlet_bench_support::meter::free_mib;
use ringlet_bench_support::network::create_tap;
use ringlet_bench_support::report::{against_best, left_out, table};
use ringlet_bench_support::vmm::{Overhead, Vmm};
use ringlet_benches::{Goal, Ratio};

const IDLE_VMS: usize = 20;
const COLUMNS: [&str; 5] = [
    "To init, ms",
    "Resident, MiB",
    "Private, MiB",
    "Wake-ups when idle",
    "The host's whole cost, MiB",
];
const FEWEST: &str = "the fewest devices";
const EQUIPPED: &str = "a disk, a network and vsock";
const OWN_KERNEL: &str = "Ringlet's kernel";

/// Each machine, with a name for its devices. Ringlet's come first.
fn machines() -> Vec<(&'static str, Machine)> {
    let mut machines = Vec::new();
    for vmm in [Vmm::Ringlet, Vmm::Firecracker, Vmm::CloudHypervisor] {
        let bare = Machine::bare(vmm);
        let present = Some(Engine::Default);
        machines.push((FEWEST, bare));
        machines.push((EQUIPPED, Machine { disk: present, network: present, vsock: true, ..bare }));
        if vmm != Vmm::CloudHypervisor {
            machines.push(("PCI and entropy", Machine { pci: true, entropy: true, ..bare }));
        }
    }
    machines
}

/// How much the host's free memory shrinks for each idle VM, in MiB.
fn whole_cost(machine: &Machine) -> f64 {
    thread::sleep(SETTLE_TIME);
    let before = free_mib();
    let _guests: Vec<_> = (0..IDLE_VMS).map(|_| machine.boot()).collect();
    thread::sleep(SETTLE_TIME);
    (before - free_mib()) / IDLE_VMS as f64
}

fn measure((machine, counts_many): (Machine, bool), host: &Host) {
    create_tap();
    File::create(DISK).unwrap().set_len(1 << 30).unwrap();
    host.prepare_to_time(&machine.vmm.program().unwrap());
    // The first boot warms the host's caches.
    let guest = machine.boot();
    thread::sleep(SETTLE_TIME);
    let Overhead { resident_mib, private_mib } = guest.overhead(machine.memory_mib);
    let before = guest.context_switches();
    thread::sleep(SETTLE_TIME);
    let wakeups = guest.context_switches() - before;
    drop(guest);
    let time = machine.time_to_init();
    let mut figures = vec![time, resident_mib, private_mib, wakeups as f64];
    figures.extend(counts_many.then(|| whole_cost(&machine)));
    host::report(&figures);
}

struct Row {
    kernel: &'static str,
    devices: &'static str,
    machine: Machine,
}

impl Row {
    fn name(&self) -> String {
        format!("{} with {}, on {}", self.machine.vmm, self.devices, self.kernel)
    }

    fn is(&self, devices: &str) -> bool {
        self.kernel == OWN_KERNEL && self.devices == devices
    }
}

fn ratios(rows: &[(&Row, Vec<f64>)]) -> Vec<Ratio> {
    let comparisons = [
        (format!("Start with {FEWEST}"), FEWEST, 0, 0.85),
        (format!("Start with {EQUIPPED}"), EQUIPPED, 0, 0.85),
        ("Resident memory beside RAM".into(), FEWEST, 1, 1.0),
        ("Private memory beside RAM".into(), FEWEST, 2, 1.0),
        (format!("The host's memory for each of {IDLE_VMS} idle VMs"), FEWEST, 4, 1.0),
    ];
    let compare = |(work, devices, column, target): (String, _, usize, _)| {
        let rows = rows.iter().filter(|(row, _)| row.is(devices));
        let figures: Vec<_> =
            rows.map(|(row, figures)| (row.machine.vmm, figures[column])).collect();
        against_best(&work, &figures, Goal::AtMost(target))
    };
    comparisons.into_iter().filter_map(compare).collect()
}

fn main() {
    ringlet_bench_support::init!();
    host::serve(measure);
    let hosts = Hosts::from_arguments();
    let scratch = scratch();
    let initramfs = make_tiny_initramfs(scratch.path());
    let kernels: [(_, fn(&Hosts) -> _); 2] = [
        (OWN_KERNEL, Hosts::guest_kernel),
        ("the baseline kernel", |_| ringlet_kernel::build_baseline(|_| {}).unwrap()),
    ];
    let mut jobs = Vec::new();
    let mut missing = String::new();
    for (kernel, build) in kernels {
        for (devices, machine) in machines() {
            let row = Row { kernel, devices, machine };
            match machine.vmm.program() {
                _ if !hosts.wants(&row.name()) => {}
                Ok(_) => jobs.push((row, build(&hosts))),
                Err(program) => missing += &left_out(row.name(), program),
            }
        }
    }
    let figures = hosts.medians(&jobs, |(row, kernel)| {
        let job = (row.machine, row.is(FEWEST));
        hosts.run(job, [kernel, &initramfs], Duration::from_secs(120)).pop().unwrap()
    });
    let rows: Vec<_> = jobs.iter().map(|(row, _)| row).zip(figures).collect();
    let lines = rows.iter().map(|(row, figures)| {
        let cell = |column| figures.get(column).map(|figure| format!("{figure:.2}"));
        (row.name(), (0..COLUMNS.len()).map(move |column| cell(column).unwrap_or_default()))
    });
    hosts.publish("start", "Start", &format!("{}\n{missing}", table(&COLUMNS, lines)));
    hosts.save_ratios("start", &ratios(&rows));
}
