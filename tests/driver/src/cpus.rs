//! Pins the two sides of a benchmark to separate CPUs.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The first CPU that this thread may use, and all the others. Panics if there is only one.
pub fn first_and_others() -> (usize, Vec<usize>) {
    let allowed = sched_getaffinity(None).unwrap();
    let mut cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    assert!(cpus.len() > 1, "this benchmark needs two CPUs");
    (cpus.remove(0), cpus)
}

/// Pins this thread, and the threads and processes that it starts later, to `cpus`.
pub fn pin(cpus: &[usize]) {
    let mut set = CpuSet::new();
    for &cpu in cpus {
        set.set(cpu);
    }
    sched_setaffinity(None, &set).unwrap();
}

/// The CPU's model name.
pub fn model() -> String {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap();
    let model = info.lines().find_map(|line| line.strip_prefix("model name\t: "));
    model.unwrap_or("an unnamed CPU").into()
}
