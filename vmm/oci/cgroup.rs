//! The host's cgroup, in which engines count what a container's VM uses. Its limits are the guest's task.

use std::path::{Component, Path, PathBuf};
use std::time::Duration;
use std::{fs, io, thread};

use crate::guest::Host;
use crate::log::ignoring;
use crate::spec::Spec;

const ROOT: &str = "/sys/fs/cgroup";

fn enter(path: &str, host: &Host, pid: i32) -> io::Result<PathBuf> {
    if host.systemd_cgroup {
        return Err(io::Error::other("it would take systemd"));
    } else if !Path::new(ROOT).join("cgroup.controllers").exists() {
        return Err(io::Error::other("it takes cgroups of version 2"));
    } else if Path::new(path).components().any(|it| it == Component::ParentDir) {
        return Err(io::Error::other("it has `..`"));
    }
    let group = Path::new(ROOT).join(path.trim_start_matches('/'));
    fs::create_dir_all(&group)?;
    // Engines read their figures from the controllers' files.
    for parent in group
        .ancestors()
        .skip(1)
        .take_while(|it| it.starts_with(ROOT))
        .collect::<Vec<_>>()
        .iter()
        .rev()
    {
        for controller in ["+cpu", "+io", "+memory", "+pids"] {
            let _ = fs::write(parent.join("cgroup.subtree_control"), controller);
        }
    }
    fs::write(group.join("cgroup.procs"), pid.to_string()).inspect_err(|_| remove(&group))?;
    Ok(group)
}

/// Moves the process `pid` into the container's cgroup, and returns that.
pub fn place(spec: &Spec, host: &Host, pid: i32) -> Option<PathBuf> {
    let (path, shares) = (&spec.linux.cgroups_path, spec.linux.resources.cpu.shares);
    let warn =
        |error: &io::Error| ignoring("linux.cgroupsPath", &format!("it can't be entered: {error}"));
    let group = (!path.is_empty()).then(|| enter(path, host, pid).inspect_err(warn).ok()).flatten();
    // The default of 1,024 shares is the default weight of 100.
    let weight = (shares.saturating_mul(100) / 1024).clamp(1, 10_000).to_string();
    let set_weight = |group: &PathBuf| fs::write(group.join("cpu.weight"), weight).is_ok();
    if !matches!(shares, 0 | 1024) && !group.as_ref().is_some_and(set_weight) {
        ignoring("linux.resources.cpu.shares", "the VM has no cgroup with that controller");
    }
    group
}

/// A monitor that has closed its socket takes a moment more to leave.
pub fn remove(group: &Path) {
    for _ in 0..500 {
        match fs::remove_dir(group) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                thread::sleep(Duration::from_millis(10))
            }
            _ => return,
        }
    }
    tracing::warn!("the cgroup {} stays, since other processes are in it", group.display());
}
