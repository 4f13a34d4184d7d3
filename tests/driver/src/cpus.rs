//! Keeps the two sides of a benchmark on processors of their own.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The processors that this thread may use. Panics if there is only one.
pub fn first_and_others() -> (usize, Vec<usize>) {
    let allowed = sched_getaffinity(None).unwrap();
    let mut cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    assert!(cpus.len() > 1, "this benchmark needs two processors");
    (cpus.remove(0), cpus)
}

/// Confines this thread, and whatever it starts from now on, to `cpus`.
pub fn pin(cpus: &[usize]) {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    sched_setaffinity(None, &set).unwrap();
}

/// The processors' name.
pub fn model() -> String {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap();
    let model = info.lines().find_map(|line| line.strip_prefix("model name\t: "));
    model.unwrap_or("an unnamed processor").into()
}
