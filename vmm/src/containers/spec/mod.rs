//! The fields of a bundle's `config.json` that the runtime honours.
//!
//! These types have no other fields, which is how [`reader`] finds the settings that would be dropped.

mod devices;
mod process;
mod reader;
mod resources;
pub mod seccomp;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
pub use devices::Device;
pub use process::{ConsoleSize, Process, User};
pub use resources::{Resources, SWAP_LIMIT_FILE};
use serde::{Deserialize, Serialize};

use super::hooks::Hooks;

/// The latest version of the runtime specification that is implemented.
pub const OCI_VERSION: &str = "1.2.0";

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    oci_version: String,
    pub process: Process,
    pub root: Root,
    hostname: Option<String>,
    pub domainname: Option<String>,
    #[serde(default)]
    pub mounts: Vec<Mount>,
    #[serde(default)]
    pub hooks: Hooks,
    #[serde(default)]
    pub annotations: BTreeMap<String, String>,
    #[serde(default)]
    pub linux: Linux,
}

#[derive(Deserialize, Serialize)]
pub struct Root {
    pub path: PathBuf,
    #[serde(default)]
    pub readonly: bool,
}

#[derive(Deserialize, Serialize)]
pub struct Mount {
    pub destination: PathBuf,
    #[serde(default)]
    pub r#type: String,
    #[serde(default)]
    pub source: PathBuf,
    #[serde(default)]
    pub options: Vec<String>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Linux {
    pub namespaces: Vec<Namespace>,
    pub uid_mappings: Vec<IdMapping>,
    pub gid_mappings: Vec<IdMapping>,
    pub cgroups_path: String,
    pub devices: Vec<Device>,
    pub resources: Resources,
    pub seccomp: seccomp::Profile,
    pub sysctl: BTreeMap<String, String>,
    pub masked_paths: Vec<PathBuf>,
    readonly_paths: Vec<PathBuf>,
    pub rootfs_propagation: String,
}

#[derive(Deserialize, Serialize)]
pub struct Namespace {
    pub r#type: String,
    #[serde(default)]
    path: PathBuf,
}

#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub struct IdMapping {
    #[serde(rename = "containerID")]
    pub container_id: u32,
    #[serde(rename = "hostID")]
    pub host_id: u32,
    pub size: u32,
}

impl Spec {
    /// Reads a bundle's `config.json`, and makes the paths that are relative to the bundle absolute.
    pub fn read(bundle: &Path) -> Result<Self> {
        let mut spec: Self = reader::read(&bundle.join("config.json"), "")?;
        spec.check_version()?;
        spec.root.path = bundle.join(&spec.root.path);
        for mount in spec.mounts.iter_mut().filter(|mount| mount.is_bind()) {
            mount.source = bundle.join(&mount.source);
        }
        Ok(spec)
    }

    pub fn parse(json: &[u8]) -> Result<Self> {
        let spec: Self = reader::parse(json, "")?;
        spec.check_version()?;
        Ok(spec)
    }

    fn check_version(&self) -> Result<()> {
        let version = &self.oci_version;
        ensure!(version.starts_with("1."), "ociVersion is {version:?}, and only 1.x is supported");
        Ok(())
    }

    pub fn hostname(&self) -> Option<&str> {
        self.hostname.as_deref().filter(|name| !name.is_empty())
    }

    pub fn namespace(&self, kind: &str) -> Option<&Namespace> {
        self.linux.namespaces.iter().find(|namespace| namespace.r#type == kind)
    }

    pub fn has_id_mappings(&self) -> bool {
        !self.linux.uid_mappings.is_empty()
    }

    pub fn id_mappings(&self) -> [Vec<IdMapping>; 2] {
        [self.linux.uid_mappings.clone(), self.linux.gid_mappings.clone()]
    }

    /// The ID of the first container of this container's pod, if the engine has pods.
    pub fn sandbox_id(&self) -> Option<&str> {
        let keys = ["io.kubernetes.cri.sandbox-id", "io.kubernetes.cri-o.SandboxID"];
        let id = keys.iter().find_map(|&key| self.annotations.get(key))?;
        id.chars().all(|letter| letter.is_ascii_alphanumeric()).then_some(id)
    }

    /// `linux.readonlyPaths`, followed by `/` if the root is read-only.
    pub fn read_only_paths(&self) -> impl Iterator<Item = &Path> {
        let root = self.root.readonly.then_some(Path::new("/"));
        self.linux.readonly_paths.iter().map(PathBuf::as_path).chain(root)
    }

    /// Whether this is a pod's pause container, which only keeps the pod's namespaces alive.
    pub fn is_pod_sandbox(&self) -> bool {
        let keys = ["io.kubernetes.cri.container-type", "io.kubernetes.cri-o.ContainerType"];
        keys.iter().any(|&key| self.annotations.get(key).is_some_and(|kind| kind == "sandbox"))
    }
}

impl Mount {
    pub fn has_option(&self, wanted: &str) -> bool {
        self.options.iter().any(|option| option == wanted)
    }

    pub fn is_bind(&self) -> bool {
        self.r#type == "bind" || self.has_option("bind") || self.has_option("rbind")
    }
}

impl Namespace {
    /// The existing namespace to join, or `None` for a new namespace.
    pub fn path(&self) -> Option<&Path> {
        (self.path != Path::new("")).then_some(&self.path)
    }
}
