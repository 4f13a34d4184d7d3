//! Moves this process into a container's cgroup, namespaces and root.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use ringlet_agent::confinement::{Container, DeviceRule};
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::thread::{UnshareFlags, move_into_link_name_space};

use crate::error::Context;
use crate::{devices, mounts, sys};

const CGROUP_ROOT: &str = "/sys/fs/cgroup";

/// Unlike `fs::write`, this never creates the file.
fn write_file(file: &Path, value: &str) -> io::Result<()> {
    let write = || File::options().write(true).open(file)?.write_all(value.as_bytes());
    write().context(format_args!("set {} to {value:?}", file.display()))
}

fn enter_new_cgroup(limits: &[(String, String)]) -> io::Result<PathBuf> {
    let root = Path::new(CGROUP_ROOT);
    let controllers = fs::read_to_string(root.join("cgroup.controllers"));
    for controller in
        controllers.context("use cgroups, which the kernel may lack")?.split_whitespace()
    {
        write_file(&root.join("cgroup.subtree_control"), &format!("+{controller}"))?;
    }
    // Reuse the name of a container that has exited. Its cgroup is empty, and so can be removed.
    let mut candidates = (0..).map(|number| root.join(format!("container{number}")));
    let is_free = |path: &PathBuf| fs::remove_dir(path).is_ok() || !path.exists();
    let cgroup = candidates.find(is_free).expect("the candidates are endless");
    fs::create_dir(&cgroup).context("make a cgroup")?;
    for (file, value) in limits {
        write_file(&cgroup.join(file), value)?;
    }
    write_file(&cgroup.join("cgroup.procs"), "0")?;
    Ok(cgroup)
}

/// The caller must be PID 1 of a new PID namespace. The working directory `cwd` is created if missing.
pub fn create(container: &Container, rules: &[DeviceRule], cwd: &Path) -> io::Result<()> {
    let cgroup = enter_new_cgroup(&container.limits)?;
    // If the kernel can't filter devices, fall back to `nodev` mounts, which are stricter than any rules.
    let forbid_devices = !rules.is_empty() && devices::restrict(&cgroup, rules).is_err();
    sys::unshare(
        UnshareFlags::NEWNS | UnshareFlags::NEWUTS | UnshareFlags::NEWIPC | UnshareFlags::NEWCGROUP,
    )
    .context("make namespaces")?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    if let Some(name) = &container.hostname {
        rustix::system::sethostname(name.as_bytes()).context("set the hostname")?;
    }
    for (name, value) in &container.sysctls {
        let path = if name.contains('/') { name.clone() } else { name.replace('.', "/") };
        write_file(format!("/proc/sys/{path}").as_ref(), value)?;
    }

    // Sources are paths in the guest's root, so open them before pivot_root. Targets are resolved after it.
    let pending: Vec<_> =
        container.mounts.iter().map(mounts::prepare).collect::<io::Result<_>>()?;
    let masks = container.masked_paths.iter().map(|path| Ok((path, mounts::null_device()?)));
    let masks: Vec<_> = masks.collect::<io::Result<_>>()?;
    let root = Path::new(&container.root);
    pivot_root(root).context(format_args!("make {} the root", root.display()))?;
    if forbid_devices {
        mounts::add_flag("/".as_ref(), MountFlags::NODEV).context("forbid devices")?;
    }
    for mount in pending {
        mount.finish(forbid_devices)?;
    }
    // If this fails, the later chdir reports the error.
    let _ = fs::create_dir_all(cwd);
    for (path, null_device) in masks {
        mounts::mask(path.as_ref(), null_device)?;
    }
    for path in &container.read_only_paths {
        mounts::make_read_only(path.as_ref())?;
    }
    Ok(())
}

fn pivot_root(root: &Path) -> io::Result<()> {
    mounts::bind(root, root)?;
    std::env::set_current_dir(root)?;
    rustix::process::pivot_root(".", ".")?;
    Ok(mount::unmount(".", UnmountFlags::DETACH)?)
}

/// Joins the container whose init process is `pid`. The caller must be in its PID namespace already.
pub fn join(pid: i32) -> io::Result<()> {
    let join = || {
        let cgroup = fs::read_to_string(format!("/proc/{pid}/cgroup"))?;
        let cgroup = cgroup.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or_default();
        write_file(format!("{CGROUP_ROOT}{cgroup}/cgroup.procs").as_ref(), "0")?;
        let open = |kind| File::open(format!("/proc/{pid}/ns/{kind}"));
        for namespace in ["cgroup", "ipc", "uts", "mnt"].map(open) {
            move_into_link_name_space(namespace?.as_fd(), None)?;
        }
        io::Result::Ok(())
    };
    join().context("join the container")
}
