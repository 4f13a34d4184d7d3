//! Moves this process into a container's cgroup, namespaces and root.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use ringlet_agent::confinement::{Container, DeviceRule};
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::thread::{UnshareFlags, move_into_link_name_space};

use crate::{Doing, devices, mounts, sys};

const CGROUPS: &str = "/sys/fs/cgroup";

fn set(file: &Path, value: &str) -> io::Result<()> {
    let written = File::options().write(true).open(file);
    (written.and_then(|mut it| io::Write::write_all(&mut it, value.as_bytes())))
        .doing(format_args!("set {} to {value:?}", file.display()))
}

fn enter_new_cgroup(limits: &[(String, String)]) -> io::Result<PathBuf> {
    let root = Path::new(CGROUPS);
    if !root.join("cgroup.procs").exists() {
        // With nsdelegate, a container that mounts its cgroup can't lift its own limits.
        mount::mount("cgroup2", root, "cgroup2", MountFlags::empty(), c"nsdelegate")
            .doing("mount cgroups")?;
    }
    for controller in fs::read_to_string(root.join("cgroup.controllers"))?.split_whitespace() {
        set(&root.join("cgroup.subtree_control"), &format!("+{controller}"))?;
    }
    // That of a container which has ended is empty, and so can be removed.
    let mut candidates = (0..).map(|number| root.join(format!("container{number}")));
    let group: PathBuf =
        candidates.find(|it| fs::remove_dir(it).is_ok() || !it.exists()).expect("numbers abound");
    fs::create_dir(&group).doing("make a cgroup")?;
    limits.iter().try_for_each(|(file, value)| set(&group.join(file), value))?;
    set(&group.join("cgroup.procs"), "0").map(|()| group)
}

/// This process must be the first of a new PID namespace. The `directory` is made if need be.
pub fn create(container: &Container, rules: &[DeviceRule], directory: &Path) -> io::Result<()> {
    let cgroup = enter_new_cgroup(&container.limits)?;
    // Where the kernel can't filter devices, `nodev` denies more than any rules do.
    let forbid_devices = !rules.is_empty() && devices::restrict(&cgroup, rules).is_err();
    sys::unshare(
        UnshareFlags::NEWNS | UnshareFlags::NEWUTS | UnshareFlags::NEWIPC | UnshareFlags::NEWCGROUP,
    )
    .doing("make namespaces")?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    if let Some(name) = &container.hostname {
        rustix::system::sethostname(name.as_bytes()).doing("set the hostname")?;
    }
    for (name, value) in &container.sysctls {
        let path = if name.contains('/') { name.clone() } else { name.replace('.', "/") };
        set(format!("/proc/sys/{path}").as_ref(), value)?;
    }

    // Sources are found in the guest's root, and targets in the container's.
    let pending: Vec<_> =
        container.mounts.iter().map(mounts::prepare).collect::<io::Result<_>>()?;
    let masks = container.masked_paths.iter().map(|path| Ok((path, mounts::null_device()?)));
    let masks: Vec<_> = masks.collect::<io::Result<_>>()?;
    let root = Path::new(&container.root);
    (mounts::bind(root, root))
        .and_then(|()| std::env::set_current_dir(root))
        .and_then(|()| Ok(rustix::process::pivot_root(".", ".")?))
        .and_then(|()| Ok(mount::unmount(".", UnmountFlags::DETACH)?))
        .doing(format_args!("make {} the root", root.display()))?;
    if forbid_devices {
        mounts::add_flag("/".as_ref(), MountFlags::NODEV).doing("forbid devices")?;
    }
    pending.into_iter().try_for_each(|mount| mount.finish(forbid_devices))?;
    // If this fails, entering it does too.
    let _ = fs::create_dir_all(directory);
    masks.into_iter().try_for_each(|(path, null)| mounts::mask(path.as_ref(), null))?;
    container.read_only_paths.iter().try_for_each(|path| mounts::make_read_only(path.as_ref()))
}

/// Joins the container whose first process is `pid`, and in whose PID namespace this one is.
pub fn join(pid: i32) -> io::Result<()> {
    let join = || {
        let group = fs::read_to_string(format!("/proc/{pid}/cgroup"))?;
        let group = group.lines().find_map(|it| it.strip_prefix("0::")).unwrap_or_default();
        set(format!("{CGROUPS}{group}/cgroup.procs").as_ref(), "0")?;
        let namespaces =
            ["cgroup", "ipc", "uts", "mnt"].map(|it| File::open(format!("/proc/{pid}/ns/{it}")));
        namespaces
            .into_iter()
            .try_for_each(|it| io::Result::Ok(move_into_link_name_space(it?.as_fd(), None)?))
    };
    join().doing("join the container")
}
