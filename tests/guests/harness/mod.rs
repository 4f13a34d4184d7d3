//! Runs each scenario in a process of its own, on a host where KVM works.
//!
//! This program has four roles. As the test runner it keeps a worker for each of its threads,
//! started through `ringlet emulate`. A worker takes the names of scenarios on its input, and runs
//! this program once more for each. Some scenarios run it yet again, inside their guests.

use std::ffi::OsString;
use std::io::{self, BufReader, Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, ExitCode, Stdio};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use std::{env, fs, thread};

use libtest_mimic::{Arguments, Failed, Trial};
use ringlet::Ring;
use ringlet_agent::protocol::{receive, send};
use rustix::process::{Pid, Signal, kill_process_group};

use crate::support::Guest;
use crate::vsock::programs;

const WORKER: &str = "--worker";
const SCENARIO: &str = "--scenario";
/// Each emulated host keeps a processor busy and takes gigabytes.
const MAX_WORKERS: usize = 4;

/// Whether to try every mode and do every round, which takes too long for each run of the tests.
pub fn wants_everything() -> bool {
    env::var_os("RINGLET_TEST_EVERYTHING").is_some()
}

fn time_limit() -> Duration {
    Duration::from_secs(if wants_everything() { 2100 } else { 420 })
}

/// What a scenario is run with, and where.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// Both kernels and both layouts.
    Everything,
    /// Each kernel and each layout once, for what takes too long to do four times.
    Crosswise,
    /// Both kernels, for what has nothing to do with rings.
    EachKernel,
    /// Ringlet's kernel, with both layouts.
    EachRing,
    /// Ringlet's kernel.
    Once,
    /// Ringlet's kernel, on this very machine.
    Outside,
    /// The same, with both layouts.
    OutsideEachRing,
    /// Both kernels, on an emulated host of its own even where KVM works. It may change that host.
    EmulatedEachKernel,
    /// The same, with Ringlet's kernel alone.
    EmulatedOnce,
    /// Ringlet's kernel, on an emulated host of its own that has Ringlet's host kernel.
    PatchedHost,
    /// Ringlet's kernel, on an emulated host of its own that has devices behind an IOMMU.
    WithIommu,
}

