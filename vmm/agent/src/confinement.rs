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
