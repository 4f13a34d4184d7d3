//! The subdirectories of the staging directory, and where the guest finds them.

use std::path::{Path, PathBuf};

use crate::containers::spec::Spec;
use crate::{Owners, Root, Share, VmBuilder};

pub const WRITABLE: &str = "rw";
pub const READ_ONLY: &str = "ro";
pub const VIEW: &str = "view";
pub const EMPTY: &str = "empty";

pub fn share_name(is_read_only: bool) -> &'static str {
    if is_read_only { READ_ONLY } else { WRITABLE }
}

/// The path of the container's root in the guest.
pub fn guest_root(spec: &Spec) -> PathBuf {
    Path::new("/").join(share_name(spec.root.readonly)).join("root")
}

/// Gives the VM its root and its two shares. With `map_ids`, the shares apply the ID mappings of `spec`.
pub fn add_shares(mut vm: VmBuilder, staging: &Path, spec: &Spec, map_ids: bool) -> VmBuilder {
    for name in [WRITABLE, READ_ONLY] {
        let mut share = Share::new(staging.join(name), Path::new("/").join(name))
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
    vm.root(Root::Directory(staging.join(EMPTY))).disk_size(0)
}
