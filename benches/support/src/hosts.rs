//! The runner, which starts the benchmark's program on emulated hosts that count instructions, or
//! on this machine's KVM.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, mpsc};
use std::time::Duration;
use std::{env, thread};

use ringlet_benches::Ratio;
use ringlet_test_driver::cpus;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::build_paths;
use crate::host::{self, Assignment, Host};
use crate::report::{self, median};

/// How many hosts in a row may fail without reporting a figure. QEMU delivers a guest's interrupt a
/// second time, even with interrupts disabled, if its CPU loop ends before the next VM exit.
/// Counting instructions makes that likely, and the guest then hangs or crashes. A new host takes
/// over. Hosts [for busy guests](Hosts::for_busy_guests) avoid that fault.
const MAX_ATTEMPTS: usize = 8;
const BOOT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_HOSTS: usize = 4;

/// The hosts and the rows that the command line asks for.
#[derive(Clone)]
pub struct Hosts {
    /// Whether guests use the KVM of the machine that this program runs on.
    uses_own_kvm: bool,
    hardware: bool,
    /// Whether the hosts count instructions. Work that isn't timed turns this off, so that its
    /// guests never hang.
    pub counts_instructions: bool,
    /// Whether to measure a single round.
    pub quick: bool,
    /// The kernel of an emulated host, instead of a distribution's kernel.
    kernel: Option<PathBuf>,
    /// The memory of an emulated host, instead of the default.
    memory: Option<&'static str>,
    filters: Vec<String>,
}

impl Hosts {
    /// Parses this program's arguments.
    pub fn from_arguments() -> Self {
        let words: Vec<_> = env::args().skip(1).collect();
        let has = |flag| words.iter().any(|word| word == flag);
        let uses_own_kvm = has("--hardware") || has("--on-emulated-host");
        if uses_own_kvm {
            ringlet::host::check_kvm().expect("this mode needs KVM");
        }
        let filters = words.iter().filter(|word| !word.starts_with('-')).cloned().collect();
        let hardware = has("--hardware");
        Self {
            uses_own_kvm,
            hardware,
            counts_instructions: !hardware,
            quick: has("--quick"),
            kernel: None,
            memory: None,
            filters,
        }
    }

    /// Has emulated hosts boot Ringlet's host kernel, on which QEMU never delivers an interrupt
    /// twice. That costs every VMM one more exit for each interrupt.
    pub fn for_busy_guests(mut self) -> Self {
        if !self.uses_own_kvm {
            self.kernel = Some(ringlet::kernel::build_host(None, |_| {}).unwrap());
        }
        self
    }

    /// Whether this program itself runs on an emulated host, as it does for Arm.
    fn is_emulated(&self) -> bool {
        self.uses_own_kvm && !self.hardware
    }

    /// Ringlet's guest kernel. An emulated Arm host has no compiler, so there it must have been built.
    pub fn guest_kernel(&self) -> PathBuf {
        if self.is_emulated() {
            ringlet::kernel::built().expect("`make bench` builds the kernel first")
        } else {
            ringlet::kernel::build(None, |_| {}).unwrap()
        }
    }

    /// Has emulated hosts boot this kernel.
    pub fn with_kernel(self, kernel: PathBuf) -> Self {
        Self { kernel: Some(kernel), ..self }
    }

    /// Gives emulated hosts this much memory, such as `10G`.
    pub fn with_memory(self, size: &'static str) -> Self {
        Self { memory: Some(size), ..self }
    }

    /// Saves ratios for the last table of `make bench`.
    pub fn save_ratios(&self, name: &str, ratios: &[Ratio]) {
        report::save_ratios(
            name,
            if self.hardware { "hardware" } else { "instruction time" },
            ratios,
        );
    }

