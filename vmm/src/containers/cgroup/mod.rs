//! The container's cgroup on the host, where engines account for and limit the VM.

mod systemd;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Component, Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::error::warn_ignored;
use super::namespaces;
use super::pod::Pod;
use super::spec::{Resources, SWAP_LIMIT_FILE, Spec};
use systemd::Scope;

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

/// The directory of each cgroup that a process is in.
fn cgroups_of(pid: i32) -> Result<Vec<PathBuf>> {
    let mut directories = Vec::new();
    for line in fs::read_to_string(format!("/proc/{pid}/cgroup"))?.lines() {
        if let [_, controllers, path] = Vec::from_iter(line.splitn(3, ':'))[..] {
            let hierarchy = controllers.trim_start_matches("name=");
            directories.push(PathBuf::from(format!("{MOUNT_POINT}/{hierarchy}{path}")));
        }
    }
    directories.retain(|directory| directory.join("cgroup.procs").exists());
    Ok(directories)
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Cgroup {
    /// One for each hierarchy.
    #[serde(rename = "cgroups")]
    directories: Vec<PathBuf>,
    /// Set if systemd has made the cgroup.
    scope: Option<Scope>,
    /// Whether the cgroup is another container's.
    is_borrowed: bool,
}

impl Cgroup {
    /// Creates the container's cgroup, and moves the process `pid` into it. Even after a failure, there may
    /// be something to [remove](Self::remove).
    pub fn create(&mut self, spec: &Spec, is_systemd: bool, pid: i32) -> Result<()> {
        let path = &spec.linux.cgroups_path;
        if !path.is_empty()
            && let Err(error) = self.create_at(path, is_systemd, pid)
        {
            if namespaces::is_real_root() {
                return Err(error.context(format!("can't enter linux.cgroupsPath {path:?}")));
            }
            // As with runc, a rootless container needs a cgroup only if it has limits.
            warn_ignored("linux.cgroupsPath", &format!("it can't be entered: {error}"));
        }
        Ok(())
    }

    fn create_at(&mut self, path: &str, is_systemd: bool, pid: i32) -> Result<()> {
        let mut path = PathBuf::from(path.trim_start_matches('/'));
        if is_systemd {
            let scope = Scope::parse(&path.to_string_lossy())?;
            path = scope.path();
            if is_v2() && systemd::is_running() {
                scope.start(pid)?;
                let scope = self.scope.insert(scope);
                self.directories = vec![scope.wait_for(|| cgroups_of(pid))?];
                return Ok(());
            }
        }
        let is_plain = path.components().all(|component| matches!(component, Component::Normal(_)));
        ensure!(is_plain && path != Path::new(""), "name a cgroup below the root, without `..`");
        let parents = Vec::from_iter(path.ancestors().skip(1));
        for root in hierarchies()? {
            let cgroup = root.join(&path);
            fs::create_dir_all(&cgroup)?;
            for parent in parents.iter().rev() {
                for controller in CONTROLLERS {
                    let _ =
                        write_file(&root.join(parent).join("cgroup.subtree_control"), controller);
                }
            }
            write_file(&cgroup.join("cgroup.procs"), &pid.to_string())
                .inspect_err(|_| remove_directory(&cgroup))?;
            self.directories.push(cgroup);
        }
        Ok(())
    }

    /// Takes the cgroup of the process `owner`, and moves the process `pid` into it.
    pub fn borrow_from(&mut self, owner: i32, pid: i32) -> Result<()> {
        self.is_borrowed = true;
        self.directories = cgroups_of(owner)?;
        self.add_process(pid)
    }

    /// The cgroup that has this one in it, with cgroup v2.
    pub fn parent(&self) -> Option<&Path> {
        self.directories.first().filter(|_| is_v2())?.parent()
    }

    /// Sets the limits that the host enforces.
    pub fn set_limits(&self, resources: &Resources) -> Result<()> {
        self.write_limits(resources, resources.host_limits())
    }

    /// Like [`set_limits`](Self::set_limits), but also returns to the default CPU shares.
    pub fn update_limits(&self, resources: &Resources) -> Result<()> {
        let mut limits = resources.host_limits();
        let is_reset = resources.cpu.shares != 0 && resources.cpu.has_default_shares();
        if is_reset && !self.directories.is_empty() {
            limits.push(("cpu.weight", resources.cpu.weight().to_string()));
        }
        self.write_limits(resources, limits)
    }

    fn write_limits(&self, resources: &Resources, limits: Vec<(&str, String)>) -> Result<()> {
        if let Some(scope) = &self.scope {
            scope.set_limits(&limits)?;
        }
        for (mut name, mut value) in limits {
            if name == "cpu.weight" && resources.cpu.shares != 0 && !is_v2() {
                name = "cpu.shares";
                value = resources.cpu.shares.to_string();
            }
            match self.directories.iter().map(|cgroup| cgroup.join(name)).find(|file| file.exists())
            {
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

    /// Moves a process into the cgroup. 0 stands for the caller.
    pub fn add_process(&self, pid: i32) -> Result<()> {
        for cgroup in &self.directories {
            write_file(&cgroup.join("cgroup.procs"), &pid.to_string())
                .with_context(|| format!("can't join the cgroup {}", cgroup.display()))?;
        }
        Ok(())
    }

    fn processes(&self) -> Vec<i32> {
        let read = |cgroup: &PathBuf| fs::read_to_string(cgroup.join("cgroup.procs")).ok();
        let list = self.directories.first().and_then(read).unwrap_or_default();
        list.lines().filter_map(|pid| pid.parse().ok()).collect()
    }

    /// Moves the pod's processes, which outlive this container, to the cgroup of another.
    pub fn move_processes(&self, heir: &Self) -> Result<()> {
        if self.is_borrowed {
            return Ok(());
        }
        for pid in self.processes() {
            // A process may have exited since it was listed.
            heir.add_process(pid).or_else(|error| match self.processes().contains(&pid) {
                true => Err(error),
                false => Ok(()),
            })?;
        }
        Ok(())
    }

    /// Engines learn of an OOM kill only from the cgroup on the host. So once the guest's OOM killer has
    /// ended the container, this has the host's kill the proxy and the monitor, which gives the same status.
    pub fn show_oom_kill(&self, pod: &Pod) {
        let has_vm = pod.pid().is_ok_and(|pid| self.processes().contains(&pid));
        if let [cgroup] = &self.directories[..]
            && !self.is_borrowed
            && !(has_vm && pod.open_process().is_some())
        {
            // These fail without the memory controller. The second is for processes that can't be killed.
            let _ = write_file(&cgroup.join("memory.max"), "0");
            let _ = write_file(&cgroup.join("memory.max"), "max");
        }
    }

    pub fn remove(&self) {
        if self.is_borrowed {
            return;
        }
        match &self.scope {
            Some(scope) => scope.stop(),
            None => self.directories.iter().for_each(|cgroup| remove_directory(cgroup)),
        }
    }
}

/// Retries while the cgroup is busy, since an exiting process closes its fds before it leaves its cgroup.
fn remove_directory(cgroup: &Path) {
    for _ in 0..REMOVE_ATTEMPTS {
        match fs::remove_dir(cgroup) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => thread::sleep(REMOVE_INTERVAL),
            _ => return,
        }
    }
    tracing::warn!("the cgroup {} stays, since other processes are in it", cgroup.display());
}