impl Scope {
    /// The flags of `ringlet emulate`, for a scenario that has a host of its own.
    fn own_host(self) -> Option<Vec<OsString>> {
        match self {
            Self::EmulatedEachKernel | Self::EmulatedOnce => Some(Vec::new()),
            Self::PatchedHost => {
                Some(vec!["--kernel".into(), ringlet::kernel::built_host().unwrap().into()])
            }
            Self::WithIommu => {
                let devices =
                    crate::passthrough::DEVICES.split_whitespace().flat_map(|it| ["--qemu", it]);
                Some(devices.chain(["--iommu"]).map(Into::into).collect())
            }
            _ => None,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Scenario {
    pub name: &'static str,
    pub scope: Scope,
    /// Whether it runs as root of its own user, mount and network namespaces.
    pub isolated: bool,
    pub run: fn(&Guest),
}

/// Lists a module's scenarios.
#[macro_export]
macro_rules! scenarios {
    (isolated; $($list:tt)*) => { $crate::scenarios! { @true, $($list)* } };
    ($($scope:ident: $name:ident,)*) => { $crate::scenarios! { @false, $($scope: $name,)* } };
    (@$isolated:literal, $($scope:ident: $name:ident,)*) => {
        pub const SCENARIOS: &[$crate::harness::Scenario] = &[$($crate::harness::Scenario {
            isolated: $isolated,
            name: concat!(module_path!(), "::", stringify!($name)),
            scope: $crate::harness::Scope::$scope,
            run: $name,
        }),*];
    };
}

struct Case {
    name: String,
    scenario: Scenario,
    own_kernel: bool,
    ring: Ring,
}

fn cases(scenarios: &[Scenario]) -> Vec<Case> {
    let variants = [
        ("ringlet::packed", true, Ring::Packed),
        ("distribution::packed", false, Ring::Packed),
        ("ringlet::split", true, Ring::Split),
        ("distribution::split", false, Ring::Split),
    ];
    let expand = |&scenario: &Scenario| {
        let chosen: &[usize] = match scenario.scope {
            Scope::Everything => &[0, 1, 2, 3],
            Scope::Crosswise => &[1, 2],
            Scope::EachKernel | Scope::EmulatedEachKernel => &[0, 1],
            Scope::EachRing | Scope::OutsideEachRing => &[0, 2],
            Scope::Once
            | Scope::Outside
            | Scope::EmulatedOnce
            | Scope::PatchedHost
            | Scope::WithIommu => &[0],
        };
        chosen.iter().map(move |&index| variants[index]).map(move |(variant, own_kernel, ring)| {
            let name = format!("{}::{variant}", scenario.name.trim_start_matches("guests::"));
            Case { name, scenario, own_kernel, ring }
        })
    };
    scenarios.iter().flat_map(expand).collect()
}

fn find<'a>(cases: &'a [Case], name: &str) -> &'a Case {
    cases.iter().find(|case| case.name == name).unwrap()
}

pub fn main(scenarios: &[Scenario]) -> ExitCode {
    let (cases, words) = (cases(scenarios), env::args().collect::<Vec<_>>());
    match &words[1..] {
        [role] if role == WORKER => work(&cases),
        [role, name] if role == programs::FLAG => programs::main(name),
        [role, name] if role == crate::fs::programs::FLAG => crate::fs::programs::main(name),
        [role, name] if role == crate::passthrough::drivers::FLAG => {
            crate::passthrough::drivers::main(name)
        }
        [role] if role == crate::balloon::CHURN => crate::balloon::churn(),
        [role] if role == crate::clocks::WATCH => crate::clocks::watch(),
        [role] if role == crate::protection::WRITER => crate::protection::writer(),
        [role, name, ringlet] if role == SCENARIO => {
            let case = find(&cases, name);
            if case.scenario.isolated {
                crate::support::host("ip link set lo up");
            }
            (case.scenario.run)(&Guest::new(ringlet.into(), case.own_kernel, case.ring));
        }
        _ => return run_tests(cases),
    }
    ExitCode::SUCCESS
}

fn run_tests(cases: Vec<Case>) -> ExitCode {
    let mut arguments = Arguments::from_args();
    let processors = thread::available_parallelism().map_or(1, usize::from);
    arguments.test_threads.get_or_insert(processors.min(MAX_WORKERS));
    if !arguments.list {
        for step in ["kernel path --distribution", "kernel build", "kernel build --host"] {
            let status =
                Command::new(ringlet()).args(step.split(' ')).stdout(Stdio::null()).status();
            assert!(status.unwrap().success(), "`ringlet {step}` failed");
        }
    }
    let idle = Arc::new(Mutex::new(Vec::new()));
    let trials = cases.into_iter().map(|case| {
        let idle = idle.clone();
        Trial::test(case.name.clone(), move || {
            if matches!(case.scenario.scope, Scope::Outside | Scope::OutsideEachRing) {
                return Ok(run_case(&env::current_exe()?, &case, ringlet(), &env::temp_dir())?);
            }
            if let Some(flags) = case.scenario.scope.own_host() {
                return Ok(Worker::start(Some(flags))?.run(&case.name)??);
            }
            let worker = idle.lock().unwrap().pop();
            let mut worker = worker.map_or_else(|| Worker::start(None), Ok)?;
            let outcome = worker.run(&case.name)?;
            idle.lock().unwrap().push(worker);
            outcome.map_err(Failed::from)
        })
    });
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}

fn ringlet() -> &'static Path {
    env!("CARGO_BIN_EXE_ringlet").as_ref()
}

struct Worker(Child, BufReader<ChildStdout>);

