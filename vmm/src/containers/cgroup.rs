//! The host's cgroup, in which engines count and limit what a container's VM uses.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Component, Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::log::ignoring;
use crate::namespaces;
use crate::resources::SWAP_LIMIT;
use crate::spec::Spec;

const ROOT: &str = "/sys/fs/cgroup";

fn is_version_2() -> bool {
    Path::new(ROOT).join("cgroup.controllers").exists()
}

fn set(file: &Path, value: &str) -> io::Result<()> {
    File::options().write(true).open(file)?.write_all(value.as_bytes())
}

/// Where systemd would put the unit `slice:prefix:name`. The slice `a-b.slice` is in `a.slice`.
fn unit_path(unit: &str) -> Result<PathBuf> {
    let [slice, prefix, name] = Vec::from_iter(unit.split(':'))[..] else {
        bail!("with --systemd-cgroup, write it as slice:prefix:name");
    };
    let slice = if slice.is_empty() { "system.slice" } else { slice };
    let stem = slice.strip_suffix(".slice").context("a slice's name ends in .slice")?;
    let mut path = PathBuf::new();
    if stem != "-" {
        path.extend(stem.match_indices('-').map(|(end, _)| format!("{}.slice", &stem[..end])));
        path.push(slice);
    }
    Ok(path.join(format!("{prefix}-{name}.scope")))
}

/// The root of each hierarchy. In version 1 a cpuset is left out, since a new one has no processors.
fn hierarchies() -> Result<Vec<PathBuf>> {
    if is_version_2() {
        return Ok(vec![ROOT.into()]);
    }
    let mut roots = Vec::from_iter(fs::read_dir(ROOT)?.flatten().map(|entry| entry.path()));
    roots.retain(|root| {
        !root.is_symlink()
            && root.join("cgroup.procs").exists()
            && !root.join("cpuset.cpus").exists()
    });
    ensure!(!roots.is_empty(), "no cgroups are mounted at {ROOT}");
    Ok(roots)
}

fn enter(path: &str, is_unit: bool, pid: i32, groups: &mut Vec<PathBuf>) -> Result<()> {
    let path = if is_unit { unit_path(path)? } else { path.trim_start_matches('/').into() };
    let is_plain = path.components().all(|part| matches!(part, Component::Normal(_)));
    ensure!(is_plain && path != Path::new(""), "name a cgroup below the root, without `..`");
    for root in hierarchies()? {
        let group = root.join(&path);
        fs::create_dir_all(&group)?;
        // Engines read their figures from the controllers' files.
        for parent in Vec::from_iter(path.ancestors().skip(1)).into_iter().rev() {
            for controller in ["+cpu", "+cpuset", "+hugetlb", "+io", "+memory", "+pids"] {
                let _ = set(&root.join(parent).join("cgroup.subtree_control"), controller);
            }
        }
        set(&group.join("cgroup.procs"), &pid.to_string()).inspect_err(|_| remove(&group))?;
        groups.push(group);
    }
    Ok(())
}

/// Moves the process `pid` into the container's cgroup, and sets the host's limits there. `groups` gets
/// each directory that is to be removed later, even after a failure.
pub fn place(spec: &Spec, is_unit: bool, pid: i32, groups: &mut Vec<PathBuf>) -> Result<()> {
    let (path, resources) = (&spec.linux.cgroups_path, &spec.linux.resources);
    if !path.is_empty()
        && let Err(error) = enter(path, is_unit, pid, groups)
    {
        if namespaces::is_real_root() {
            return Err(error.context(format!("can't enter linux.cgroupsPath {path:?}")));
        }
        // As with runc, an ordinary user needs a cgroup only for its limits.
        ignoring("linux.cgroupsPath", &format!("it can't be entered: {error}"));
    }
    for (mut name, mut value) in resources.for_host() {
        if name == "cpu.weight" && !resources.cpu.has_default_shares() && !is_version_2() {
            (name, value) = ("cpu.shares", resources.cpu.shares.to_string());
        }
        match groups.iter().map(|group| group.join(name)).find(|file| file.exists()) {
            Some(file) => set(&file, &value)
                .with_context(|| format!("can't set {} to {value:?}", file.display()))?,
            // Docker asks for this with every memory limit, and the guest itself has no swap.
            None if name == SWAP_LIMIT => {}
            None => bail!(
                "linux.resources needs {name} in the host's cgroup; \
                give a linux.cgroupsPath that has its controller, or leave the limit out"
            ),
        }
    }
    Ok(())
}

/// Moves the calling process into a container's `groups`.
pub fn join(groups: &[PathBuf]) -> Result<()> {
    for group in groups {
        set(&group.join("cgroup.procs"), "0")
            .with_context(|| format!("can't join the cgroup {}", group.display()))?;
    }
    Ok(())
}

/// A process that has closed its files takes a moment more to leave.
pub fn remove(group: &Path) {
    for _ in 0..500 {
        match fs::remove_dir(group) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                thread::sleep(Duration::from_millis(10))
            }
            _ => return,
        }
    }
    tracing::warn!("the cgroup {} stays, since other processes are in it", group.display());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unit_is_where_systemd_would_put_it() {
        for (unit, path) in [
            (":docker:1", "system.slice/docker-1.scope"),
            ("-.slice:libpod:1", "libpod-1.scope"),
            ("a-b-c.slice:cri:1", "a.slice/a-b.slice/a-b-c.slice/cri-1.scope"),
        ] {
            assert_eq!(unit_path(unit).unwrap(), Path::new(path));
        }
        assert!(unit_path("/a/b").is_err() && unit_path("a:b:c").is_err());
    }
}
