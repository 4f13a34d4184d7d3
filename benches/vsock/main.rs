//! vsock with a real guest, under Ringlet and its peers.
//!
//! Arguments select the contenders whose names contain any of them. `--quick` measures three sizes
//! once. Where KVM works, `--hardware` uses it instead of counting instructions; that needs root.
//!
//! This program is also what runs on each host, in each guest, and as a daemon.

mod contender;
mod guest;
mod host;
mod meter;
mod report;
mod stripped_daemon;
mod vmm;

use std::path::{Path, PathBuf};
use std::process::{self, ExitCode};
use std::sync::{Mutex, mpsc};
use std::time::Duration;
use std::{env, fs, thread};

use contender::{CONTENDERS, Contender};
use host::Figure;
use report::Report;
use rustix::process::{Pid, Signal, kill_process};

/// Each figure is the median of this many runs, each on a new host.
const RUNS: usize = 3;
/// The emulator now and then wedges while it counts instructions. Such a run is made again.
const WATCHDOG: Duration = Duration::from_secs(240);
const ATTEMPTS: usize = 3;

/// What all runs share.
struct Setup {
    quick: bool,
    hardware: bool,
    initramfs: PathBuf,
    /// Without and with Ringlet's patches.
    kernels: [PathBuf; 2],
}

impl Setup {
    fn run(&self, contender: &Contender) -> Option<Vec<Figure>> {
        let mut command = process::Command::new(env!("CARGO_BIN_EXE_ringlet"));
        command.arg("emulate").args((!self.hardware).then_some("--instruction-time")).arg("--");
        command.arg(env::current_exe().unwrap()).args([host::ROLE, &contender.label()]);
        command.arg(&self.kernels[usize::from(contender.is_patched)]).arg(&self.initramfs);
        command.args(self.quick.then_some("--quick"));
        let child = command.stdin(process::Stdio::null()).stdout(process::Stdio::piped()).spawn();
        let (child, (_running, finished)) = (child.unwrap(), mpsc::channel::<()>());
        let pid = Pid::from_child(&child);
        thread::spawn(move || {
            if finished.recv_timeout(WATCHDOG) == Err(mpsc::RecvTimeoutError::Timeout) {
                let _ = kill_process(pid, Signal::KILL);
            }
        });
        let output = child.wait_with_output().unwrap();
        let failed = || panic!("{} failed with {}", contender.label(), output.status);
        match output.status.code() {
            Some(0) => Some(serde_json::from_slice(&output.stdout).unwrap()),
            Some(_) => failed(),
            None => None,
        }
    }

    fn run_all(&self, contenders: &[&'static Contender]) -> Report {
        let runs = if self.quick { 1 } else { RUNS };
        let jobs = Mutex::new((0..runs).flat_map(|_| contenders));
        let report = Mutex::new(Report::new(contenders, self.hardware));
        // Counts of instructions don't depend on what else the machine does.
        let hosts = if self.hardware { 1 } else { thread::available_parallelism().unwrap().get() };
        let next = || jobs.lock().unwrap().next();
        thread::scope(|scope| {
            for _ in 0..hosts.min(4) {
                scope.spawn(|| {
                    while let Some(contender) = next() {
                        eprintln!("Measuring {}", contender.label());
                        let figures = (0..ATTEMPTS).find_map(|_| self.run(contender));
                        report.lock().unwrap().add(contender, figures.expect("the host is stuck"));
                    }
                });
            }
        });
        report.into_inner().unwrap()
    }
}

fn compare(words: &[String]) {
    let has = |flag| words.iter().any(|word| word == flag);
    let filters: Vec<_> = words.iter().filter(|word| !word.starts_with('-')).collect();
    let is_wanted = |it: &&Contender| {
        filters.is_empty() || filters.iter().any(|word| it.label().contains(*word))
    };
    let (present, missing): (Vec<_>, Vec<_>) =
        CONTENDERS.iter().filter(is_wanted).partition(|it| it.vmm.program().is_ok());
    if has("--hardware") {
        ringlet::host::check_kvm().expect("--hardware needs KVM");
    }

    eprintln!("Building the guest kernels, unless they are cached");
    let kernels = [ringlet_kernel::build_unpatched(|_| {}), ringlet_kernel::build(None, |_| {})];
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let setup = Setup {
        quick: has("--quick"),
        hardware: has("--hardware"),
        initramfs: guest::make_initramfs(scratch.path()),
        kernels: kernels.map(Result::unwrap),
    };
    let report = setup.run_all(&present);
    let mut tables = report.to_string();
    for contender in missing {
        let program = contender.vmm.program().unwrap_err();
        tables += &format!("- Left out {}: `{program}` is not on PATH\n", contender.label());
    }
    println!("{tables}");

    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("benchmarks");
    fs::create_dir_all(&directory).unwrap();
    for (name, contents) in [("vsock.md", tables), ("vsock.svg", report.chart())] {
        fs::write(directory.join(name), contents).unwrap();
        println!("Wrote {}", directory.join(name).display());
    }
}

fn main() -> ExitCode {
    let words: Vec<_> = env::args().skip(1).collect();
    match &words[..] {
        [role, ..] if role == stripped_daemon::ROLE => return stripped_daemon::main(),
        [role, transport] if role == guest::ROLE => guest::main(transport),
        [role, label, kernel, initramfs, quick @ ..] if role == host::ROLE => {
            let contender = CONTENDERS.iter().find(|it| it.label() == *label).unwrap();
            let figures =
                host::measure(contender, kernel.as_ref(), initramfs.as_ref(), !quick.is_empty());
            println!("{}", serde_json::to_string(&figures).unwrap());
        }
        _ => compare(&words),
    }
    ExitCode::SUCCESS
}
