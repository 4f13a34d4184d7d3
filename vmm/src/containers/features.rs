//! The OCI "features" document.

use rustix::thread::CapabilitySet;
use serde_json::{Value, json};

use super::pod::{CPUS_ANNOTATION, MEMORY_ANNOTATION};
use super::spec::{OCI_VERSION, seccomp};
use super::{mounts, namespaces};

fn names<T>(table: &[(&'static str, T)]) -> Vec<&'static str> {
    table.iter().map(|(name, _)| *name).collect()
}

/// What the runtime supports, as the JSON that the OCI runtime specification defines.
pub fn features() -> String {
    format!("{:#}", document())
}

fn document() -> Value {
    let capabilities = CapabilitySet::all().iter_names().map(|(name, _)| format!("CAP_{name}"));
    let disabled = json!({ "enabled": false });
    json!({
        "ociVersionMin": "1.0.0",
        "ociVersionMax": OCI_VERSION,
        "hooks": ["prestart", "createRuntime", "createContainer", "poststart", "poststop"],
        "mountOptions": mounts::supported_options(),
        "linux": {
            "namespaces": namespaces::TYPES,
            "capabilities": Vec::from_iter(capabilities),
            "cgroup": { "v1": true, "v2": true, "systemd": true, "systemdUser": false, "rdma": false },
            "seccomp": {
                "enabled": true,
                "actions": names(&seccomp::ACTIONS),
                "archs": seccomp::ARCHITECTURES,
                "operators": names(&seccomp::OPERATORS),
                "knownFlags": names(&seccomp::FLAGS),
                "supportedFlags": names(&seccomp::FLAGS),
            },
            "apparmor": disabled,
            "selinux": disabled,
            "intelRdt": disabled,
            "mountExtensions": { "idmap": disabled },
        },
        "annotations": { "ringlet.version": env!("CARGO_PKG_VERSION") },
        "potentiallyUnsafeConfigAnnotations": [CPUS_ANNOTATION, MEMORY_ANNOTATION],
    })
}
