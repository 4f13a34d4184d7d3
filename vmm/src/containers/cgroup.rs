//! The container's cgroup on the host, where engines account for and limit the VM.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Component, Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::error::warn_ignored;
use super::namespaces;
use super::spec::{SWAP_LIMIT_FILE, Spec};

const MOUNT_POINT: &str = "/sys/fs/cgroup";
/// Enabled even without limits, since engines read their statistics from the controllers' files.
const CONTROLLERS: [&str; 6] = ["+cpu", "+cpuset", "+hugetlb", "+io", "+memory", "+pids"];
const REMOVE_ATTEMPTS: u32 = 500;
const REMOVE_INTERVAL: Duration = Duration::from_millis(10);

fn is_v2() -> bool {
    Path::new(MOUNT_POINT).join("cgroup.controllers").exists()
}

/// Unlike `fs::write`, this never creates the file.
fn write_file(path: &Path, value: &str) -> io::Result<()> {
    File::options().write(true).open(path)?.write_all(value.as_bytes())
}

/// The cgroup that systemd would give the unit `slice:prefix:name`. Dashes nest slices, so `a-b.slice`
/// is inside `a.slice`.
fn systemd_path(unit: &str) -> Result<PathBuf> {
    let [slice, prefix, name] = Vec::from_iter(unit.split(':'))[..] else {
        bail!("with --systemd-cgroup, write it as slice:prefix:name");
    };
    let slice = if slice.is_empty() { "system.slice" } else { slice };
    let stem = slice.strip_suffix(".slice").context("a slice's name ends in .slice")?;
    let mut path = PathBuf::new();
    if stem != "-" {
        for (dash, _) in stem.match_indices('-') {
            path.push(format!("{}.slice", &stem[..dash]));
        }
        path.push(slice);
    }
    Ok(path.join(format!("{prefix}-{name}.scope")))
}

/// The root of each hierarchy. Cgroup v1's cpuset is left out, since a new cpuset has no CPUs.
fn hierarchies() -> Result<Vec<PathBuf>> {
    if is_v2() {
        return Ok(vec![MOUNT_POINT.into()]);
    }
    let mut roots = Vec::from_iter(fs::read_dir(MOUNT_POINT)?.flatten().map(|entry| entry.path()));
    roots.retain(|root| {
        !root.is_symlink()
            && root.join("cgroup.procs").exists()
            && !root.join("cpuset.cpus").exists()
    });
    ensure!(!roots.is_empty(), "no cgroups are mounted at {MOUNT_POINT}");
    Ok(roots)
}

fn create_with(pid: i32, path: &str, is_systemd: bool, created: &mut Vec<PathBuf>) -> Result<()> {
    let path = if is_systemd { systemd_path(path)? } else { path.trim_start_matches('/').into() };
    let is_plain = path.components().all(|component| matches!(component, Component::Normal(_)));
    ensure!(is_plain && path != Path::new(""), "name a cgroup below the root, without `..`");
    let parents = Vec::from_iter(path.ancestors().skip(1));
    for root in hierarchies()? {
        let cgroup = root.join(&path);
        fs::create_dir_all(&cgroup)?;
        for parent in parents.iter().rev() {
            for controller in CONTROLLERS {
                let _ = write_file(&root.join(parent).join("cgroup.subtree_control"), controller);
            }
        }
        write_file(&cgroup.join("cgroup.procs"), &pid.to_string())
            .inspect_err(|_| remove(&cgroup))?;
        created.push(cgroup);
    }
    Ok(())
}

/// Creates the container's cgroup, moves the process `pid` into it, and sets the host's limits.
/// Even after a failure, `created` lists each directory that must be [removed](remove).
pub fn apply(spec: &Spec, is_systemd: bool, pid: i32, created: &mut Vec<PathBuf>) -> Result<()> {
    let path = &spec.linux.cgroups_path;
    if !path.is_empty()
        && let Err(error) = create_with(pid, path, is_systemd, created)
    {
        if namespaces::is_real_root() {
            return Err(error.context(format!("can't enter linux.cgroupsPath {path:?}")));
        }
        // As with runc, a rootless container needs a cgroup only if it has limits.
        warn_ignored("linux.cgroupsPath", &format!("it can't be entered: {error}"));
    }

    let resources = &spec.linux.resources;
    for (mut name, mut value) in resources.host_limits() {
        if name == "cpu.weight" && !resources.cpu.has_default_shares() && !is_v2() {
            name = "cpu.shares";
            value = resources.cpu.shares.to_string();
        }
        match created.iter().map(|cgroup| cgroup.join(name)).find(|file| file.exists()) {
            Some(file) => write_file(&file, &value)
                .with_context(|| format!("can't set {} to {value:?}", file.display()))?,
            // Docker sets a swap limit with every memory limit, and the guest itself has no swap.
            None if name == SWAP_LIMIT_FILE => {}
            None => bail!(
                "linux.resources needs {name} in the host's cgroup; \
                give a linux.cgroupsPath that has its controller, or leave the limit out"
            ),
        }
    }
    Ok(())
}

/// Moves the calling process into a container's cgroups.
pub fn join(cgroups: &[PathBuf]) -> Result<()> {
    for cgroup in cgroups {
        write_file(&cgroup.join("cgroup.procs"), "0")
            .with_context(|| format!("can't join the cgroup {}", cgroup.display()))?;
    }
    Ok(())
}

/// Retries while the cgroup is busy, since an exiting process closes its fds before it leaves its cgroup.
pub fn remove(cgroup: &Path) {
    for _ in 0..REMOVE_ATTEMPTS {
        match fs::remove_dir(cgroup) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => thread::sleep(REMOVE_INTERVAL),
            _ => return,
        }
    }
    tracing::warn!("the cgroup {} stays, since other processes are in it", cgroup.display());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unit_has_the_cgroup_that_systemd_would_give_it() {
        for (unit, path) in [
            (":docker:1", "system.slice/docker-1.scope"),
            ("-.slice:libpod:1", "libpod-1.scope"),
            ("a-b-c.slice:cri:1", "a.slice/a-b.slice/a-b-c.slice/cri-1.scope"),
        ] {
            assert_eq!(systemd_path(unit).unwrap(), Path::new(path));
        }
        assert!(systemd_path("/a/b").is_err() && systemd_path("a:b:c").is_err());
    }
}
