//! What the host may ask about the guest's processes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use ringlet_agent::protocol::Process;

/// So that the list fits in a message.
const MAX_PROCESSES: usize = 16_384;
const MAX_COMMAND_LEN: usize = 256;

fn describe(directory: &Path) -> Option<Process> {
    let id = directory.file_name()?.to_str()?.parse().ok().filter(|&id| id != 1)?;
    // The kernel's threads have none, nor has a process that has ended.
    let mut command = fs::read(directory.join("cmdline")).ok().filter(|it| !it.is_empty())?;
    command.truncate(MAX_COMMAND_LEN);
    Some(Process { id, user: directory.metadata().ok()?.uid(), command })
}

pub fn list() -> Vec<Process> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| describe(&entry.path())).take(MAX_PROCESSES).collect()
}

pub fn has_signal(thread: u32) -> bool {
    let status = fs::read(format!("/proc/{thread}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let mask = |name: &str| {
        let hex = status.lines().find_map(|line| line.strip_prefix(name));
        hex.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok()).unwrap_or(0)
    };
    (mask("SigPnd:") | mask("ShdPnd:")) & !mask("SigBlk:") != 0
}
