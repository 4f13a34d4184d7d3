//! Runs a benchmark's own program on hosts that count instructions, or on this machine's KVM.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, mpsc};
use std::time::Duration;
use std::{env, thread};

use ringlet_test_driver::cpus;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::host::{self, Host, Order};
use super::report::{self, median};

/// QEMU delivers a guest's interrupt a second time, even with interrupts off, if its processor's loop
/// ends before the next VM exit. Counting instructions makes that likely, and it hangs or crashes the
/// guest. Another host then takes over, unless so many in a row gave no figure.
const ATTEMPTS: usize = 8;
const TIME_TO_START: Duration = Duration::from_secs(30);
const MAX_HOSTS: usize = 4;

/// What the words on the command line ask for.
#[derive(Clone)]
pub struct Hosts {
    hardware: bool,
    /// Work that takes no times does without, and so never wedges.
    pub counts_instructions: bool,
    pub quick: bool,
    /// That of an emulated host, in place of a distribution's.
    pub kernel: Option<PathBuf>,
    filters: Vec<String>,
}

impl Hosts {
    pub fn from_arguments() -> Self {
        let words: Vec<_> = env::args().skip(1).collect();
        let has = |flag| words.iter().any(|word| word == flag);
        if has("--hardware") {
            ringlet::host::check_kvm().expect("--hardware needs KVM");
        }
        let filters = words.iter().filter(|word| !word.starts_with('-')).cloned().collect();
        let hardware = has("--hardware");
        Self {
            hardware,
            counts_instructions: !hardware,
            quick: has("--quick"),
            kernel: None,
            filters,
        }
    }

    pub fn wants(&self, label: &str) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|word| label.contains(word))
    }

    /// Saves `NAME.md`, with the kind of its figures and the machine.
    pub fn publish(&self, name: &str, title: &str, body: &str) {
        let kind = if self.hardware { "On hardware" } else { "In instruction time" };
        let text = format!("# {title}\n\n{kind}, on {}.\n\n{body}", cpus::model());
        println!("{text}");
        report::save(&format!("{name}.md"), &text);
    }

    /// Does each job in three rounds, or one if quick, several at a time where that changes nothing.
    pub fn repeat<J: Sync>(&self, jobs: &[J], work: impl Fn(usize, &J) + Sync) {
        let rounds = 0..if self.quick { 1 } else { 3 };
        let jobs = Mutex::new(rounds.flat_map(|round| jobs.iter().map(move |job| (round, job))));
        let next = || jobs.lock().unwrap().next();
        let hosts = if self.hardware { 1 } else { thread::available_parallelism().unwrap().get() };
        thread::scope(|scope| {
            for _ in 0..hosts.min(MAX_HOSTS) {
                scope.spawn(|| std::iter::from_fn(next).for_each(|(round, job)| work(round, job)));
            }
        });
    }

    /// Like [`repeat`](Self::repeat), and returns the median of each of each job's figures.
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
        let middle = |runs: Vec<Vec<f64>>| {
            (0..runs[0].len()).filter_map(|index| median(runs.iter().map(|it| it[index]))).collect()
        };
        jobs.into_iter().map(|(_, runs)| middle(runs.into_inner().unwrap())).collect()
    }

    /// Has a new host [`serve`](host::serve) the job, and returns all that it reports. Each figure
    /// must come within `patience`.
    pub fn run<F: DeserializeOwned>(
        &self,
        job: impl Serialize,
        [kernel, initramfs]: [&Path; 2],
        patience: Duration,
    ) -> Vec<F> {
        let name = serde_json::to_string(&job).unwrap();
        eprintln!("Measuring {name}");
        let host = Host { counts_instructions: self.counts_instructions, reported: 0 };
        let mut order = Order { job, kernel: kernel.into(), initramfs: initramfs.into(), host };
        let (mut figures, mut failures) = (Vec::new(), 0);
        while failures < ATTEMPTS {
            order.host.reported = figures.len();
            let (more, is_complete) =
                self.attempt(&serde_json::to_string(&order).unwrap(), patience);
            failures = if more.is_empty() { failures + 1 } else { 0 };
            figures.extend(more);
            if is_complete {
                return figures;
            }
            eprintln!("A host failed or got stuck after {} figures of {name}", figures.len());
        }
        panic!("every attempt failed")
    }

    fn attempt<F: DeserializeOwned>(&self, order: &str, patience: Duration) -> (Vec<F>, bool) {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ringlet"));
        command.envs((!self.hardware).then_some(("RINGLET_KVM", "never"))).arg("emulate");
        // Cargo's folders would be searched at each start of a program.
        command.env_remove("LD_LIBRARY_PATH");
        command.args(self.kernel.iter().flat_map(|it| ["--kernel".as_ref(), it.as_os_str()]));
        command.args(self.counts_instructions.then_some("--instruction-time")).arg("--");
        command.arg(env::current_exe().unwrap()).args([host::ROLE, order]);
        let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
        let (output, (sender, lines)) = (child.stdout.take().unwrap(), mpsc::channel());
        thread::spawn(move || BufReader::new(output).lines().try_for_each(|it| sender.send(it)));
        let mut figures = Vec::new();
        let silence = loop {
            match lines.recv_timeout(patience + TIME_TO_START * figures.is_empty().into()) {
                Ok(line) => figures.push(serde_json::from_str(&line.unwrap()).unwrap()),
                Err(silence) => break silence,
            }
        };
        if silence == mpsc::RecvTimeoutError::Timeout {
            child.kill().unwrap();
        }
        (figures, child.wait().unwrap().success())
    }
}
