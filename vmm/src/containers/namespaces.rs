//! The namespaces of a container's processes on the host. Its commands have others, in the guest.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::process::{getegid, geteuid};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use crate::log::ignoring;
use crate::spec::Spec;
use crate::sys::unshare;

/// In an order in which root can join them.
pub const KINDS: [&str; 7] = ["pid", "cgroup", "ipc", "uts", "network", "mount", "user"];

/// Whether this process is root, and not just in a user namespace.
pub fn is_real_root() -> bool {
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    geteuid().is_root() && map.split_whitespace().nth(2).is_none_or(|count| count == "4294967295")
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

/// Refuses what would leave the container less isolated than it asks, and warns of the opposite.
pub fn check(spec: &Spec) -> Result<()> {
    for namespace in &spec.linux.namespaces {
        let kind = &*namespace.r#type;
        ensure!(KINDS.contains(&kind) || kind == "time", "there is no {kind:?} namespace");
    }
    ensure!(
        spec.has_id_mappings() || spec.namespace("user").is_none(),
        "a user namespace needs linux.uidMappings and gidMappings, since a VM can't join one"
    );
    let (uids, gids) = (&spec.linux.uid_mappings, &spec.linux.gid_mappings);
    ensure!(uids.is_empty() == gids.is_empty(), "give both linux.uidMappings and gidMappings");
    for kind in ["pid", "ipc", "uts", "mount"].into_iter().filter(|_| !spec.holds_a_pod()) {
        if spec.namespace(kind).is_none_or(|it| it.path().is_some()) {
            ignoring(format_args!("the shared {kind} namespace"), "a VM has its own");
        }
    }
    Ok(())
}

/// Moves the monitor.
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

/// Those of a proxy's namespaces that this process isn't in.
pub struct Namespaces(Vec<(&'static str, File)>);

impl Namespaces {
    pub fn of(pid: i32) -> Result<Self> {
        let mut others = Vec::new();
        for kind in KINDS {
            let name = kind.replace("network", "net").replace("mount", "mnt");
            let theirs = File::open(format!("/proc/{pid}/ns/{name}"))
                .context("container not running: its process has ended")?;
            if theirs.metadata()?.ino() != fs::metadata(format!("/proc/self/ns/{name}"))?.ino() {
                others.push((kind, theirs));
            }
        }
        Ok(Self(others))
    }

    pub fn files(&self) -> Vec<RawFd> {
        self.0.iter().map(|(_, file)| file.as_raw_fd()).collect()
    }

    fn enter(&mut self, wanted: &str) -> Result<()> {
        for (kind, file) in self.0.extract_if(.., |(kind, _)| *kind == wanted) {
            move_into_link_name_space(file.as_fd(), None)
                .with_context(|| format!("can't join the container's {kind} namespace"))?;
        }
        Ok(())
    }

    /// Has this process's children start in the PID namespace. It can start no thread afterwards.
    pub fn choose_for_children(&mut self) -> Result<()> {
        // An ordinary user has rights only in there.
        if !geteuid().is_root() {
            self.enter("user")?;
        }
        self.enter("pid")
    }

    /// Moves such a child into the rest.
    pub fn join(&mut self) -> Result<()> {
        KINDS.into_iter().try_for_each(|kind| self.enter(kind))
    }
}
