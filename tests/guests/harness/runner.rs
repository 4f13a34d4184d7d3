//! The runner: chooses the cases, builds their kernels, and hands each case to a worker.

use std::cmp::Reverse;
use std::process::{Command, ExitCode, Stdio};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Instant;
use std::{env, io, thread};

use libtest_mimic::{Arguments, Trial};

use super::case::{self, Outcome};
use super::scenario::{Arm, Case, Host, Kernel, Part};
use super::worker::{RINGLET, StrippedPrograms, Worker, needs_host_kernel};

/// Each emulated host keeps a CPU busy and takes gigabytes.
const MAX_THREADS: usize = 4;
const FAILURE_PREVIEW_LINES: usize = 20;
const PARTS_VARIABLE: &str = "RINGLET_TEST_PARTS";

pub fn main(mut cases: Vec<Case>) -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(cpus().min(MAX_THREADS));
    // A long case that started last would leave the other threads idle.
    cases.sort_by_key(|case| Reverse(case.cost()));

    let parts = chosen_parts();
    let workers = Arc::new(Workers::new());
    let mut trials = Vec::new();
    let mut to_run = Vec::new();
    let mut left_out = Vec::new();
    for case in cases {
        let workers = workers.clone();
        let trial = Trial::test(case.name(), move || Ok(workers.run_timed(&case)??))
            .with_kind(case.part.name())
            .with_ignored_flag(!parts.contains(&case.part));
        if arguments.is_filtered_out(&trial) {
            // libtest-mimic counts it.
        } else if arguments.is_ignored(&trial) {
            left_out.push(case);
        } else {
            to_run.push(case);
        }
        trials.push(trial);
    }
    if arguments.list {
        return libtest_mimic::run(&arguments, trials).exit_code();
    }
    build_kernels(&to_run);
    let conclusion = libtest_mimic::run(&arguments, trials);
    for part in Part::ALL {
        let count = left_out.iter().filter(|case| case.part == part).count();
        if count > 0 {
            println!("{PARTS_VARIABLE}={} runs {count} of the ignored cases", part.name());
        }
    }
    conclusion.exit_code()
}

fn cpus() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

fn chosen_parts() -> Vec<Part> {
    let names = env::var(PARTS_VARIABLE).unwrap_or_else(|_| Part::Quick.name().into());
    if names == "all" {
        return Part::ALL.into();
    }
    let parse = |name: &str| {
        let part = Part::ALL.into_iter().find(|part| part.name() == name);
        let known = Part::ALL.map(Part::name);
        part.unwrap_or_else(|| panic!("{PARTS_VARIABLE} takes `all` or {known:?}, not `{name}`"))
    };
    names.split([',', ' ']).map(parse).collect()
}

/// Builds or downloads the kernels that `cases` boot, as guests or as emulated hosts.
fn build_kernels(cases: &[Case]) {
    let has_kvm = ringlet::host::check_kvm().is_ok();
    let (on_arm, cases): (Vec<&Case>, Vec<_>) = cases.iter().partition(|case| case.arm != Arm::No);
    let needs_arm_host = on_arm.iter().any(|case| needs_host_kernel(case.scenario.host, case.arm));
    let needs_distribution = cases.iter().any(|case| {
        let is_emulated = !matches!(case.scenario.host, Host::Any | Host::Parallel) || !has_kvm;
        is_emulated || case.kernel == Kernel::Distribution
    });
    let needs_guest = cases.iter().any(|case| case.kernel == Kernel::Ringlet);
    let needs_host = cases.iter().any(|case| match case.scenario.host {
        Host::PatchedKernel => true,
        Host::Parallel => !has_kvm || cpus() == 1,
        _ => false,
    });
    for (is_needed, line) in [
        (needs_distribution, "kernel path --distribution"),
        (needs_guest, "kernel build"),
        (needs_host, "kernel build --host"),
        (!on_arm.is_empty(), "kernel build --arch aarch64"),
        (needs_arm_host, "kernel build --arch aarch64 --host"),
    ] {
        if is_needed {
            let status = Command::new(RINGLET).args(line.split(' ')).stdout(Stdio::null()).status();
            assert!(status.unwrap().success(), "`ringlet {line}` failed");
        }
    }
}

/// Starts workers on demand, and keeps those that can run another case.
struct Workers {
    idle: Mutex<Vec<((Host, Arm), Worker)>>,
    programs: LazyLock<StrippedPrograms>,
    has_kvm: bool,
}

impl Workers {
    fn new() -> Self {
        Self {
            idle: Mutex::default(),
            programs: LazyLock::new(StrippedPrograms::new),
            has_kvm: ringlet::host::check_kvm().is_ok(),
        }
    }

    fn run_timed(&self, case: &Case) -> io::Result<Result<(), String>> {
        let start = Instant::now();
        let Outcome { result, cpu_time } = self.run(case)?;
        let wall_time = start.elapsed().as_secs_f32();
        println!("time {wall_time:6.1} s, CPU {:6.1} s: {}", cpu_time.as_secs_f32(), case.name());
        if let Err(failure) = &result {
            // libtest-mimic shows this too, but only once every case has run.
            println!(
                "{}",
                failure.lines().take(FAILURE_PREVIEW_LINES).collect::<Vec<_>>().join("\n")
            );
        }
        Ok(result)
    }

    fn run(&self, case: &Case) -> io::Result<Outcome> {
        let host = match case.scenario.host {
            Host::Native => {
                return Ok(case::run(
                    case,
                    &env::current_exe()?,
                    RINGLET.as_ref(),
                    &env::temp_dir(),
                ));
            }
            Host::Any if !self.has_kvm || case.arm != Arm::No => Host::Emulated,
            Host::Parallel if self.has_kvm && cpus() > 1 && case.arm == Arm::No => Host::Any,
            host => host,
        };
        let mut worker = match self.take_idle((host, case.arm)) {
            Some(worker) => worker,
            None => Worker::start(host, case.arm, &self.programs)?,
        };
        let outcome = worker.run(case)?;
        if matches!(host, Host::Any | Host::Emulated | Host::Parallel) {
            self.idle.lock().unwrap().push(((host, case.arm), worker));
        }
        Ok(outcome)
    }

    fn take_idle(&self, host: (Host, Arm)) -> Option<Worker> {
        let mut idle = self.idle.lock().unwrap();
        let index = idle.iter().position(|(worker_host, _)| *worker_host == host)?;
        Some(idle.swap_remove(index).1)
    }
}
