//! Warns of the one limit that ends a process without a word.

use std::fs;
use std::path::Path;

use ringlet::PreparedVm;

pub fn warn_if_tight(vm: &PreparedVm) {
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let Some(own) = memberships.lines().find_map(|line| line.strip_prefix("0::/")) else { return };
    let limits = Path::new(own).ancestors().filter_map(|group| {
        let file = Path::new("/sys/fs/cgroup").join(group).join("memory.max");
        Some((fs::read_to_string(&file).ok()?.trim().parse::<u64>().ok()?, file))
    });
    let Some((limit, file)) = limits.min() else { return };
    let size = vm.config_as_json()["memory"]["size"].as_u64().unwrap_or(0);
    if limit <= size {
        tracing::warn!(
            "the guest has {} MiB, but {} allows {} MiB, and the host kills the VM if it uses more",
            size >> 20,
            file.display(),
            limit >> 20,
        );
    }
}
