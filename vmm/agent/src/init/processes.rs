//! Answers the host's questions about the guest's processes, from /proc.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use ringlet_agent::protocol::Process;

use crate::cgroups;

/// These two limits keep the list within one message.
const MAX_PROCESSES: usize = 16_384;
const MAX_COMMAND_LEN: usize = 256;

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