impl Worker {
    fn start(own_host: Option<Vec<OsString>>) -> io::Result<Self> {
        let mut emulate = Command::new(ringlet());
        emulate.envs(own_host.is_some().then_some(("RINGLET_KVM", "never")));
        emulate.args(["emulate", "--memory", "6G"]).args(own_host.unwrap_or_default());
        emulate.arg(env::current_exe()?).arg(WORKER);
        let mut child = emulate.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let replies = BufReader::new(child.stdout.take().unwrap());
        Ok(Self(child, replies))
    }

    fn run(&mut self, name: &str) -> io::Result<Result<(), String>> {
        send(self.0.stdin.as_ref().unwrap(), &name)?;
        // The worker keeps the time limit itself, unless its whole host is stuck.
        let pid = Pid::from_child(&self.0);
        let kill = || _ = rustix::process::kill_process(pid, Signal::KILL);
        let reply = within(2 * time_limit(), kill, || receive(&mut self.1));
        reply.map_err(|error| io::Error::other(format!("its host ended or got stuck: {error}")))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

/// Calls `interrupt` if `task` takes longer than `limit`.
fn within<T>(limit: Duration, interrupt: impl FnOnce() + Send, task: impl FnOnce() -> T) -> T {
    thread::scope(|scope| {
        let (_running, finished) = mpsc::channel::<()>();
        scope.spawn(move || {
            if finished.recv_timeout(limit) == Err(mpsc::RecvTimeoutError::Timeout) {
                interrupt();
            }
        });
        task()
    })
}

fn work(cases: &[Case]) {
    // An emulated host's own files are slow and not fully POSIX, so work on a tmpfs.
    let scratch = tempfile::tempdir_in("/dev/shm").unwrap();
    let copy = |program: &Path| -> PathBuf {
        let copy = scratch.path().join(program.file_name().unwrap());
        fs::copy(program, &copy).unwrap();
        copy
    };
    let (this, ringlet) = (copy(&env::current_exe().unwrap()), copy(ringlet()));
    while let Ok(name) = receive::<String>(io::stdin()) {
        let mut reply = io::stdout().lock();
        send(&mut reply, &run_case(&this, find(cases, &name), &ringlet, scratch.path())).unwrap();
        io::Write::flush(&mut reply).unwrap();
    }
}

/// Fails with all that the scenario printed.
fn run_case(this: &Path, case: &Case, ringlet: &Path, scratch: &Path) -> Result<(), String> {
    let (directory, mut log) =
        (tempfile::tempdir_in(scratch).unwrap(), tempfile::tempfile_in(scratch).unwrap());
    let mut command = Command::new(if case.scenario.isolated { "unshare".as_ref() } else { this });
    if case.scenario.isolated {
        command.args(["--map-root-user", "--mount", "--net"]).arg(this);
    }
    command
        .args([SCENARIO, &case.name])
        .arg(ringlet)
        .current_dir(&directory)
        .env("RUST_BACKTRACE", "0");
    // On an emulated host, the search through Cargo's and the user's folders takes longer than most programs.
    let path = format!("/usr/bin:/usr/sbin:{}", env::var("PATH").unwrap());
    command.env_remove("LD_LIBRARY_PATH").env("PATH", path);
    command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log.try_clone().unwrap());
    let mut child = command.process_group(0).spawn().unwrap();
    let group = Pid::from_child(&child);
    let kill = || _ = kill_process_group(group, Signal::KILL);
    let give_up = || {
        report_threads(group, &log);
        kill();
    };
    let status = within(time_limit(), give_up, || child.wait().unwrap());
    if status.success() {
        return Ok(());
    }
    // VMs that the failure left running.
    kill();
    let mut printed = Vec::new();
    log.rewind().and_then(|()| log.take(1 << 20).read_to_end(&mut printed)).unwrap();
    Err(format!("{status}\n{}", String::from_utf8_lossy(&printed)))
}

/// Shows where each thread of a scenario that ran out of time is waiting.
fn report_threads(group: Pid, log: &fs::File) {
    let script =
        format!("echo out of time; ps -eLo pgid,stat,time,wchan,comm | grep '^ *{group} '");
    let _ = Command::new("sh").args(["-c", &script]).stdout(log.try_clone().unwrap()).status();
}
