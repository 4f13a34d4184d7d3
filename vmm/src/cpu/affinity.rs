//! Pins vCPU threads to host CPUs.

use rustix::thread::{CpuSet, sched_setaffinity};

use crate::error::{Context, Result};

pub fn pin_this_thread(host_cpus: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    for &cpu in host_cpus {
        set.set(cpu);
    }
    sched_setaffinity(None, &set).context("pin a vCPU")
}

#[cfg(test)]
mod tests {
    use rustix::thread::{sched_getaffinity, sched_getcpu};

    use super::*;

    #[test]
    fn a_pinned_thread_has_only_its_cpu() {
        let cpu = sched_getcpu();
        let pinned = move || pin_this_thread(&[cpu]).map(|()| sched_getaffinity(None).unwrap());
        let allowed = std::thread::spawn(pinned).join().unwrap().unwrap();
        assert!(allowed.is_set(cpu) && allowed.count() == 1);
    }
}
