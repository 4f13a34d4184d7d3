//! `ringlet-oci features`.

use rustix::thread::CapabilitySet;
use serde_json::{Value, json};

use crate::guest::{CPUS, MEMORY};
use crate::{mounts, namespaces, seccomp};

pub const OCI_VERSION: &str = "1.2.0";

fn names<T>(table: &[(&'static str, T)]) -> Vec<&'static str> {
    table.iter().map(|(name, _)| *name).collect()
}

pub fn describe() -> Value {
    let capabilities = CapabilitySet::all().iter_names().map(|(name, _)| format!("CAP_{name}"));
    let off = json!({ "enabled": false });
    json!({
        "ociVersionMin": "1.0.0",
        "ociVersionMax": OCI_VERSION,
        "hooks": ["prestart", "createRuntime", "createContainer", "poststart", "poststop"],
        "mountOptions": mounts::supported_options(),
        "linux": {
            "namespaces": namespaces::KINDS,
            "capabilities": Vec::from_iter(capabilities),
            "cgroup": { "v1": true, "v2": true, "systemd": true, "systemdUser": false, "rdma": false },
            "seccomp": {
                "enabled": true, "actions": names(&seccomp::ACTIONS), "archs": seccomp::ARCHITECTURES,
                "operators": names(&seccomp::OPERATORS),
                "knownFlags": names(&seccomp::FLAGS), "supportedFlags": names(&seccomp::FLAGS),
            },
            "apparmor": off, "selinux": off, "intelRdt": off,
            "mountExtensions": { "idmap": off },
        },
        "annotations": { "ringlet.version": env!("CARGO_PKG_VERSION") },
        "potentiallyUnsafeConfigAnnotations": [CPUS, MEMORY],
    })
}
