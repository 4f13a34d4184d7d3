//! The guest's containers, by name. Each has a number too, which is never used again.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use ringlet_agent::confinement::Restrictions;
use ringlet_agent::protocol::Process;

use crate::reaper::Reaper;
use crate::{cgroups, processes, terminals};

/// How many ended containers keep their cgroups, where the host reads why they ended.
const MAX_ENDED: usize = 16;

#[derive(Clone)]
pub struct Entry {
    pub name: String,
    pub number: u64,
    pub init_pid: i32,
    pub restrictions: Restrictions,
}

/// Oldest first.
static CONTAINERS: Mutex<Vec<Entry>> = Mutex::new(Vec::new());
static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);

impl Entry {
    /// A later command may have the PID of an ended container's init process, but not its cgroup.
    fn is_running(&self, reaper: &Reaper) -> bool {
        let cgroup = cgroups::path_of(self.number);
        reaper.is_running(self.init_pid)
            && cgroups::of_process(self.init_pid).is_ok_and(|own| own.starts_with(cgroup))
    }
}

pub fn next_number() -> u64 {
    NEXT_NUMBER.fetch_add(1, Relaxed)
}

pub fn add(new: Entry, reaper: &Reaper) {
    let mut containers = CONTAINERS.lock();
    let has_ended = |entry: &Entry| !reaper.is_running(entry.init_pid);
    if containers.iter().filter(|entry| has_ended(entry)).count() >= MAX_ENDED
        && let Some(oldest) = containers.iter().position(has_ended)
    {
        let number = containers.remove(oldest).number;
        cgroups::remove(&cgroups::path_of(number));
        terminals::remove(number);
    }
    containers.push(new);
}

fn find(name: &str, is_wanted: impl Fn(&Entry) -> bool) -> io::Result<Entry> {
    let entry = CONTAINERS.lock().iter().rfind(|entry| entry.name == name).cloned();
    let missing =
        || io::Error::other(format!("no container {name:?} runs; start its first command"));
    entry.filter(is_wanted).ok_or_else(missing)
}

pub fn find_running(name: &str, reaper: &Reaper) -> io::Result<Entry> {
    find(name, |entry| entry.is_running(reaper))
}

/// The cgroup of a container that runs, or has ended not long ago.
pub fn cgroup_of(name: &str) -> io::Result<PathBuf> {
    Ok(cgroups::path_of(find(name, |_| true)?.number))
}

/// The init process comes first.
pub fn processes_of(name: &str) -> io::Result<Vec<Process>> {
    let container = find(name, |_| true)?;
    let mut list = processes::list(Some(&cgroups::path_of(container.number)));
    if let Some(init) = list.iter().position(|process| process.id as i32 == container.init_pid) {
        list[..=init].rotate_right(1);
    }
    Ok(list)
}
