//! Checks the mounts of `config.json`, and decides whether the host or the guest provides each.

use std::fs::Metadata;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{StatVfsMountFlags, major, minor, statvfs};

use super::options::{MountOptions, NO_PROPAGATION_TO_HOST};
use super::volumes::SharedTmpfs;
use crate::Container;
use crate::containers::error::warn_ignored;
use crate::containers::spec::{Mount, Spec};

/// The character devices of major number 1 that behave alike in every kernel, by minor number.
const MEMORY_DEVICES: [(u32, &str); 5] =
    [(3, "/dev/null"), (5, "/dev/zero"), (7, "/dev/full"), (8, "/dev/random"), (9, "/dev/urandom")];

pub(super) enum Source {
    /// A file or directory of the host. If recursive, the mounts below it come along.
    Host { path: PathBuf, is_recursive: bool },
    /// A file system that the guest's kernel creates.
    Guest { fs_type: String, name: PathBuf },
    /// A tmpfs in the guest that the pod's containers share, with a path in it.
    SharedTmpfs(PathBuf),
    /// The guest's own device at this path.
    GuestDevice(&'static str),
    /// A device, socket or FIFO of the host, which a VM can't use. The container gets a socket with no
    /// listener instead.
    Unsupported,
}

pub struct PlannedMount {
    pub(super) source: Source,
    pub(super) target: PathBuf,
    pub(super) options: MountOptions,
}

/// Makes every check that is possible before anything is mounted.
pub fn plan(spec: &Spec) -> Result<Vec<PlannedMount>> {
    let root = &spec.root.path;
    ensure!(root.is_dir(), "root.path must be a directory, unlike {}", root.display());
    let plan_with_context = |mount: &Mount| {
        plan_mount(mount).with_context(|| {
            format!("can't mount {} at {}", mount.source.display(), mount.destination.display())
        })
    };
    spec.mounts.iter().map(plan_with_context).collect()
}

/// Gives the `container`'s root its propagation type. In the guest, a root is private by default.
pub fn set_root_propagation(spec: &Spec, container: Container) -> Result<Container> {
    let option = match &*spec.linux.rootfs_propagation {
        "" | "private" | "rprivate" | "slave" | "rslave" => return Ok(container),
        "shared" | "rshared" => {
            warn_ignored("linux.rootfsPropagation outside the VM", NO_PROPAGATION_TO_HOST);
            "shared"
        }
        "unbindable" | "runbindable" => "unbindable",
        other => bail!(
            "linux.rootfsPropagation is private, slave, shared or unbindable, unlike {other:?}"
        ),
    };
    Ok(container.mount("none", "", "/", [option]))
}

fn plan_mount(mount: &Mount) -> Result<PlannedMount> {
    let target = Path::new("/").join(&mount.destination);
    let mut options = MountOptions::parse(&mount.options, mount.is_bind())?;
    for (option, reason) in &options.ignored {
        warn_ignored(format_args!("{option} for {}", target.display()), reason);
    }
    let source = if mount.is_bind() {
        bind_source(mount, &target, &mut options)?
    } else {
        let fs_type = if mount.r#type == "cgroup" { "cgroup2" } else { &mount.r#type };
        Source::Guest { fs_type: fs_type.into(), name: mount.source.clone() }
    };
    Ok(PlannedMount { source, target, options })
}

fn bind_source(mount: &Mount, target: &Path, options: &mut MountOptions) -> Result<Source> {
    let path = &mount.source;
    if let Some(tmpfs) = SharedTmpfs::find(path, target)? {
        options.for_guest.extend(tmpfs.options);
        return Ok(Source::SharedTmpfs(tmpfs.source));
    }
    let metadata = path.metadata()?;
    if !metadata.is_dir() && !metadata.is_file() {
        return Ok(special_file_source(path, &metadata));
    }
    if !options.has_mount_flags() {
        inherit_flags(path, options)?;
    }
    let is_recursive = mount.has_option("rbind") || !mount.has_option("bind");
    Ok(Source::Host { path: path.clone(), is_recursive })
}

/// As in Linux, a bind mount that sets no flags keeps the flags of its source's mount.
fn inherit_flags(source: &Path, options: &mut MountOptions) -> Result<()> {
    let source_flags = statvfs(source)?.f_flag;
    for (flag, option) in [
        (StatVfsMountFlags::RDONLY, "ro"),
        (StatVfsMountFlags::NOSUID, "nosuid"),
        (StatVfsMountFlags::NODEV, "nodev"),
        (StatVfsMountFlags::NOEXEC, "noexec"),
    ] {
        if source_flags.contains(flag) {
            options.for_guest.push(option.into());
        }
    }
    Ok(())
}

fn special_file_source(path: &Path, metadata: &Metadata) -> Source {
    if metadata.file_type().is_char_device() && major(metadata.rdev()) == 1 {
        for (number, device) in MEMORY_DEVICES {
            if number == minor(metadata.rdev()) {
                return Source::GuestDevice(device);
            }
        }
    }
    let reason = "the host's devices, sockets and pipes can't enter a VM";
    tracing::warn!("{} can't be opened in the container, since {reason}", path.display());
    Source::Unsupported
}
