//! The process of one case.

use std::env;
use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};

use super::scenario::{Case, Host, Kernel};
use super::{cpu_time, timeout};
use crate::support::{Guest, host};

pub const FLAG: &str = "--case";
const MAX_LOG_BYTES: u64 = 1 << 20;

pub struct Outcome {
    /// A failure carries all that the case printed.
    pub result: Result<(), String>,
    pub cpu_time: Duration,
}

pub fn main(case: &Case, ringlet: &Path) {
    if case.scenario.isolated {
        host("ip link set lo up");
    }
    let kernel = match case.kernel {
        Kernel::Ringlet => ringlet::kernel::built().unwrap(),
        Kernel::Distribution => ringlet::kernel::distribution().unwrap(),
    };
    (case.scenario.run)(&Guest {
        program: ringlet.into(),
        kernel,
        ring: case.ring,
        transport: ringlet::Transport::Pci,
        long: case.long,
    });
}

/// Runs `case` in a new process of the test program `this`, in an empty directory under `scratch`.
pub fn run(case: &Case, this: &Path, ringlet: &Path, scratch: &Path) -> Outcome {
    let directory = tempfile::tempdir_in(scratch).unwrap();
    let mut log = tempfile::tempfile_in(scratch).unwrap();
    let mut command = in_namespaces(case, this);
    command.args([FLAG, &case.name()]).arg(ringlet).current_dir(&directory);
    // On an emulated host, searching Cargo's and the user's directories takes longer than most
    // programs run.
    let path = format!("/usr/bin:/usr/sbin:{}", env::var("PATH").unwrap());
    command.env_remove("LD_LIBRARY_PATH").env("PATH", path).env("RUST_BACKTRACE", "0");
    command.env("TMPDIR", "/dev/shm").env("RINGLET_DATA_DIR", directory.path().join("data"));
    command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log.try_clone().unwrap());
    let mut child = command.process_group(0).spawn().unwrap();

    let group = Pid::from_child(&child);
    let kill_group = || _ = kill_process_group(group, Signal::KILL);
    let on_timeout = || {
        report_threads(group, &log);
        kill_group();
    };
    // The process stays a zombie for now, which keeps its CPU time readable and its id reserved.
    let exited = || waitid(WaitId::Pid(group), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
    timeout::run(timeout::of(case), on_timeout, exited).unwrap();
    let cpu_time = cpu_time::of_tree(group);
    // VMs that the case left running would slow down the next case.
    kill_group();
    let status = child.wait().unwrap();
    if status.success() {
        return Outcome { result: Ok(()), cpu_time };
    }
    let mut printed = Vec::new();
    log.rewind().unwrap();
    log.take(MAX_LOG_BYTES).read_to_end(&mut printed).unwrap();
    Outcome { result: Err(format!("{status}\n{}", String::from_utf8_lossy(&printed))), cpu_time }
}

fn in_namespaces(case: &Case, program: &Path) -> Command {
    let flags: &[&str] = if case.scenario.isolated {
        &["--map-root-user", "--mount", "--net"]
    } else if case.scenario.host == Host::Emulated {
        &["--mount"]
    } else {
        return Command::new(program);
    };
    let mut unshare = Command::new("unshare");
    unshare.args(flags).arg(program);
    unshare
}

/// Logs where each thread of a case that timed out is waiting.
fn report_threads(group: Pid, log: &File) {
    let script = format!("echo timed out; ps -eLo pgid,stat,time,wchan,comm | grep '^ *{group} '");
    let _ = Command::new("sh").args(["-c", &script]).stdout(log.try_clone().unwrap()).status();
}
