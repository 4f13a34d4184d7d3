//! The monitor's namespaces on the host. The container's own are in the guest.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::process::{getegid, geteuid};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use crate::log::ignoring;
use crate::spec::Spec;

/// Whether this process is root, and not just in a user namespace.
pub fn is_real_root() -> bool {
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    geteuid().is_root() && map.split_whitespace().nth(2).is_none_or(|count| count == "4294967295")
}

#[allow(unsafe_code)]
fn unshare(namespaces: UnshareFlags) -> io::Result<()> {
    // SAFETY: the descriptor table, which is what makes this call unsafe, stays as it is.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespaces - UnshareFlags::FILES) }?)
}

/// Moves the calling thread.
pub fn join_network(path: &Path) -> io::Result<()> {
    Ok(move_into_link_name_space(File::open(path)?.as_fd(), Some(LinkNameSpaceType::Network))?)
}

/// An ordinary user may mount only as the root of a user namespace.
fn become_root() -> io::Result<()> {
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    unshare(UnshareFlags::NEWUSER)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("0 {uid} 1"))?;
    fs::write("/proc/self/gid_map", format!("0 {gid} 1"))
}

pub fn warn_of_shared(spec: &Spec) {
    for kind in ["pid", "ipc", "uts", "mount"].into_iter().filter(|_| !spec.holds_a_pod()) {
        if spec.namespace(kind).is_none_or(|it| it.path().is_some()) {
            ignoring(format_args!("the shared {kind} namespace"), "a VM has its own");
        }
    }
}

pub fn enter(spec: &Spec) -> Result<()> {
    if !geteuid().is_root() {
        become_root().context("can't make a user namespace; allow those, or run as root")?;
    }
    match spec.namespace("network").map(|it| it.path()) {
        Some(Some(path)) => join_network(path)
            .with_context(|| format!("can't join the network namespace {}", path.display()))?,
        Some(None) => unshare(UnshareFlags::NEWNET).context("can't make a network namespace")?,
        None => {}
    }
    unshare(UnshareFlags::NEWNS).context("can't make a mount namespace")?;
    Ok(mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
}
