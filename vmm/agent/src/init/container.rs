//! Moves this process into a container's cgroup, namespaces and root.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use ringlet_agent::confinement::{Container, DeviceRule, Namespace, Node};
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::thread::{UnshareFlags, move_into_link_name_space};
use serde::{Deserialize, Serialize};

use crate::cgroups::{self, write_file};
use crate::error::Context;
use crate::{devices, mounts, sys, terminals};

/// What PID 1 has chosen or looked up for a new container.
#[derive(Default, Serialize, Deserialize)]
pub struct Placement {
    /// Names the cgroup and the devpts.
    pub number: u64,
    /// Each namespace to share, with a process that is in it.
    pub namespaces: Vec<(Namespace, i32)>,
    /// Each node, with its device number.
    pub nodes: Vec<(Node, u64)>,
}

fn open_namespace(pid: i32, kind: &str) -> io::Result<File> {
    File::open(format!("/proc/{pid}/ns/{kind}"))
}

fn enter_namespaces(shared: &[(Namespace, i32)]) -> io::Result<()> {
    let mut new = UnshareFlags::NEWNS | UnshareFlags::NEWCGROUP;
    for (kind, name, flag) in [
        (Namespace::Ipc, "ipc", UnshareFlags::NEWIPC),
        (Namespace::Uts, "uts", UnshareFlags::NEWUTS),
    ] {
        match shared.iter().find(|(other, _)| *other == kind) {
            Some(&(_, pid)) => move_into_link_name_space(open_namespace(pid, name)?.as_fd(), None)?,
            None => new |= flag,
        }
    }
    sys::unshare(new)
}

/// The caller must be in the container's PID namespace. The working directory `cwd` is created if missing.
pub fn create(
    container: &Container,
    Placement { number, namespaces, nodes }: &Placement,
    rules: &[DeviceRule],
    cwd: &Path,
) -> io::Result<()> {
    container.mounts.iter().try_for_each(mounts::prepare_shared_source)?;
    let cgroup = &cgroups::path_of(*number);
    cgroups::create(cgroup, &container.limits)?;
    cgroups::enter(cgroup)?;
    // If the kernel can't filter devices, fall back to `nodev` mounts, which are stricter than any rules.
    let forbid_devices = !rules.is_empty() && devices::restrict(cgroup, rules, nodes).is_err();
    enter_namespaces(namespaces).context("make namespaces")?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    if let Some(name) = &container.hostname {
        rustix::system::sethostname(name.as_bytes()).context("set the hostname")?;
    }
    for (name, value) in &container.sysctls {
        let path = if name.contains('/') { name.clone() } else { name.replace('.', "/") };
        write_file(format!("/proc/sys/{path}").as_ref(), value)?;
    }

    // Sources are paths in the guest's root, so open them before pivot_root. Targets are resolved after it.
    let terminals = terminals::path_of(*number);
    let pending = container.mounts.iter().map(|mount| mounts::prepare(mount, &terminals));
    let pending: Vec<_> = pending.collect::<io::Result<_>>()?;
    let masks = container.masked_paths.iter().map(|path| Ok((path, mounts::null_device()?)));
    let masks: Vec<_> = masks.collect::<io::Result<_>>()?;
    let root = Path::new(&container.root);
    pivot_root(root).context(format_args!("make {} the root", root.display()))?;
    if forbid_devices {
        mounts::add_flag("/".as_ref(), MountFlags::NODEV).context("forbid devices")?;
    }
    let (changes, pending): (Vec<_>, _) = pending.into_iter().partition(|mount| mount.is_change());
    for mount in pending {
        mount.finish(forbid_devices)?;
    }
    for (node, number) in nodes {
        devices::create(node, *number).context(format_args!("make {}", node.path.display()))?;
    }
    // If this fails, the later chdir reports the error.
    let _ = fs::create_dir_all(cwd);
    for (path, null_device) in masks {
        mounts::mask(path.as_ref(), null_device)?;
    }
    for path in &container.read_only_paths {
        mounts::make_read_only(path.as_ref())?;
    }
    // Last, since no part of an unbindable mount can be made read-only.
    changes.into_iter().try_for_each(|change| change.finish(forbid_devices))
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
        cgroups::enter(&cgroups::of_process(pid)?)?;
        let open = |kind| open_namespace(pid, kind);
        for namespace in ["cgroup", "ipc", "uts", "mnt"].map(open) {
            move_into_link_name_space(namespace?.as_fd(), None)?;
        }
        io::Result::Ok(())
    };
    join().context("join the container")
}
