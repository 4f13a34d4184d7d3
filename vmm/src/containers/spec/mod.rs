//! The part of a bundle's `config.json` that is honoured.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::hooks::Hooks;
use crate::process::Process;
use crate::resources::Resources;
use crate::seccomp::Profile;

const MAX_LEN: u64 = 16 << 20;
/// A field that ringlet-oci lacks restricts the container if its path begins or ends like these.
const RESTRICTIONS: [&str; 10] = [
    "hooks.startContainer",
    "linux.intelRdt",
    "linux.memoryPolicy",
    "linux.resources.",
    "linux.seccomp.",
    "process.execCPUAffinity",
    "process.ioPriority",
    "process.scheduler",
    "].gidMappings",
    "].uidMappings",
];
/// The exceptions, which ask nothing that a VM doesn't do, or only give the container more.
const HARMLESS: [&str; 6] = [
    "linux.resources.memory.checkBeforeUpdate",
    "linux.resources.memory.disableOOMKiller",
    "linux.resources.memory.swappiness",
    "linux.resources.memory.useHierarchy",
    "linux.seccomp.listenerMetadata",
    "linux.seccomp.listenerPath",
];

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    pub oci_version: String,
    pub process: Process,
    pub root: Root,
    pub hostname: Option<String>,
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
    pub uid_mappings: Vec<IdRange>,
    pub gid_mappings: Vec<IdRange>,
    pub cgroups_path: String,
    pub resources: Resources,
    pub seccomp: Profile,
    pub sysctl: BTreeMap<String, String>,
    pub masked_paths: Vec<PathBuf>,
    pub readonly_paths: Vec<PathBuf>,
    pub rootfs_propagation: String,
}

#[derive(Deserialize, Serialize)]
pub struct Namespace {
    pub r#type: String,
    #[serde(default)]
    path: PathBuf,
}

#[derive(Deserialize, Serialize)]
pub struct IdRange {
    #[serde(rename = "containerID")]
    pub container: u32,
    #[serde(rename = "hostID")]
    pub host: u32,
    pub size: u32,
}

impl Spec {
    /// Its paths are made absolute.
    pub fn read(bundle: &Path) -> Result<Self> {
        let mut spec: Self = read(&bundle.join("config.json"), "")?;
        let version = &spec.oci_version;
        ensure!(version.starts_with("1."), "ociVersion is {version:?}, and only 1.x is supported");
        spec.root.path = bundle.join(&spec.root.path);
        for mount in spec.mounts.iter_mut().filter(|it| it.is_bind()) {
            mount.source = bundle.join(&mount.source);
        }
        Ok(spec)
    }

    pub fn namespace(&self, kind: &str) -> Option<&Namespace> {
        self.linux.namespaces.iter().find(|it| it.r#type == kind)
    }

    pub fn has_id_mappings(&self) -> bool {
        !self.linux.uid_mappings.is_empty()
    }

    /// Whether its only task is to keep a Kubernetes pod's namespaces.
    pub fn holds_a_pod(&self) -> bool {
        let keys = ["io.kubernetes.cri.container-type", "io.kubernetes.cri-o.ContainerType"];
        keys.iter().any(|&key| self.annotations.get(key).is_some_and(|it| it == "sandbox"))
    }
}

impl Mount {
    pub fn has(&self, option: &str) -> bool {
        self.options.iter().any(|it| it == option)
    }

    pub fn is_bind(&self) -> bool {
        self.r#type == "bind" || self.has("bind") || self.has("rbind")
    }
}

impl Namespace {
    /// Where it is, unless it is to be a new one.
    pub fn path(&self) -> Option<&Path> {
        Some(&*self.path).filter(|it| *it != "")
    }
}

fn restricts(field: &str) -> bool {
    let is_like = |part: &&str| field.starts_with(part) || field.ends_with(part);
    RESTRICTIONS.iter().any(is_like) && !HARMLESS.contains(&field)
}

/// Reads a file that has the part of `config.json` at `prefix`. A field that asks for
/// something and has no place in `T` is refused if it restricts, and otherwise gets a warning.
pub fn read<T: DeserializeOwned + Serialize>(path: &Path, prefix: &str) -> Result<T> {
    let read = || {
        let mut text = String::new();
        File::open(path)?.take(MAX_LEN + 1).read_to_string(&mut text)?;
        ensure!(text.len() as u64 <= MAX_LEN, "it has more than 16 MiB");
        let mut given = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
        drop_nulls(&mut given);
        let value = T::deserialize(&given)?;
        let mut lost = Vec::new();
        find_lost(&given, &serde_json::to_value(&value)?, prefix, &mut lost);
        let refused = Vec::from_iter(lost.extract_if(.., |field| restricts(field))).join(", ");
        ensure!(
            refused.is_empty(),
            "ringlet-oci can't enforce {refused}; leave that out, or use another runtime"
        );
        if !lost.is_empty() {
            crate::log::ignoring(lost.join(", "), "ringlet-oci has no such feature");
        }
        Ok(value)
    };
    read().with_context(|| format!("can't use {}", path.display()))
}

/// Engines in Go write an empty list so.
fn drop_nulls(value: &mut Value) {
    if let Value::Object(fields) = value {
        fields.retain(|_, it| !it.is_null());
        fields.values_mut().for_each(drop_nulls);
    }
    value.as_array_mut().into_iter().flatten().for_each(drop_nulls);
}

fn is_blank(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields.values().all(is_blank),
        Value::Array(items) => items.is_empty(),
        _ => *value == false || *value == "" || *value == 0 || *value == -1,
    }
}

fn find_lost(given: &Value, kept: &Value, path: &str, lost: &mut Vec<String>) {
    for (name, value) in given.as_object().into_iter().flatten().filter(|it| !is_blank(it.1)) {
        let path = if path.is_empty() { name.clone() } else { format!("{path}.{name}") };
        match kept.get(name) {
            Some(kept) => find_lost(value, kept, &path, lost),
            None => lost.push(path),
        }
    }
    for (index, item) in given.as_array().into_iter().flatten().enumerate() {
        find_lost(item, &kept[index], &format!("{path}[{index}]"), lost);
    }
}
