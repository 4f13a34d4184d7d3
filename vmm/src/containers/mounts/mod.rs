//! A container's files, for the guest and for the engine.
//!
//! The monitor gathers them in a directory, the stage:
//!
//! - `rw` and `ro` have the root and the source of each bind mount, so that any number of them takes
//!   two devices. The host keeps `ro` read-only whatever the guest does.
//! - `view` has them put together as the container sees them, and is the proxy processes' root.

mod options;
mod stage;
mod tree;
mod view;

use std::fs::Metadata;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use options::Options;
pub use options::supported as supported_options;
use ringlet::{Owners, Root, Share, VmBuilder};
use rustix::fs::{StatVfsMountFlags, major, minor, statfs, statvfs};
pub use stage::gather;
pub use view::enter as enter_view;

use crate::log::ignoring;
use crate::spec::{Mount, Spec};

const WRITABLE: &str = "rw";
const READ_ONLY: &str = "ro";
const VIEW: &str = "view";
const EMPTY: &str = "empty";
/// The devices that are the same in every kernel, by their minor numbers under the major number 1.
const MEMORY_DEVICES: [(u32, &str); 5] =
    [(3, "/dev/null"), (5, "/dev/zero"), (7, "/dev/full"), (8, "/dev/random"), (9, "/dev/urandom")];

/// What a mount brings.
enum Source {
    /// A file or directory of the host, with or without the mounts below it.
    Host { path: PathBuf, is_recursive: bool },
    /// A file system that the guest's kernel makes.
    Guest { fs_type: String, name: PathBuf },
    /// The guest's device at this path.
    Device(&'static str),
    /// A device, socket or pipe that can't enter a VM. A socket that nobody listens on takes its place.
    Unreachable,
}

/// A mount that has been checked.
pub struct Planned {
    source: Source,
    target: PathBuf,
    options: Options,
}

fn share_for(is_read_only: bool) -> &'static str {
    if is_read_only { READ_ONLY } else { WRITABLE }
}

/// The container's root, in the guest.
pub fn root(spec: &Spec) -> PathBuf {
    Path::new("/").join(share_for(spec.root.readonly)).join("root")
}

/// Finds all that can be wrong before anything is mounted.
pub fn plan(spec: &Spec) -> Result<Vec<Planned>> {
    let root = &spec.root.path;
    ensure!(root.is_dir(), "root.path must be a directory, unlike {}", root.display());
    match &*spec.linux.rootfs_propagation {
        "" | "private" | "rprivate" | "slave" | "rslave" => {}
        "shared" | "rshared" => {
            ignoring("linux.rootfsPropagation", "a VM's mounts can't reach the host")
        }
        other => bail!("ringlet-oci can't make linux.rootfsPropagation {other:?}; leave it out"),
    }
    let plan_one = |mount: &Mount| {
        Planned::new(mount).with_context(|| {
            format!("can't mount {} at {}", mount.source.display(), mount.destination.display())
        })
    };
    spec.mounts.iter().map(plan_one).collect()
}

impl Planned {
    fn new(mount: &Mount) -> Result<Self> {
        let (path, target) = (&mount.source, Path::new("/").join(&mount.destination));
        let mut options = Options::parse(&mount.options, mount.is_bind())?;
        for (option, why) in &options.ignored {
            ignoring(format_args!("{option} for {}", target.display()), why);
        }
        let source = if !mount.is_bind() {
            let fs_type = if mount.r#type == "cgroup" { "cgroup2" } else { &mount.r#type };
            Source::Guest { fs_type: fs_type.into(), name: path.clone() }
        } else if target == Path::new("/dev/shm") && statfs(path)?.f_type == libc::TMPFS_MAGIC {
            // Engines bind a tmpfs of the container's own here, which is of more use in its memory.
            options.for_guest.push("mode=1777".into());
            let about = statfs(path)?;
            if about.f_blocks > 0 {
                options.for_guest.push(format!("size={}", about.f_blocks * about.f_bsize as u64));
            }
            Source::Guest { fs_type: "tmpfs".into(), name: "shm".into() }
        } else {
            let about = path.metadata()?;
            if about.is_dir() || about.is_file() {
                inherit_flags(path, &mut options)?;
                let is_recursive = mount.has("rbind") || !mount.has("bind");
                Source::Host { path: path.clone(), is_recursive }
            } else {
                stand_in_for(path, &about)
            }
        };
        Ok(Self { source, target, options })
    }
}

/// A bind mount that names no flag keeps those of its source.
fn inherit_flags(source: &Path, options: &mut Options) -> Result<()> {
    if !options.has_mount_flags() {
        let present = statvfs(source)?.f_flag;
        for (flag, option) in [
            (StatVfsMountFlags::RDONLY, "ro"),
            (StatVfsMountFlags::NOSUID, "nosuid"),
            (StatVfsMountFlags::NODEV, "nodev"),
            (StatVfsMountFlags::NOEXEC, "noexec"),
        ] {
            options.for_guest.extend(present.contains(flag).then(|| option.into()));
        }
    }
    Ok(())
}

fn stand_in_for(path: &Path, about: &Metadata) -> Source {
    if about.file_type().is_char_device() && major(about.rdev()) == 1 {
        let same = MEMORY_DEVICES.iter().find(|(number, _)| *number == minor(about.rdev()));
        if let Some((_, device)) = same {
            return Source::Device(device);
        }
    }
    let why = "the host's devices, sockets and pipes can't enter a VM";
    tracing::warn!("{} can't be opened in the container, since {why}", path.display());
    Source::Unreachable
}

/// `maps_ids` says whether the configuration's ranges of ids are yet to be applied.
pub fn share(stage: &Path, spec: &Spec, maps_ids: bool, mut vm: VmBuilder) -> VmBuilder {
    for name in [WRITABLE, READ_ONLY] {
        let mut share = Share::new(stage.join(name), Path::new("/").join(name))
            .read_only(name == READ_ONLY)
            .owners(Owners::Real);
        if maps_ids {
            for range in &spec.linux.uid_mappings {
                share = share.map_users(range.container, range.host, range.size);
            }
            for range in &spec.linux.gid_mappings {
                share = share.map_groups(range.container, range.host, range.size);
            }
        }
        vm = vm.share(share);
    }
    vm.root(Root::Directory(stage.join(EMPTY)))
}
