//! A worker: a process on a host where KVM works, which runs the cases that the runner names.

use std::io::{self, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, fs};

use ringlet::kernel::{Architecture, built_host_for};
use ringlet_agent::protocol::{receive, send};
use rustix::mount::mount_bind;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::case::{self, Outcome};
use super::scenario::{Arm, Case, Host};
use super::{cpu_time, timeout};
use crate::support::{Run, Script, piped};

pub const FLAG: &str = "--worker";
/// Tells the worker that its host is emulated, and so may be changed.
const EMULATED: &str = "--emulated";

const SH: Script = Script::new(include_str!("worker.sh"));

/// Where `tests/fetch-qemu` puts QEMU 10. Debian 12's own can't run CPUs in parallel, and now and then
/// makes a guest sleep through an interrupt. See docs/emulation.md.
pub const QEMU_10: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/../peers/qemu/bin");

/// Where `make test-all PARTS=arm` puts a sysroot, and stripped programs for Arm.
const ARM: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/../aarch64-unknown-linux-gnu");

pub const RINGLET: &str = env!("CARGO_BIN_EXE_ringlet");
const PROGRAMS: [&str; 6] = [
    RINGLET,
    env!("CARGO_BIN_EXE_ringlet-oci"),
    env!("CARGO_BIN_EXE_ringlet-vhost-blk"),
    env!("CARGO_BIN_EXE_ringlet-vhost-fs"),
    env!("CARGO_BIN_EXE_ringlet-vhost-net"),
    env!("CARGO_BIN_EXE_ringlet-vhost-vsock"),
];

/// The path that a copy of `file` has in `directory`.
fn copy_path(directory: &Path, file: impl AsRef<Path>) -> PathBuf {
    directory.join(file.as_ref().file_name().unwrap())
}

/// Copies of this program and of Ringlet's, without the debug information that is most of their
/// size. An emulated host reads files slowly.
pub struct StrippedPrograms(TempDir);

impl StrippedPrograms {
    pub fn new() -> Self {
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let this = env::current_exe().unwrap();
        for program in PROGRAMS.iter().map(Path::new).chain([this.as_path()]) {
            piped("strip").arg("-o").arg(copy_path(directory.path(), program)).arg(program).ok();
        }
        Self(directory)
    }
}

/// Whether an emulated host boots Ringlet's host kernel, which on Arm has large pages.
pub fn needs_host_kernel(host: Host, arm: Arm) -> bool {
    host == Host::PatchedKernel
        || arm == Arm::LargePages
        || host == Host::Parallel && arm == Arm::No
}

/// The runner's handle on a worker.
pub struct Worker {
    process: Child,
    replies: BufReader<ChildStdout>,
    /// The CPU time that earlier cases have been charged.
    charged: Duration,
}

impl Worker {
    /// With `host` as [`Host::Any`], the worker runs on this machine, where KVM must work.
    pub fn start(host: Host, arm: Arm, programs: &LazyLock<StrippedPrograms>) -> io::Result<Self> {
        let mut emulate = Command::new(RINGLET);
        emulate.args(["emulate", "--memory", "6G"]);
        emulate.env("PATH", format!("{QEMU_10}:{}", env::var("PATH").unwrap()));
        let (architecture, this) = if arm == Arm::No {
            (Architecture::NATIVE, copy_path(programs.0.path(), env::current_exe()?))
        } else {
            emulate.args(["--arch", "aarch64", "--sysroot", &format!("{ARM}/sysroot-tests")]);
            (Architecture::Aarch64, format!("{ARM}/stripped/guests").into())
        };
        if needs_host_kernel(host, arm) {
            emulate.arg("--kernel").arg(built_host_for(architecture).unwrap());
        }
        // QEMU corrupts the first x86 CPU's state if that runs guests beside another. See docs/emulation.md.
        let spares_first_cpu = host == Host::Parallel && architecture == Architecture::X86_64;
        if host == Host::Parallel {
            emulate.args(["--cpus", if spares_first_cpu { "3" } else { "2" }]);
        }
        if host == Host::Iommu {
            emulate.arg("--iommu");
            for word in crate::passthrough::DEVICES.split_whitespace() {
                emulate.args(["--qemu", word]);
            }
        }
        if spares_first_cpu {
            emulate.args(["taskset", "--cpu-list", "1,2"]);
        }
        emulate.arg(this).arg(FLAG);
        if host != Host::Any {
            emulate.env("RINGLET_KVM", "never").arg(EMULATED);
        }
        let mut process = emulate.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let replies = BufReader::new(process.stdout.take().unwrap());
        Ok(Self { process, replies, charged: Duration::ZERO })
    }

    /// An error means that the worker is lost. Its first case is charged for its host's boot.
    pub fn run(&mut self, case: &Case) -> io::Result<Outcome> {
        send(self.process.stdin.as_ref().unwrap(), &Case { arm: Arm::No, ..*case }.name())?;
        // The worker enforces the case's timeout, unless its whole host is stuck.
        let pid = Pid::from_child(&self.process);
        let kill = || _ = kill_process(pid, Signal::KILL);
        let result = timeout::run(2 * timeout::of(case), kill, || receive(&mut self.replies))
            .map_err(|error| io::Error::other(format!("its host ended or got stuck: {error}")))?;
        let total = cpu_time::of_tree(pid);
        let cpu_time = total.saturating_sub(self.charged);
        self.charged = total;
        Ok(Outcome { result, cpu_time })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // This closes the worker's input, which ends it.
        let _ = self.process.wait();
    }
}

pub fn main(cases: &[Case], setup: &[&str]) {
    // An emulated host's own files are slow and not fully POSIX, so work on a tmpfs.
    let scratch = tempfile::tempdir_in("/dev/shm").unwrap();
    let copy_to_scratch = |file: &Path| {
        let copy = copy_path(scratch.path(), file);
        fs::copy(file, &copy).unwrap();
        copy
    };
    let stripped_this = env::current_exe().unwrap();
    let this = copy_to_scratch(&stripped_this);
    for program in PROGRAMS {
        let copy = copy_to_scratch(&copy_path(stripped_this.parent().unwrap(), program));
        if setup.contains(&EMULATED) {
            mount_bind(copy, program).unwrap();
        }
    }
    if setup.contains(&EMULATED)
        && let Some(kernel) = ringlet::kernel::built()
    {
        mount_bind(copy_to_scratch(&kernel), kernel).unwrap();
    }
    if setup.contains(&EMULATED) {
        cache_system_directories();
    }

    let ringlet = copy_path(scratch.path(), RINGLET);
    while let Ok(name) = receive::<String>(io::stdin()) {
        let outcome = case::run(Case::find(cases, &name), &this, &ringlet, scratch.path());
        let mut replies = io::stdout().lock();
        send(&mut replies, &outcome.result).unwrap();
        replies.flush().unwrap();
    }
}

fn cache_system_directories() {
    let mut modules = Vec::new();
    if !fs::read_to_string("/proc/filesystems").unwrap().contains("overlay") {
        let host_kernel = ringlet::kernel::distribution().unwrap();
        modules = ringlet_kernel::modules(&host_kernel, &["overlay"]).unwrap().unwrap_or_default();
    }
    // The layers must last as long as the host.
    let layers = tempfile::tempdir_in("/dev/shm").unwrap().keep();
    let mut shell = piped("/bin/sh");
    shell.args(["-ec", &SH.call(r#"cache_system_directories "$@""#), "sh"]).args(modules);
    shell.env_clear().env("PATH", "/usr/bin:/usr/sbin").current_dir(layers).ok();
}
