//! The guest's containers, by name.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use ringlet_agent::confinement::Restrictions;

use crate::cgroups;
use crate::reaper::Reaper;

/// How many ended containers keep their cgroups, where the host reads why they ended.
const MAX_ENDED: usize = 16;

struct Entry {
    name: String,
    init_pid: i32,
    restrictions: Restrictions,
    cgroup: PathBuf,
}

/// Oldest first.
static CONTAINERS: Mutex<Vec<Entry>> = Mutex::new(Vec::new());
static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);

impl Entry {
    /// A later command may have the PID of an ended container's init process, but not its cgroup.
    fn is_running(&self, reaper: &Reaper) -> bool {
        reaper.is_running(self.init_pid)
            && cgroups::of_process(self.init_pid).is_ok_and(|own| own.starts_with(&self.cgroup))
    }
}

pub fn next_cgroup() -> PathBuf {
    cgroups::path_of(NEXT_NUMBER.fetch_add(1, Relaxed))
}

pub fn add(name: &str, init_pid: i32, restrictions: &Restrictions, cgroup: &Path, reaper: &Reaper) {
    let mut containers = CONTAINERS.lock();
    let has_ended = |entry: &Entry| !reaper.is_running(entry.init_pid);
    if containers.iter().filter(|entry| has_ended(entry)).count() >= MAX_ENDED
        && let Some(oldest) = containers.iter().position(has_ended)
    {
        cgroups::remove(&containers.remove(oldest).cgroup);
    }
    let restrictions = restrictions.clone();
    containers.push(Entry { name: name.into(), init_pid, restrictions, cgroup: cgroup.into() });
}

fn missing(name: &str) -> io::Error {
    io::Error::other(format!("no container {name:?} runs; start its first command"))
}

/// Returns the PID of the init process, and the restrictions.
pub fn find_running(name: &str, reaper: &Reaper) -> io::Result<(i32, Restrictions)> {
    let containers = CONTAINERS.lock();
    let entry = containers.iter().rfind(|entry| entry.name == name);
    let entry = entry.filter(|entry| entry.is_running(reaper)).ok_or_else(|| missing(name))?;
    Ok((entry.init_pid, entry.restrictions.clone()))
}

/// The cgroup of a container that runs, or has ended not long ago.
pub fn cgroup_of(name: &str) -> io::Result<PathBuf> {
    let containers = CONTAINERS.lock();
    let entry = containers.iter().rfind(|entry| entry.name == name).ok_or_else(|| missing(name))?;
    Ok(entry.cgroup.clone())
}
