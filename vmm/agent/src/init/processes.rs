//! Answers the host's questions about the guest's processes, from /proc.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use ringlet_agent::protocol::{ProcFiles, Process};
use rustix::fs::{CWD, Dir, Mode, OFlags, PROC_SUPER_MAGIC, ResolveFlags, fstatfs, openat2};

use crate::cgroups;

/// These two limits keep the list within one message.
const MAX_PROCESSES: usize = 16_384;
const MAX_COMMAND_LEN: usize = 256;
/// So do these two, for the files of [`read_proc`].
const MAX_PROC_ENTRIES: usize = 1000;
const MAX_PROC_FILE_LEN: u64 = 2048;

fn describe(directory: &Path) -> Option<Process> {
    let id = directory.file_name()?.to_str()?.parse().ok().filter(|&id| id != 1)?;
    // Kernel threads and zombies have an empty command line.
    let mut command = fs::read(directory.join("cmdline")).ok().filter(|line| !line.is_empty())?;
    command.truncate(MAX_COMMAND_LEN);
    Some(Process { id, user: directory.metadata().ok()?.uid(), command })
}

/// Lists every process, or those in a `cgroup`.
pub fn list(cgroup: Option<&Path>) -> Vec<Process> {
    let is_wanted = |process: &Process| match cgroup {
        Some(cgroup) => cgroups::of_process(process.id).is_ok_and(|own| own.starts_with(cgroup)),
        None => true,
    };
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let processes = entries.filter_map(|entry| describe(&entry.path()));
    processes.filter(is_wanted).take(MAX_PROCESSES).collect()
}

/// Reads the `/proc` that the process `pid` sees.
pub fn read_proc(pid: i32) -> io::Result<ProcFiles> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let root =
        openat2(CWD, format!("/proc/{pid}/root"), flags, Mode::empty(), ResolveFlags::empty())?;
    let proc = openat2(root, "proc", flags, Mode::empty(), ResolveFlags::IN_ROOT)?;
    if fstatfs(&proc)?.f_type != PROC_SUPER_MAGIC {
        return Err(io::Error::other("the container has no /proc"));
    }
    let read = |path: String| {
        let file = openat2(&proc, path, flags, Mode::empty(), ResolveFlags::NO_XDEV).ok()?;
        let mut bytes = Vec::new();
        File::from(file).take(MAX_PROC_FILE_LEN).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    };
    let processes = Dir::read_from(&proc)?.flatten().filter_map(|entry| {
        let pid = entry.file_name().to_str().ok()?.parse().ok()?;
        let [stat, status, cmdline] = ProcFiles::NAMES.map(|name| read(format!("{pid}/{name}")));
        Some((pid, [stat?, status?, cmdline?]))
    });
    let totals = fs::read_to_string("/proc/stat")?;
    let boot_time = totals.lines().find_map(|line| line.strip_prefix("btime ")?.parse().ok());
    Ok(ProcFiles {
        boot_time: boot_time.unwrap_or(0),
        processes: processes.take(MAX_PROC_ENTRIES).collect(),
    })
}

/// Whether the thread has a pending signal that it doesn't block.
pub fn has_signal(thread: u32) -> bool {
    let status = fs::read(format!("/proc/{thread}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let mask = |name: &str| {
        let hex = status.lines().find_map(|line| line.strip_prefix(name));
        hex.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok()).unwrap_or(0)
    };
    (mask("SigPnd:") | mask("ShdPnd:")) & !mask("SigBlk:") != 0
}
