//! How soon a restored guest answers, what an idle clone costs, and what a warm start saves.

#[path = "../guests/mod.rs"]
mod guests;
mod vmm;
mod work;

use std::time::Duration;

use guests::files::{make_initramfs, scratch};
use guests::host::{self, Host};
use guests::hosts::Hosts;
use guests::report::{cells, left_out, table};
use guests::vmm::Vmm;
use serde::{Deserialize, Serialize};

const SIZES: [u32; 3] = [256, 1024, 4096];

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
enum Job {
    /// With so many MiB.
    Restore(Vmm, u32),
    Run,
}

impl Job {
    fn vmm(self) -> Vmm {
        if let Self::Restore(vmm, _) = self { vmm } else { Vmm::Ringlet }
    }

    fn label(self) -> String {
        match self {
            Self::Restore(vmm, size) => format!("{vmm:?}, {size} MiB"),
            Self::Run => "ringlet run -- true".into(),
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
        }
    }
}

fn measure(job: Job, host: &Host) {
    work::make_root();
    host.prepare_to_time(&job.vmm().program().unwrap());
    host::report(&match job {
        Job::Restore(vmm, size) => work::restore(vmm, size),
        Job::Run => work::run(),
    });
}

fn main() {
    host::serve(measure);
    let (hosts, scratch) = (Hosts::from_arguments(), scratch());
    let kernel = ringlet_kernel::build(None, |_| {}).unwrap();
    let initramfs = make_initramfs(scratch.path(), work::INIT, &[]);
    let restores =
        [Vmm::Ringlet, Vmm::Firecracker].map(|vmm| SIZES.map(|size| Job::Restore(vmm, size)));
    let jobs = restores.into_iter().flatten().chain([Job::Run]);
    let (jobs, missing): (Vec<_>, Vec<_>) =
        jobs.filter(|it| hosts.wants(&it.label())).partition(|it| it.vmm().program().is_ok());
    let figures = hosts.medians(&jobs, |job| {
        hosts.run(job, [&kernel, &initramfs], Duration::from_secs(60)).pop().unwrap()
    });
    let rows: Vec<_> = jobs.into_iter().zip(figures).collect();
    let tables = rows.chunk_by(|one, next| one.0.columns() == next.0.columns()).map(|rows| {
        table(rows[0].0.columns(), rows.iter().map(|(job, it)| (job.label(), cells(it)))) + "\n"
    });
    let missing = missing.iter().map(|it| left_out(it.label(), it.vmm().program().unwrap_err()));
    hosts.publish("snapshots", "Snapshots", &tables.chain(missing).collect::<String>());
}
