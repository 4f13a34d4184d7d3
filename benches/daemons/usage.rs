//! What a process and its children have used, according to `/proc`.

use std::fs;
use std::time::Duration;

#[derive(Default)]
pub struct Usage {
    pub cpu: Duration,
    /// The context switches of all threads.
    pub switches: u64,
    pub resident_kib: u64,
}

fn field(status: &str, name: &str) -> u64 {
    let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

impl Usage {
    pub fn of(pid: u32) -> Self {
        let mut usage = Self::default();
        usage.add(&pid.to_string());
        usage
    }

    fn add(&mut self, pid: &str) {
        let read = |name| fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap();
        self.resident_kib += field(&read("status"), "VmRSS:");

        for thread in fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten() {
            // A thread of a pool may end at any time.
            let read = |name| fs::read_to_string(thread.path().join(name));
            let [Ok(status), Ok(children), Ok(times)] =
                ["status", "children", "schedstat"].map(read)
            else {
                continue;
            };
            self.cpu += Duration::from_nanos(field(&times, ""));
            self.switches += field(&status, "voluntary_ctxt_switches:")
                + field(&status, "nonvoluntary_ctxt_switches:");
            for child in children.split_whitespace() {
                self.add(child);
            }
        }
    }
}
