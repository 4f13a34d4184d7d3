//! A command's container and privileges. These types are part of the [protocol](crate::protocol).

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

/// A command's container and privileges. The default is the guest's root user, outside any container.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Confinement {
    pub container: Option<Membership>,
    /// The user ID and the group ID.
    pub user: (u32, u32),
    pub groups: Vec<u32>,
    pub umask: Option<u32>,
    /// The rlimits: each resource's number, soft limit and hard limit.
    pub limits: Vec<(u32, u64, u64)>,
    /// The bounding, effective, permitted, inheritable and ambient sets.
    pub capabilities: Option<[u64; 5]>,
    pub no_new_privileges: bool,
}

/// The settings that [`Confinement`] can't gain, since older agents must still understand it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Additions {
    /// The command's `oom_score_adj`.
    pub oom_score_adj: Option<i32>,
    /// The namespaces that a new container takes from other containers, each with that container's name.
    pub shared_namespaces: Vec<(Namespace, String)>,
    /// More device nodes for a new container.
    pub nodes: Vec<Node>,
}

/// A kind of namespace that containers can share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Namespace {
    /// System V objects and POSIX message queues.
    Ipc,
    /// Process IDs.
    Pid,
    /// The host name.
    Uts,
}

/// A device node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Node {
    pub path: OsString,
    pub device: NodeDevice,
    pub mode: u32,
    /// The user ID and the group ID.
    pub owner: (u32, u32),
}

/// What a [`Node`] leads to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum NodeDevice {
    /// The character device with these major and minor numbers.
    Character(u32, u32),
    /// The disk with this serial, and whether the container may write to it.
    Disk(String, bool),
}

/// The mount option with which all containers that name the same source get the same file system.
pub const SHARED_SOURCE: &str = "x-ringlet.shared";

/// How a command relates to its container.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Membership {
    /// The command is PID 1 of a new container.
    First(Container),
    /// The command joins the running container with this name.
    Later(String),
    /// The command is PID 1 of a new container, whose restrictions apply to later commands too.
    FirstRestricted(Container, Restrictions),
}

impl Membership {
    /// The container that this command creates, if any.
    pub fn new_container(&self) -> Option<&Container> {
        match self {
            Self::First(container) | Self::FirstRestricted(container, _) => Some(container),
            Self::Later(_) => None,
        }
    }
}

/// Restrictions that the guest's kernel enforces on every command of a container.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Restrictions {
    /// The system call filter.
    pub seccomp: Option<Seccomp>,
    /// The device cgroup's rules. The last match decides. Without any rule, every device is allowed.
    pub devices: Vec<DeviceRule>,
}

/// The arguments of `SECCOMP_SET_MODE_FILTER`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seccomp {
    /// Each item has the bytes of a `struct sock_filter`.
    pub program: Vec<[u8; 8]>,
    /// `SECCOMP_FILTER_FLAG_*`.
    pub flags: u32,
}

/// A rule of a device cgroup. `None` matches anything.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct DeviceRule {
    pub allow: bool,
    pub is_block: Option<bool>,
    pub major: Option<u32>,
    pub minor: Option<u32>,
    /// Any of [`MKNOD`](Self::MKNOD), [`READ`](Self::READ) and [`WRITE`](Self::WRITE).
    pub access: u8,
}

/// The values are those of Linux's `BPF_DEVCG_ACC_*`.
#[allow(missing_docs)]
impl DeviceRule {
    pub const MKNOD: u8 = 1;
    pub const READ: u8 = 2;
    pub const WRITE: u8 = 4;
}

/// A container: new namespaces, a cgroup and a root file system.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Container {
    pub name: String,
    pub root: OsString,
    pub hostname: Option<String>,
    pub mounts: Vec<Mount>,
    pub read_only_paths: Vec<OsString>,
    pub masked_paths: Vec<OsString>,
    pub sysctls: Vec<(String, String)>,
    /// Cgroup files, and the values to write to them.
    pub limits: Vec<(String, String)>,
}

/// The arguments of `mount(8)`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Mount {
    pub fs_type: String,
    pub source: OsString,
    pub target: OsString,
    pub options: Vec<String>,
}
