//! The cgroups of containers.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags, poll};

use crate::error::Context;

const ROOT: &str = "/sys/fs/cgroup";

/// Unlike `fs::write`, this never creates the file.
pub fn write_file(file: &Path, value: &str) -> io::Result<()> {
    let write = || File::options().write(true).open(file)?.write_all(value.as_bytes());
    write().context(format_args!("set {} to {value:?}", file.display()))
}

/// The cgroup of the container with this number.
pub fn path_of(number: u64) -> PathBuf {
    format!("{ROOT}/container{number}").into()
}

/// The cgroup that a process is in.
pub fn of_process(pid: impl std::fmt::Display) -> io::Result<PathBuf> {
    let lines = fs::read_to_string(format!("/proc/{pid}/cgroup"))?;
    let cgroup = lines.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or_default();
    Ok(format!("{ROOT}{cgroup}").into())
}

pub fn enter(cgroup: &Path) -> io::Result<()> {
    write_file(&cgroup.join("cgroup.procs"), "0")
}

pub fn create(cgroup: &Path, limits: &[(String, String)]) -> io::Result<()> {
    let root = Path::new(ROOT);
    let controllers = fs::read_to_string(root.join("cgroup.controllers"));
    let controllers = controllers.context("use cgroups, which the kernel may lack")?;
    let all: String = controllers.split_whitespace().map(|name| format!("+{name} ")).collect();
    write_file(&root.join("cgroup.subtree_control"), &all)?;
    fs::create_dir(cgroup).context("make a cgroup")?;
    limits.iter().try_for_each(|(file, value)| write_file(&cgroup.join(file), value))
}

/// Removes an empty cgroup, with the cgroups that its container has made in it.
pub fn remove(cgroup: &Path) {
    for entry in fs::read_dir(cgroup).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            remove(&entry.path());
        }
    }
    let _ = fs::remove_dir(cgroup);
}

/// Kills every process of the cgroup, and waits until they have gone.
pub fn kill(cgroup: &Path) -> io::Result<()> {
    write_file(&cgroup.join("cgroup.kill"), "1")?;
    watch(cgroup, "cgroup.events", &mut |_| Ok(()))
}

/// Reports the text of the file `name`, now and after each change, until the cgroup has no process.
pub fn watch(
    cgroup: &Path,
    name: &str,
    report: &mut dyn FnMut(String) -> io::Result<()>,
) -> io::Result<()> {
    // A read also tells Linux that the changes so far have been seen.
    let read = |mut file: &File| {
        let mut text = String::new();
        file.rewind().and_then(|()| file.read_to_string(&mut text)).map(|_| text)
    };
    let events = File::open(cgroup.join("cgroup.events"))?;
    let file = File::open(cgroup.join(name))?;
    loop {
        let is_empty = read(&events)?.contains("populated 0");
        report(read(&file)?)?;
        if is_empty {
            return Ok(());
        }
        let mut fds = [&events, &file].map(|file| PollFd::new(file, PollFlags::PRI));
        rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
    }
}
