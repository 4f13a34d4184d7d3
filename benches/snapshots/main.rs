//! How soon a restored guest answers, what an idle clone costs, and what a warm start saves.
//!
//! Arguments select the rows whose names contain any of them. `--quick` measures once. Where KVM
//! works, `--hardware` uses it instead of counting instructions. Firecracker is taken from `PATH`.
//!
//! This program is also what runs on each host.

#[path = "../guests/hosts.rs"]
#[allow(dead_code, reason = "here a host gives one figure")]
mod hosts;
mod vmm;
mod work;

use std::env;
use std::sync::Mutex;
use std::time::Duration;

use hosts::{Hosts, in_memory, median};
use serde::{Deserialize, Serialize};
use vmm::Vmm;

const HOST: &str = "--host";
const SIZES: [u32; 3] = [256, 1024, 4096];

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
enum Job {
    /// With so many MiB.
    Restore(Vmm, u32),
    Run,
}

impl Job {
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

fn host(job: Job, kernel: &str, initramfs: &str, is_emulated: bool) {
    let directory = tempfile::tempdir_in("/dev/shm").unwrap();
    env::set_current_dir(&directory).unwrap();
    let vmm = if let Job::Restore(vmm, _) = job { vmm } else { Vmm::Ringlet };
    in_memory(kernel.as_ref(), "kernel");
    in_memory(initramfs.as_ref(), "initramfs");
    in_memory(&vmm.program().unwrap(), "vmm");
    work::make_root();
    if is_emulated {
        hosts::leave_the_slow_root();
    }
    hosts::report(&match job {
        Job::Restore(vmm, size) => work::restore(vmm, size),
        Job::Run => work::run(),
    });
    // Its mounts end with the host.
    is_emulated.then(|| directory.keep());
}

fn tables(hosts: &Hosts) -> String {
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let kernel = ringlet_kernel::build(None, |_| {}).unwrap();
    let initramfs = hosts::make_initramfs(scratch.path(), work::INIT, &[]);
    let (present, missing): (Vec<_>, Vec<_>) =
        [Vmm::Ringlet, Vmm::Firecracker].into_iter().partition(|vmm| vmm.program().is_ok());
    let restores = present.into_iter().flat_map(|vmm| SIZES.map(|size| Job::Restore(vmm, size)));
    let jobs: Vec<_> = restores.chain([Job::Run]).filter(|it| hosts.wants(&it.label())).collect();
    let runs = Mutex::new(Vec::<(Job, [f64; 4])>::new());
    hosts.repeat(&jobs, |_, &job| {
        eprintln!("Measuring {}", job.label());
        let words = serde_json::to_string(&(job, hosts.counts_instructions)).unwrap();
        let arguments = [HOST.as_ref(), words.as_ref(), kernel.as_ref(), initramfs.as_ref()];
        let figures = hosts.run(&arguments, Duration::from_secs(90)).pop().unwrap();
        runs.lock().unwrap().push((job, figures));
    });

    let (runs, mut text) = (runs.into_inner().unwrap(), String::new());
    for rows in jobs.chunk_by(|one, next| one.columns() == next.columns()) {
        text += &format!("| | {} |\n{}|\n", rows[0].columns().join(" | "), "| --- ".repeat(5));
        for job in rows {
            let cell = |column: usize| {
                let figures = runs.iter().filter(|(it, _)| it == job).map(|(_, it)| it[column]);
                format!(" {:.1} |", median(figures).unwrap())
            };
            text += &format!("| {} |{}\n", job.label(), (0..4).map(cell).collect::<String>());
        }
        text += "\n";
    }
    missing
        .iter()
        .fold(text, |text, vmm| format!("{text}- Left out {vmm:?}, which is not on PATH\n"))
}

fn main() {
    let words: Vec<_> = env::args().skip(1).collect();
    if let [role, job, kernel, initramfs] = &words[..]
        && role == HOST
    {
        hosts::load_whole_program();
        let (job, is_emulated) = serde_json::from_str(job).unwrap();
        return host(job, kernel, initramfs, is_emulated);
    }
    let hosts = Hosts::new(&words);
    let tables = tables(&hosts);
    println!("{tables}");
    hosts::save("snapshots.md", &format!("# Snapshots\n\n{}.\n\n{tables}", hosts.kind()));
}
