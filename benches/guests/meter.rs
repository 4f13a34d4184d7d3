//! What a piece of work costs the host.

use std::fs;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use super::files::shell;

pub struct Cost {
    pub time: Duration,
    /// That of the VMM with its guest, of a daemon, and of this program.
    pub cpu: Duration,
    pub exits: u64,
    pub interrupts: u64,
}

/// The other processes that take part.
pub struct Meter(Vec<u32>);

fn kvm_counter(name: &str) -> u64 {
    fs::read_to_string(format!("/sys/kernel/debug/kvm/{name}")).unwrap().trim().parse().unwrap()
}

fn cpu_of(pid: u32) -> Duration {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let counters = threads.filter_map(|it| fs::read_to_string(it.path().join("schedstat")).ok());
    counters.map(|it| Duration::from_nanos(it.split(' ').next().unwrap().parse().unwrap())).sum()
}

impl Meter {
    pub fn new(others: Vec<u32>) -> Self {
        shell("[ -e /sys/kernel/debug/kvm ] || mount -t debugfs none /sys/kernel/debug");
        Self(others)
    }

    fn others(&self) -> (Duration, u64, u64) {
        let cpu = self.0.iter().copied().map(cpu_of).sum();
        (cpu, kvm_counter("exits"), kvm_counter("irq_injections"))
    }

    pub fn measure(&self, work: impl FnOnce()) -> Cost {
        let own_cpu = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
        let (before, own_before, start) = (self.others(), own_cpu(), Instant::now());
        work();
        let (time, own, after) = (start.elapsed(), own_cpu() - own_before, self.others());
        let cpu = own + after.0.saturating_sub(before.0);
        Cost { time, cpu, exits: after.1 - before.1, interrupts: after.2 - before.2 }
    }
}
