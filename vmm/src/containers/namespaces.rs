//! The host namespaces of the monitor and the proxies. The container's processes have other
//! namespaces, in the guest.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::process::{getegid, geteuid};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use super::error::warn_ignored;
use super::spec::Spec;
use super::sys::unshare;

/// The namespace types of `config.json`. The user namespace is last, since root loses the privilege to
/// join the others by joining it.
pub const TYPES: [&str; 7] = ["pid", "cgroup", "ipc", "uts", "network", "mount", "user"];

/// Whether this process is root in the initial user namespace.
pub fn is_real_root() -> bool {
    let uid_map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    let mapped_ids = uid_map.split_whitespace().nth(2);
    geteuid().is_root() && mapped_ids.is_none_or(|count| count == "4294967295")
}

/// Moves the calling thread into the network namespace at `path`.
pub fn join_network(path: &Path) -> io::Result<()> {
    Ok(move_into_link_name_space(File::open(path)?.as_fd(), Some(LinkNameSpaceType::Network))?)
}

/// Becomes root of a new user namespace, which lets an ordinary user mount.
fn enter_user_namespace() -> io::Result<()> {
    let uid = geteuid().as_raw();
    let gid = getegid().as_raw();
    unshare(UnshareFlags::NEWUSER)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("0 {uid} 1"))?;
    fs::write("/proc/self/gid_map", format!("0 {gid} 1"))
}

/// Fails if the container would be less isolated than `spec` asks, and warns if it will be more isolated.
pub fn check(spec: &Spec) -> Result<()> {
    for namespace in &spec.linux.namespaces {
        let kind = &*namespace.r#type;
        ensure!(TYPES.contains(&kind) || kind == "time", "there is no {kind:?} namespace");
    }
    ensure!(
        spec.has_id_mappings() || spec.namespace("user").is_none(),
        "a user namespace needs linux.uidMappings and gidMappings, since a VM can't join one"
    );
    ensure!(
        spec.linux.uid_mappings.is_empty() == spec.linux.gid_mappings.is_empty(),
        "give both linux.uidMappings and gidMappings"
    );
    if spec.is_pod_sandbox() {
        return Ok(());
    }
    for kind in ["pid", "ipc", "uts", "mount"] {
        if spec.namespace(kind).is_none_or(|namespace| namespace.path().is_some()) {
            warn_ignored(format_args!("the shared {kind} namespace"), "a VM has its own");
        }
    }
    Ok(())
}

/// Moves the monitor into the container's network namespace and a new mount namespace.
pub fn enter(spec: &Spec) -> Result<()> {
    if !geteuid().is_root() {
        enter_user_namespace()
            .context("can't make a user namespace; allow those, or run as root")?;
    }
    if let Some(namespace) = spec.namespace("network") {
        match namespace.path() {
            Some(path) => join_network(path)
                .with_context(|| format!("can't join the network namespace {}", path.display()))?,
            None => unshare(UnshareFlags::NEWNET).context("can't make a network namespace")?,
        }
    }
    unshare(UnshareFlags::NEWNS).context("can't make a mount namespace")?;
    Ok(mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
}

/// The namespaces of an init proxy that this process has yet to join, by type.
pub struct Namespaces(Vec<(&'static str, File)>);

impl Namespaces {
    pub fn of(pid: i32) -> Result<Self> {
        let mut namespaces = Vec::new();
        for kind in TYPES {
            let name = match kind {
                "network" => "net",
                "mount" => "mnt",
                same => same,
            };
            let file = File::open(format!("/proc/{pid}/ns/{name}"))
                .context("container not running: its process has ended")?;
            if file.metadata()?.ino() != fs::metadata(format!("/proc/self/ns/{name}"))?.ino() {
                namespaces.push((kind, file));
            }
        }
        Ok(Self(namespaces))
    }

    pub fn fds(&self) -> Vec<RawFd> {
        self.0.iter().map(|(_, file)| file.as_raw_fd()).collect()
    }

    fn join(&mut self, wanted: &str) -> Result<()> {
        for (kind, file) in self.0.extract_if(.., |(kind, _)| *kind == wanted) {
            move_into_link_name_space(file.as_fd(), None)
                .with_context(|| format!("can't join the container's {kind} namespace"))?;
        }
        Ok(())
    }

    /// Takes effect for this process's future children. This process can't start threads afterwards.
    pub fn join_pid_namespace(&mut self) -> Result<()> {
        // An ordinary user has the privilege for `setns` only inside the user namespace.
        if !geteuid().is_root() {
            self.join("user")?;
        }
        self.join("pid")
    }

    /// For a child that was forked after [`Self::join_pid_namespace`].
    pub fn join_remaining(&mut self) -> Result<()> {
        TYPES.into_iter().try_for_each(|kind| self.join(kind))
    }
}
