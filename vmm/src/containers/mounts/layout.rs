//! The subdirectories of a staging directory and of a pod's directory, and where the guest finds them.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::fd;
use crate::containers::spec::Spec;
use crate::{Owners, Root, Share, VmBuilder};

pub const WRITABLE: &str = "rw";
pub const READ_ONLY: &str = "ro";
pub const VIEW: &str = "view";
pub const EMPTY: &str = "empty";

pub fn share_name(is_read_only: bool) -> &'static str {
    if is_read_only { READ_ONLY } else { WRITABLE }
}

/// The path of the container's root in its staging directory.
pub fn staged_root(spec: &Spec) -> PathBuf {
    Path::new("/").join(share_name(spec.root.readonly)).join("root")
}

/// Where the guest finds a path of the staging directory of the container `name`: `/rw/3` is `/rw/NAME/3`.
pub fn guest_path(staged: &Path, name: &str) -> PathBuf {
    let mut parts = staged.iter();
    let share = PathBuf::from_iter(parts.by_ref().take(2));
    share.join(name).join(parts.as_path())
}

pub fn guest_root(spec: &Spec, name: &str) -> PathBuf {
    guest_path(&staged_root(spec), name)
}

/// Gives the VM its root and its two shares, in the `pod`'s directory. The caller must have its own mount
/// namespace. With `map_ids`, the shares apply the ID mappings of `spec`.
pub fn add_shares(
    mut vm: VmBuilder,
    pod: &Path,
    spec: &Spec,
    map_ids: bool,
) -> io::Result<VmBuilder> {
    for name in [EMPTY, WRITABLE, READ_ONLY] {
        fs::create_dir(pod.join(name))?;
        fs::set_permissions(pod.join(name), Permissions::from_mode(0o755))?;
    }
    // The guest may write in what is mounted there, but not in the state directory itself.
    let writable = fd::resolve(pod, WRITABLE.as_ref(), None)?;
    let mount = fd::bind_fd(&writable.fd, false)?;
    fd::make_read_only(&mount, false)?;
    fd::attach(mount, &writable)?;

    for name in [WRITABLE, READ_ONLY] {
        let mut share = Share::new(pod.join(name), Path::new("/").join(name))
            .read_only(name == READ_ONLY)
            .owners(Owners::Real);
        if map_ids {
            for mapping in &spec.linux.uid_mappings {
                share = share.map_users(mapping.container_id, mapping.host_id, mapping.size);
            }
            for mapping in &spec.linux.gid_mappings {
                share = share.map_groups(mapping.container_id, mapping.host_id, mapping.size);
            }
        }
        vm = vm.share(share);
    }
    // A container's files are all on the shares, so the root needs no disk.
    Ok(vm.root(Root::Directory(pod.join(EMPTY))).disk_size(0))
}
