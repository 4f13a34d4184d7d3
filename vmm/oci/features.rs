//! `ringlet-oci features`.

use rustix::thread::CapabilitySet;
use serde_json::{Value, json};

use crate::guest::{CPUS, MEMORY};

pub const OCI_VERSION: &str = "1.2.0";

const MOUNT_OPTIONS: &str = "async atime bind defaults dev diratime exec lazytime noatime nodev nodiratime \
    noexec nolazytime norelatime nostrictatime nosuid nosymfollow private rbind relatime ro rprivate \
    rro rw strictatime suid symfollow sync tmpcopyup";

pub fn describe() -> Value {
    let capabilities = CapabilitySet::all().iter_names().map(|(name, _)| format!("CAP_{name}"));
    let off = json!({ "enabled": false });
    json!({
        "ociVersionMin": "1.0.0",
        "ociVersionMax": OCI_VERSION,
        "hooks": ["prestart", "createRuntime", "createContainer", "poststart", "poststop"],
        "mountOptions": Vec::from_iter(MOUNT_OPTIONS.split(' ')),
        "linux": {
            "namespaces": ["cgroup", "ipc", "mount", "network", "pid", "user", "uts"],
            "capabilities": Vec::from_iter(capabilities),
            "cgroup": { "v1": false, "v2": true, "systemd": false, "systemdUser": false, "rdma": false },
            "seccomp": off, "apparmor": off, "selinux": off, "intelRdt": off,
            "mountExtensions": { "idmap": off },
        },
        "annotations": { "ringlet.version": env!("CARGO_PKG_VERSION") },
        "potentiallyUnsafeConfigAnnotations": [CPUS, MEMORY],
    })
}
