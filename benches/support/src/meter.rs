//! What a piece of work costs the host.

use std::fs;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use crate::files::shell;

/// The result of [`Meter::measure`].
pub struct Cost {
    /// The elapsed time.
    pub time: Duration,
    /// The CPU time of the VMM with its guest, of any daemon, and of this program.
    pub cpu: Duration,
    /// VM exits, of all guests on the host.
    pub exits: u64,
    /// Interrupts that KVM injected. It doesn't count them on Arm.
    pub interrupts: Option<u64>,
}

/// Measures this process and some others.
pub struct Meter {
    other_pids: Vec<u32>,
}

/// The counters that are read from files, outside the timed interval.
struct Counters {
    others_cpu: Duration,
    exits: u64,
    interrupts: Option<u64>,
}

fn kvm_counter(name: &str) -> u64 {
    fs::read_to_string(format!("/sys/kernel/debug/kvm/{name}")).unwrap().trim().parse().unwrap()
}

/// The host's free memory, which reflects all that a guest costs, including a memfd, page tables
/// and the page cache. `MemFree` would miss the pages on the per-CPU free lists.
pub fn free_mib() -> f64 {
    let zones = fs::read_to_string("/proc/zoneinfo").unwrap();
    let counts = zones.lines().map(str::trim).filter_map(|line| {
        line.strip_prefix("pages free").or(line.strip_prefix("count:"))?.trim().parse::<f64>().ok()
    });
    counts.sum::<f64>() * rustix::param::page_size() as f64 / f64::from(1 << 20)
}

fn cpu_time_of(pid: u32) -> Duration {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let mut total = Duration::ZERO;
    for thread in threads {
        // The thread may have ended meanwhile.
        if let Ok(stats) = fs::read_to_string(thread.path().join("schedstat")) {
            total += Duration::from_nanos(stats.split(' ').next().unwrap().parse().unwrap());
        }
    }
    total
}

impl Meter {
    /// Mounts debugfs if necessary, for KVM's counters.
    pub fn new(other_pids: Vec<u32>) -> Self {
        shell("[ -e /sys/kernel/debug/kvm ] || mount -t debugfs none /sys/kernel/debug");
        Self { other_pids }
    }

    fn read_counters(&self) -> Counters {
        Counters {
            others_cpu: self.other_pids.iter().copied().map(cpu_time_of).sum(),
            exits: kvm_counter("exits"),
            interrupts: cfg!(target_arch = "x86_64").then(|| kvm_counter("irq_injections")),
        }
    }

    /// Runs `work`, and returns what it cost.
    pub fn measure(&self, work: impl FnOnce()) -> Cost {
        let own_cpu = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
        let before = self.read_counters();
        let own_cpu_before = own_cpu();
        let start = Instant::now();
        work();
        let time = start.elapsed();
        let own_cpu = own_cpu() - own_cpu_before;
        let after = self.read_counters();
        Cost {
            time,
            cpu: own_cpu + after.others_cpu.saturating_sub(before.others_cpu),
            exits: after.exits - before.exits,
            interrupts: after
                .interrupts
                .zip(before.interrupts)
                .map(|(after, before)| after - before),
        }
    }
}
