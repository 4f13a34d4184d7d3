//! Runs a benchmark's own program on hosts that count instructions, or on this machine's KVM.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, mpsc};
use std::time::Duration;
use std::{env, fs, thread};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// QEMU delivers a guest's interrupt a second time, even with interrupts off, if its processor's loop
/// ends before the next VM exit. Counting instructions makes that likely, and it hangs or crashes the
/// guest. Another host then takes over, unless so many in a row gave no figure.
const ATTEMPTS: usize = 8;
/// The variable that tells a host how many figures its predecessors gave.
const REPORTED: &str = "FIGURES_REPORTED";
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
    pub fn new(words: &[String]) -> Self {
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

    pub fn kind(&self) -> &'static str {
        if self.hardware { "On hardware" } else { "In instruction time" }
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

    /// Runs this program on a new host, and returns all that it [`report`]s. Each figure must come
    /// within `patience`.
    pub fn run<F: DeserializeOwned>(&self, arguments: &[&OsStr], patience: Duration) -> Vec<F> {
        let (mut figures, mut failures) = (Vec::new(), 0);
        while failures < ATTEMPTS {
            let (more, is_complete) = self.attempt(arguments, figures.len(), patience);
            failures = if more.is_empty() { failures + 1 } else { 0 };
            figures.extend(more);
            if is_complete {
                return figures;
            }
            eprintln!("A host failed or got stuck after {} figures: {arguments:?}", figures.len());
        }
        panic!("every attempt failed")
    }

    fn attempt<F: DeserializeOwned>(
        &self,
        arguments: &[&OsStr],
        reported: usize,
        patience: Duration,
    ) -> (Vec<F>, bool) {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ringlet"));
        command.envs((!self.hardware).then_some(("RINGLET_KVM", "never"))).arg("emulate");
        command.args(self.kernel.iter().flat_map(|it| ["--kernel".as_ref(), it.as_os_str()]));
        command.args(self.counts_instructions.then_some("--instruction-time")).arg("--");
        command
            .arg(env::current_exe().unwrap())
            .args(arguments)
            .env(REPORTED, reported.to_string());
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

/// On a host, the number of figures to leave out, since earlier hosts gave them.
pub fn reported() -> usize {
    env::var(REPORTED).unwrap().parse().unwrap()
}

/// On a host, hands a figure to [`Hosts::run`].
pub fn report(figure: &impl Serialize) {
    println!("{}", serde_json::to_string(figure).unwrap());
}

/// An emulated host's own files are slow, and the wait for them makes its clock leap.
pub fn in_memory(file: &Path, name: &str) -> PathBuf {
    fs::copy(file, name).unwrap();
    std::path::absolute(name).unwrap()
}

/// The same for this program and its libraries.
pub fn load_whole_program() {
    rustix::mm::mlockall(rustix::mm::MlockAllFlags::CURRENT).unwrap();
}

/// A program that waits for an emulated host's own files, its libraries too, makes the clock leap.
/// This makes the working directory the root, with what `./vmm` needs.
#[allow(dead_code, reason = "only some time a program's start")]
pub fn leave_the_slow_root() {
    shell(
        "cp --parents $(ldd vmm | grep -o '/[^ ]*') .
        for it in dev proc sys; do mkdir $it; mount --bind /$it $it; done",
    );
    std::os::unix::fs::chroot(".").unwrap();
}

/// A peer's program, or its name if it is missing.
pub fn on_path(name: &'static str) -> Result<PathBuf, &'static str> {
    let directories = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&directories).map(|it| it.join(name)).find(|it| it.is_file()).ok_or(name)
}

pub fn shell(script: &str) {
    let script = format!("PATH=$PATH:/usr/sbin:/sbin; {script}");
    assert!(Command::new("sh").args(["-ec", &script]).status().unwrap().success(), "{script}");
}

/// Packs BusyBox, this program as `/program` with its libraries, `files` in `/files`, and the
/// shell script `init`.
pub fn make_initramfs(directory: &Path, init: &str, files: &[PathBuf]) -> PathBuf {
    let script = r#"mkdir -p tree/bin tree/dev tree/files; cd tree; cp /bin/busybox bin; cp "$1" program
        for library in $(ldd program | grep -o '/[^ ]*'); do cp --parents "$library" .; done
        printf '#!/bin/busybox sh\nset -e\n/bin/busybox --install -s /bin\n%s\n' "$2" > init
        chmod +x init; shift 2; for file; do cp "$file" files; done
        find . | busybox cpio -o -H newc > ../initramfs 2> /dev/null"#;
    let mut shell = Command::new("sh");
    shell.args(["-ec", script, "sh"]).arg(env::current_exe().unwrap()).arg(init).args(files);
    let status = shell.current_dir(directory).status().unwrap();
    assert!(status.success(), "is busybox-static installed?");
    directory.join("initramfs")
}

pub fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

pub fn save(name: &str, contents: &str) {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("benchmarks");
    fs::create_dir_all(&directory)
        .and_then(|()| fs::write(directory.join(name), contents))
        .unwrap();
    println!("Wrote {}", directory.join(name).display());
}
