//! Warns if the cgroup's `memory.max` is below guest RAM, since the OOM killer gives no message.

use std::fs;
use std::path::{Path, PathBuf};

use ringlet::PreparedVm;

pub fn warn_if_memory_is_short(vm: &PreparedVm) {
    if let Some((limit, file)) = lowest_memory_limit()
        && limit <= vm.memory_size()
    {
        tracing::warn!(
            "the guest has {} MiB, but {} allows {} MiB, and the host kills the VM if it uses more",
            vm.memory_size() >> 20,
            file.display(),
            limit >> 20,
        );
    }
}

/// The lowest `memory.max` of this process's cgroup and of its ancestors, with that file's path.
fn lowest_memory_limit() -> Option<(u64, PathBuf)> {
    let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
    let cgroup = memberships.lines().find_map(|line| line.strip_prefix("0::/"))?;
    let limits = Path::new(cgroup).ancestors().filter_map(|cgroup| {
        let file = Path::new("/sys/fs/cgroup").join(cgroup).join("memory.max");
        let limit = fs::read_to_string(&file).ok()?.trim().parse().ok()?;
        Some((limit, file))
    });
    limits.min()
}
