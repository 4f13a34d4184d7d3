//! How soon a restored guest answers, what an idle clone costs, and what a warm start saves.

mod vmm;
mod work;

use std::time::Duration;

use ringlet_bench_support::files::{self, make_initramfs, make_tiny_initramfs};
use ringlet_bench_support::host::{self, Host};
use ringlet_bench_support::hosts::Hosts;
use ringlet_bench_support::machine::Machine;
use ringlet_bench_support::report::{cells, left_out, table};
use ringlet_bench_support::vmm::Vmm;
use ringlet_benches::{Goal, Ratio};
use serde::{Deserialize, Serialize};

const SIZES: [u32; 3] = [256, 1024, 4096];

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
enum Job {
    /// A restore of a guest with this many MiB of RAM.
    Restore(Vmm, u32),
    /// `ringlet run`, cold and warm.
    Run,
    /// Firecracker's start to init with no devices, which `ringlet run` is compared with.
    BareStart,
    /// `ringlet run`, with or without the hardening that parameters can turn off.
    Hardening(bool),
}

impl Job {
    fn vmm(self) -> Vmm {
        match self {
            Self::Restore(vmm, _) => vmm,
            Self::BareStart => Vmm::Firecracker,
            Self::Run | Self::Hardening(_) => Vmm::Ringlet,
        }
    }

    fn label(self) -> String {
        match self {
            Self::Restore(vmm, size) => format!("{vmm}, {size} MiB"),
            Self::Run => "ringlet run -- true".into(),
            Self::BareStart => "Firecracker's bare start, beside ringlet run".into(),
            Self::Hardening(true) => "With hardening".into(),
            Self::Hardening(false) => "Without hardening".into(),
        }
    }

    fn columns(self) -> &'static [&'static str] {
        match self {
            Self::Restore(..) => {
                &["To first output, ms", "Private, MiB", "With the kernel's, MiB", "Snapshot, MiB"]
            }
            Self::Run => {
                &["Cold, ms", "Warm, ms", "Idle clone's private, MiB", "With the kernel's, MiB"]
            }
            Self::BareStart => &["To init, ms"],
            Self::Hardening(_) => &["ringlet run -- true, ms"],
        }
    }
}

fn measure(job: Job, host: &Host) {
    work::make_root();
    host.prepare_to_time(&job.vmm().program().unwrap());
    match job {
        Job::Restore(vmm, size) => host::report(&work::restore(vmm, size)),
        Job::Run => host::report(&work::run()),
        Job::BareStart => host::report(&[Machine::bare(Vmm::Firecracker).time_to_init()]),
        Job::Hardening(is_on) => host::report(&[work::run_with_hardening(is_on)]),
    }
}

fn ratios(rows: &[(Job, Vec<f64>)]) -> Vec<Ratio> {
    let figure =
        |wanted, column: usize| Some(rows.iter().find(|(job, _)| *job == wanted)?.1[column]);
    let [ours, theirs] = [Vmm::Ringlet, Vmm::Firecracker].map(|vmm| Job::Restore(vmm, SIZES[0]));
    let bare_start = ("Firecracker's bare start", Job::BareStart);
    let comparisons = [
        ("Restore to first output", figure(ours, 0), ("Firecracker", theirs), 0.8),
        ("`ringlet run -- true`", figure(Job::Run, 0), bare_start, 1.25),
        ("`ringlet run --warm -- true`", figure(Job::Run, 1), bare_start, 0.5),
    ];
    let ratios = comparisons.into_iter().filter_map(|(work, ours, (peer, job), target)| {
        let value = ours? / figure(job, 0)?;
        Some(Ratio {
            work: work.into(),
            peer: peer.into(),
            value,
            interval: None,
            goal: Goal::AtMost(target),
        })
    });
    ratios.collect()
}

fn main() {
    ringlet_bench_support::init!();
    host::serve(measure);
    let hosts = Hosts::from_arguments();
    let scratch = files::scratch();
    let kernel = ringlet_kernel::build(None, |_| {}).unwrap();
    let initramfs = make_initramfs(scratch.path(), work::INIT, &[]);
    let tiny_directory = files::scratch();
    let tiny = make_tiny_initramfs(tiny_directory.path());
    let restores =
        [Vmm::Ringlet, Vmm::Firecracker].map(|vmm| SIZES.map(|size| Job::Restore(vmm, size)));
    let jobs = restores.into_iter().flatten().chain([
        Job::Run,
        Job::BareStart,
        Job::Hardening(true),
        Job::Hardening(false),
    ]);
    let (jobs, missing): (Vec<_>, Vec<_>) =
        jobs.filter(|job| hosts.wants(&job.label())).partition(|job| job.vmm().program().is_ok());
    let figures = hosts.medians(&jobs, |job| {
        let initramfs = if *job == Job::BareStart { &tiny } else { &initramfs };
        hosts.run(job, [&kernel, initramfs], Duration::from_secs(60)).pop().unwrap()
    });
    let rows: Vec<_> = jobs.into_iter().zip(figures).collect();
    let tables = rows.chunk_by(|one, next| one.0.columns() == next.0.columns()).map(|rows| {
        table(rows[0].0.columns(), rows.iter().map(|(job, figures)| (job.label(), cells(figures))))
            + "\n"
    });
    let missing = missing.iter().map(|job| left_out(job.label(), job.vmm().program().unwrap_err()));
    hosts.publish("snapshots", "Snapshots", &tables.chain(missing).collect::<String>());
    hosts.save_ratios("snapshots", &ratios(&rows));
}
