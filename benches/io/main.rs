//! A guest's network card and disk under each VMM.

mod disk;
mod network;

use std::env;
use std::path::Path;
use std::time::Duration;

use ringlet_bench_support::files::{make_initramfs, scratch};
use ringlet_bench_support::host::{self, Host};
use ringlet_bench_support::hosts::Hosts;
use ringlet_bench_support::machine::{Engine, Image, Machine};
use ringlet_bench_support::meter::Meter;
use ringlet_bench_support::report::{against_best, left_out, table};
use ringlet_bench_support::vmm::{Guest, Vmm};
use ringlet_benches::{Goal, Ratio};

/// Ringlet, with its defaults, comes first. Firecracker's PCI is faster than its virtio-mmio.
const NETWORKS: [(&str, Vmm, Engine); 4] = [
    ("Ringlet", Vmm::Ringlet, Engine::Default),
    ("Firecracker", Vmm::Firecracker, Engine::Default),
    ("Cloud Hypervisor", Vmm::CloudHypervisor, Engine::Default),
    ("vhost-net", Vmm::Ringlet, Engine::VhostNet),
];
const DISKS: [(&str, Vmm, Engine); 5] = [
    ("Ringlet", Vmm::Ringlet, Engine::Default),
    ("Firecracker", Vmm::Firecracker, Engine::Default),
    ("Firecracker with io_uring", Vmm::Firecracker, Engine::IoUring),
    ("Cloud Hypervisor", Vmm::CloudHypervisor, Engine::Default),
    ("Cloud Hypervisor without io_uring", Vmm::CloudHypervisor, Engine::Blocking),
];

/// Firecracker has no qcow2.
const QCOW2_DISKS: [(&str, Vmm, Engine); 3] = [DISKS[0], DISKS[3], DISKS[4]];

/// Collects a rate, and the exits for each unit of that rate, for each kind of work.
struct Timer {
    meter: Meter,
    figures: Vec<f64>,
}

impl Timer {
    fn new(guest: &Guest) -> Self {
        Self { meter: Meter::new(vec![guest.0.child.id()]), figures: Vec::new() }
    }

    /// `work` does `amount` units.
    fn measure(&mut self, amount: f64, work: impl FnOnce()) {
        let cost = self.meter.measure(work);
        self.figures.extend([amount / cost.time.as_secs_f64(), cost.exits as f64 / amount]);
    }

    /// Like [`measure`](Self::measure), for work that returns its own time.
    fn measure_in_guest(&mut self, amount: f64, work: impl FnOnce() -> Duration) {
        let mut time = Duration::ZERO;
        let cost = self.meter.measure(|| time = work());
        self.figures.extend([amount / time.as_secs_f64(), cost.exits as f64 / amount]);
    }

    fn report(self) {
        host::report(&self.figures);
    }
}

fn measure(machine: Machine, _: &Host) {
    host::in_memory(&machine.vmm.program().unwrap(), "vmm");
    if machine.disk.is_some() { disk::measure(machine) } else { network::measure(machine) }
}

struct Device {
    name: &'static str,
    work: &'static [&'static str],
    contenders: &'static [(&'static str, Vmm, Engine)],
    attach: fn(Machine, Engine) -> Machine,
    target: f64,
}

const DEVICES: [Device; 4] = [
    Device {
        name: "Network",
        work: &network::WORK,
        contenders: &NETWORKS,
        attach: |machine, engine| Machine { network: Some(engine), ..machine },
        target: 1.1,
    },
    Device {
        name: "Disk",
        work: &disk::WORK,
        contenders: &DISKS,
        attach: |machine, engine| Machine { disk: Some(engine), ..machine },
        target: 1.2,
    },
    Device {
        name: "qcow2",
        work: &disk::WORK,
        contenders: &QCOW2_DISKS,
        attach: |machine, engine| Machine { disk: Some(engine), image: Image::Qcow2, ..machine },
        target: 1.2,
    },
    Device {
        name: "qcow2 over a backing file",
        work: &disk::WORK,
        contenders: &QCOW2_DISKS,
        attach: |machine, engine| Machine { disk: Some(engine), image: Image::Overlay, ..machine },
        target: 1.2,
    },
];

impl Device {
    /// Returns a section of the report, and adds to `ratios`.
    fn compare(&self, hosts: &Hosts, images: [&Path; 2], ratios: &mut Vec<Ratio>) -> String {
        let mut missing = String::new();
        let mut rows = Vec::new();
        for &(name, vmm, engine) in self.contenders {
            match vmm.program() {
                _ if !hosts.wants(&format!("{}: {name}", self.name)) => {}
                Ok(_) => rows.push((
                    name,
                    (self.attach)(Machine { pci: true, ..Machine::bare(vmm) }, engine),
                )),
                Err(program) => missing += &left_out(name, program),
            }
        }
        let figures = hosts.medians(&rows, |(_, machine)| {
            hosts.run(machine, images, Duration::from_secs(90)).pop().unwrap()
        });
        let names: Vec<_> = rows.iter().map(|(name, _)| *name).collect();
        let lines = self.work.iter().enumerate().map(|(index, work)| {
            let rates: Vec<_> =
                names.iter().zip(&figures).map(|(name, row)| (*name, row[2 * index])).collect();
            let label = format!("{}: {work}", self.name);
            ratios.extend(against_best(&label, &rates, Goal::AtLeast(self.target)));
            let cell =
                |row: &Vec<f64>| format!("{:.1} ({:.0})", row[2 * index], row[2 * index + 1]);
            (work, figures.iter().map(cell).collect::<Vec<_>>())
        });
        format!("## {}\n\n{}\n{missing}", self.name, table(&names, lines))
    }
}

fn main() {
    ringlet_bench_support::init!();
    host::serve(measure);
    match env::args().nth(1).as_deref() {
        Some("--guest-disk") => return disk::guest(),
        Some("--guest-network") => return network::guest(),
        _ => {}
    }
    let hosts = Hosts::from_arguments().for_busy_guests();
    let scratch = scratch();
    let kernel = ringlet_kernel::build(None, |_| {}).unwrap();
    let initramfs = make_initramfs(scratch.path(), include_str!("init.sh"), &[]);
    let mut ratios = Vec::new();
    let sections = DEVICES.map(|device| device.compare(&hosts, [&kernel, &initramfs], &mut ratios));
    let note = "The VM exits for each MiB, or for each thousand, are in brackets.";
    hosts.publish("io", "Network and disk", &format!("{note}\n\n{}", sections.concat()));
    hosts.save_ratios("io", &ratios);
}
