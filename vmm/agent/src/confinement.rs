//! What a command may be confined to. This is a part of the [protocol](crate::protocol).

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

/// How a command differs from one that runs as the guest's root.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Confinement {
    pub container: Option<Membership>,
    /// The user's id and the group's.
    pub user: (u32, u32),
    pub groups: Vec<u32>,
    pub umask: Option<u32>,
    /// Each resource's number, with its soft and hard limit.
    pub limits: Vec<(u32, u64, u64)>,
    /// The bounding, effective, permitted, inheritable and ambient sets.
    pub capabilities: Option<[u64; 5]>,
    pub no_new_privileges: bool,
}

/// A command's place in a container.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Membership {
    /// It is process 1 of a new one.
    First(Container),
    /// It joins the one with this name.
    Later(String),
    /// It is process 1 of a new one, all of whose commands are restricted.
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

/// What the guest's kernel refuses to all commands of a container.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Restrictions {
    /// The filter for their system calls.
    pub seccomp: Option<Seccomp>,
    /// The last rule that matches decides. Without any rule, every device is allowed.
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

/// Namespaces, a cgroup and a root.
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
    /// Files of its cgroup, and their values.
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
