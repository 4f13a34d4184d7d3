//! Puts a container's staged mounts into the shares of its pod, and takes them out again.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::mount::{UnmountFlags, unmount};

use super::fd;
use super::layout::{READ_ONLY, WRITABLE, guest_path};
use super::staging::{GuestMount, GuestSource};
use super::volumes::Volume;
use crate::Container;
use crate::containers::namespaces::Namespaces;
use crate::containers::pod::Pod;

/// Adds the `mounts` to the `container`. Leaves the caller, which must have one thread, in the pod's mount
/// namespace.
pub fn publish(
    staging: &Path,
    mounts: Vec<GuestMount>,
    pod: &Pod,
    name: &str,
    mut container: Container,
) -> Result<Container> {
    // No two containers may publish one volume.
    let lock = pod.open()?;
    lock.lock()?;
    let pod_pid = pod.pid()?;
    let is_published = |volume: &Volume| {
        let path = format!("/proc/{pod_pid}/root{}/{WRITABLE}/{}", pod.path.display(), volume.name);
        fs::metadata(path).is_ok_and(|found| (found.dev(), found.ino()) == volume.identity)
    };

    // Each detached mount, with its path in the pod's directory.
    let mut trees = Vec::new();
    for share in [WRITABLE, READ_ONLY] {
        trees.push((fd::bind_path(&staging.join(share), true)?, Path::new(share).join(name)));
    }
    for GuestMount { target, source, options } in mounts {
        container = match source {
            GuestSource::Own { fs_type, name } => container.mount(fs_type, name, target, options),
            GuestSource::SharedTmpfs(name) => {
                container.shared_mount("tmpfs", name, target, options)
            }
            GuestSource::Staged(path, volume) => {
                let mut shared = None;
                if let Some(volume) = volume {
                    let path = Path::new(WRITABLE).join(&volume.name);
                    if is_published(&volume) || trees.iter().any(|(_, other)| *other == path) {
                        shared = Some(path);
                    } else if let Some(mount) = volume.writable_mount {
                        trees.push((mount, path.clone()));
                        shared = Some(path);
                    }
                }
                match shared {
                    Some(path) => {
                        container.shared_mount("bind", Path::new("/").join(path), target, options)
                    }
                    None => container.mount("bind", guest_path(&path, name), target, options),
                }
            }
        };
    }

    // Only in this mount namespace is the pod's directory writable.
    for (_, path) in &trees {
        fs::create_dir_all(pod.path.join(path))?;
    }
    Namespaces::of(pod_pid)?.join("mount")?;
    for (tree, path) in trees {
        let attach = || fd::attach(tree, &fd::resolve(&pod.path, &path, None)?);
        attach().context("can't share the container's files with the VM")?;
    }
    Ok(container)
}

/// Unmounts what [`publish`] has mounted for this container alone.
pub fn withdraw(pod: &Path, name: &str) {
    for share in [WRITABLE, READ_ONLY] {
        // This fails if the pod's directory has been removed, which has unmounted everything.
        let _ = unmount(pod.join(share).join(name), UnmountFlags::DETACH);
    }
}

/// For a caller outside the pod's mount namespace. If the monitor was killed, this unmounts too.
pub fn remove_mount_points(pod: &Path, name: &str) {
    for share in [WRITABLE, READ_ONLY] {
        // This fails if `create` did.
        let _ = fs::remove_dir(pod.join(share).join(name));
    }
}