    /// Whether the arguments select the row with this label.
    pub fn wants(&self, label: &str) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|word| label.contains(word))
    }

    /// Prints and saves `NAME.md`, with a heading that says how and on which CPU the figures were
    /// measured.
    pub fn publish(&self, name: &str, title: &str, body: &str) {
        let kind = if self.hardware { "On hardware" } else { "In instruction time" };
        let text = format!("# {title}\n\n{kind}, on {}.\n\n{body}", cpus::model());
        println!("{text}");
        report::save(&format!("{name}.md"), &text);
    }

    /// Calls `work` with the round and the job, for three rounds or one. Emulated hosts run in
    /// parallel, which doesn't affect their instruction counts.
    pub fn repeat<J: Sync>(&self, jobs: &[J], work: impl Fn(usize, &J) + Sync) {
        let rounds = 0..if self.quick { 1 } else { 3 };
        let jobs = Mutex::new(rounds.flat_map(|round| jobs.iter().map(move |job| (round, job))));
        let next = || jobs.lock().unwrap().next();
        let hosts =
            if self.uses_own_kvm { 1 } else { thread::available_parallelism().unwrap().get() };
        thread::scope(|scope| {
            for _ in 0..hosts.min(MAX_HOSTS) {
                scope.spawn(|| {
                    while let Some((round, job)) = next() {
                        work(round, job);
                    }
                });
            }
        });
    }

    /// Like [`repeat`](Self::repeat), but returns each job's figures, as medians over the rounds.
    pub fn medians<J: Sync>(
        &self,
        jobs: &[J],
        work: impl Fn(&J) -> Vec<f64> + Sync,
    ) -> Vec<Vec<f64>> {
        let jobs: Vec<_> = jobs.iter().map(|job| (job, Mutex::new(Vec::new()))).collect();
        self.repeat(&jobs, |_, (job, runs)| {
            let figures = work(job);
            runs.lock().unwrap().push(figures);
        });
        let medians = |runs: Vec<Vec<f64>>| {
            (0..runs[0].len())
                .filter_map(|index| median(runs.iter().map(|run| run[index])))
                .collect()
        };
        jobs.into_iter().map(|(_, runs)| medians(runs.into_inner().unwrap())).collect()
    }

    /// Starts a host that [serves](host::serve) the job, and returns the figures that it reports. A
    /// host that reports nothing for `timeout` is replaced.
    pub fn run<F: DeserializeOwned>(
        &self,
        job: impl Serialize,
        [kernel, initramfs]: [&Path; 2],
        timeout: Duration,
    ) -> Vec<F> {
        let name = serde_json::to_string(&job).unwrap();
        eprintln!("Measuring {name}");
        let host = Host { counts_instructions: self.counts_instructions, reported: 0 };
        let mut assignment =
            Assignment { job, kernel: kernel.into(), initramfs: initramfs.into(), host };
        let mut figures = Vec::new();
        let mut failures = 0;
        while failures < MAX_ATTEMPTS {
            assignment.host.reported = figures.len();
            let (more, is_complete) =
                self.attempt(&serde_json::to_string(&assignment).unwrap(), timeout);
            failures = if more.is_empty() { failures + 1 } else { 0 };
            figures.extend(more);
            if is_complete {
                return figures;
            }
            eprintln!("A host failed or got stuck after {} figures of {name}", figures.len());
        }
        panic!("every attempt failed")
    }

    /// Returns the figures of one host, and whether it finished the job.
    fn attempt<F: DeserializeOwned>(&self, assignment: &str, timeout: Duration) -> (Vec<F>, bool) {
        let mut command = Command::new(build_paths::ringlet());
        command.arg("emulate");
        if !self.uses_own_kvm {
            command.env("RINGLET_KVM", "never");
        }
        // Otherwise the dynamic linker would search Cargo's directories at each start of a program.
        command.env_remove("LD_LIBRARY_PATH");
        // Scratch disks go to the job's own directory, which is on a tmpfs.
        command.env("TMPDIR", ".");
        if let Some(kernel) = &self.kernel {
            command.arg("--kernel").arg(kernel);
        }
        if let Some(size) = self.memory {
            command.args(["--memory", size]);
        }
        if self.counts_instructions && !self.uses_own_kvm {
            command.arg("--instruction-time");
        }
        command.arg("--");
        command.arg(env::current_exe().unwrap()).args([host::ROLE, assignment]);
        let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
        let output = child.stdout.take().unwrap();
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            BufReader::new(output).lines().try_for_each(|line| sender.send(line))
        });
        let mut figures = Vec::new();
        let error = loop {
            let timeout = timeout + BOOT_TIMEOUT * figures.is_empty().into();
            // An emulated host's clock jumps to the next deadline whenever it waits for a file.
            match lines.recv_timeout(if self.is_emulated() { Duration::MAX } else { timeout }) {
                Ok(line) => figures.push(serde_json::from_str(&line.unwrap()).unwrap()),
                Err(error) => break error,
            }
        };
        if error == mpsc::RecvTimeoutError::Timeout {
            child.kill().unwrap();
        }
        (figures, child.wait().unwrap().success())
    }
}
