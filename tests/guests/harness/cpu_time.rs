//! CPU time, which shows what a case costs even on a busy machine.

use std::collections::HashMap;
use std::fs;
use std::time::Duration;

use rustix::process::Pid;

/// The CPU time of a process and all its descendants, living or reaped.
pub fn of_tree(root: Pid) -> Duration {
    let mut children = HashMap::<u64, Vec<u64>>::new();
    let mut ticks = HashMap::new();
    for entry in fs::read_dir("/proc").unwrap().flatten() {
        let Ok(pid) = entry.file_name().to_string_lossy().parse::<u64>() else { continue };
        let Ok(stat) = fs::read_to_string(entry.path().join("stat")) else { continue };
        let Some((_, after_name)) = stat.rsplit_once(") ") else { continue };
        // The numbers are those of proc_pid_stat(5), where the name is field 2.
        let field = |number: usize| after_name.split(' ').nth(number - 3).unwrap().parse().unwrap();
        children.entry(field(4)).or_default().push(pid);
        ticks.insert(pid, (14..=17).map(field).sum::<u64>());
    }
    let mut total = 0;
    let mut pending = vec![root.as_raw_pid() as u64];
    while let Some(pid) = pending.pop() {
        total += ticks.get(&pid).unwrap_or(&0);
        pending.extend(children.remove(&pid).unwrap_or_default());
    }
    Duration::from_millis(total * 1000 / rustix::param::clock_ticks_per_second())
}
