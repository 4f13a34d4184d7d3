//! What the runtime reports about a container.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

/// A container's state, as the OCI runtime specification defines it. Hooks get it as JSON.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct State {
    /// The annotations of `config.json`.
    pub annotations: BTreeMap<String, String>,
    /// The bundle's absolute path.
    pub bundle: String,
    /// The container's ID.
    pub id: String,
    /// The version of the specification.
    pub oci_version: &'static str,
    /// The host PID of the init process's proxy, or 0 if there is no proxy.
    pub pid: i32,
    /// Where the container is in its lifecycle.
    pub status: Status,
}

/// A name that no other container or pod has, or has had.
pub(super) fn unique_name() -> std::io::Result<String> {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(format!("{:016x}", u64::from_ne_bytes(bytes)))
}

/// A step in a container's lifecycle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Status {
    /// `create` has not returned yet.
    #[default]
    Creating,
    /// The container is ready for `start`.
    Created,
    /// The init process runs.
    Running,
    /// The container's processes are frozen.
    Paused,
    /// The init process has exited.
    Stopped,
}

impl fmt::Display for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A container's process, as the guest reports it.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct GuestProcess {
    /// The PID in the guest's root PID namespace.
    pub pid: u32,
    /// The user ID.
    pub uid: u32,
    /// The beginning of the command line, without control characters.
    pub command: String,
}
