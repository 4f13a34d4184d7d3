//! The host namespaces of the monitor and the proxies. The container's processes have other
//! namespaces, in the guest.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::process::{getegid, geteuid};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use super::error::warn_ignored;
use super::pod::Pod;
use super::spec::Spec;
use super::sys::{namespace_type, unshare};
use crate::{Container, Namespace};

/// The namespace types of `config.json`. The user namespace is last, since root loses the privilege to
/// join the others by joining it.
pub const TYPES: [&str; 7] = ["pid", "cgroup", "ipc", "uts", "network", "mount", "user"];
/// The flag of each of the [`TYPES`].
const FLAGS: [UnshareFlags; 7] = [
    UnshareFlags::NEWPID,
    UnshareFlags::NEWCGROUP,
    UnshareFlags::NEWIPC,
    UnshareFlags::NEWUTS,
    UnshareFlags::NEWNET,
    UnshareFlags::NEWNS,
    UnshareFlags::NEWUSER,
];

/// The namespaces that a pod's containers can share, by type.
const SHAREABLE: [(&str, Namespace); 3] =
    [("pid", Namespace::Pid), ("ipc", Namespace::Ipc), ("uts", Namespace::Uts)];

/// Which network namespace a container has.
pub enum NetworkMode {
    /// The runtime's own, whose interfaces no VM may take over.
    Host,
    New,
    Existing(PathBuf),
}

impl NetworkMode {
    pub fn of(spec: &Spec) -> Result<Self> {
        let Some(namespace) = spec.namespace("network") else { return Ok(Self::Host) };
        let Some(path) = namespace.path() else { return Ok(Self::New) };
        let wanted = path
            .metadata()
            .with_context(|| format!("can't join the network namespace {}", path.display()))?;
        // A container of a pod on the host's network names that namespace by its path.
        let is_own = wanted.ino() == fs::metadata("/proc/self/ns/net")?.ino();
        Ok(if is_own { Self::Host } else { Self::Existing(path.into()) })
    }
}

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

/// Fails if the container would be less isolated than `spec` asks.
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
    Ok(())
}

/// Fails if a namespace's path leads to anything but a namespace of its type.
pub fn check_paths(spec: &Spec) -> Result<()> {
    for (kind, flag) in TYPES.into_iter().zip(FLAGS) {
        let Some(path) = spec.namespace(kind).and_then(|namespace| namespace.path()) else {
            continue;
        };
        let check = || {
            // Opening a FIFO must not block.
            let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
            ensure!(namespace_type(file).is_ok_and(|found| found == flag), "it is something else");
            Ok(())
        };
        check().with_context(|| format!("can't join the {kind} namespace {}", path.display()))?;
    }
    Ok(())
}

/// Has the `container` share the namespaces that `spec` takes from others of its pod, and warns of the rest.
pub fn share(spec: &Spec, pod: &Pod, mut container: Container) -> Result<Container> {
    let warn = |kind| {
        let reason = "only containers that share a network, and so a VM, can share one";
        warn_ignored(format_args!("the shared {kind} namespace"), reason)
    };
    for (kind, in_guest) in SHAREABLE {
        let owner = match spec.namespace(kind).map(|namespace| namespace.path()) {
            Some(None) => continue,
            Some(Some(path)) => pod
                .namespace_owner(path)
                .with_context(|| format!("can't join the {kind} namespace {}", path.display()))?,
            None => None,
        };
        match owner {
            Some(owner) => container = container.share_namespace(in_guest, owner),
            None => warn(kind),
        }
    }
    if spec.namespace("mount").is_none_or(|namespace| namespace.path().is_some()) {
        warn_ignored("the shared mount namespace", "a container in a VM has its own");
    }
    Ok(container)
}

/// Lets later containers name the namespaces of the container `name` by those of its proxy.
pub fn offer(pod: &Pod, name: &str, proxy_pid: i32) -> io::Result<()> {
    for (kind, _) in SHAREABLE {
        pod.add_namespace(fs::metadata(format!("/proc/{proxy_pid}/ns/{kind}"))?.ino(), name)?;
    }
    Ok(())
}

/// Moves the monitor into the container's network namespace and a new mount namespace. `pod_pid` is that
/// of a pod that runs already.
pub fn enter(network: &NetworkMode, pod_pid: Option<i32>) -> Result<()> {
    match pod_pid {
        _ if geteuid().is_root() => {}
        Some(pid) => Namespaces::of(pid)?.join("user")?,
        None => enter_user_namespace()
            .context("can't make a user namespace; allow those, or run as root")?,
    }
    match network {
        NetworkMode::Host => {}
        NetworkMode::New => {
            unshare(UnshareFlags::NEWNET).context("can't make a network namespace")?
        }
        NetworkMode::Existing(path) => join_network(path)
            .with_context(|| format!("can't join the network namespace {}", path.display()))?,
    }
    unshare(UnshareFlags::NEWNS).context("can't make a mount namespace")?;
    Ok(mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
}

/// The namespaces of a proxy or a pod that this process has yet to join, by type.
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

    pub fn join(&mut self, wanted: &str) -> Result<()> {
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
