//! Brings the root and the bind mounts into the guest.
//!
//! They are gathered in two directories, so that any number of them takes two devices. The host
//! keeps one of the two read-only, whatever the guest does.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ringlet::{Container, Root, Share, VmBuilder};
use rustix::mount::{self, MountFlags};

use crate::log::ignoring;
use crate::spec::{Mount, Spec};

/// The container's root, in the guest.
pub const ROOT: &str = "/rw/root";
const EMPTY: &str = "empty";
/// Each directory, and whether it is read-only.
const SHARES: [(&str, bool); 2] = [("rw", false), ("ro", true)];
/// Every mount in the guest is private.
const IMPLIED: [&str; 5] = ["bind", "rbind", "private", "rprivate", "defaults"];
const IMPOSSIBLE: [&str; 8] =
    ["shared", "rshared", "slave", "rslave", "unbindable", "runbindable", "idmap", "ridmap"];

/// The host's files, each with its path in the guest, and whether the mounts below it come along.
pub struct Binds(Vec<(PathBuf, PathBuf, bool)>);

impl Binds {
    /// Also gives the `container` all of its mounts.
    pub fn plan(spec: &Spec, mut container: Container) -> Result<(Self, Container)> {
        let root = &spec.root.path;
        ensure!(root.is_dir(), "root.path must be a directory, unlike {}", root.display());
        if IMPOSSIBLE.contains(&&*spec.linux.rootfs_propagation) {
            ignoring("linux.rootfsPropagation", "a VM has its own mounts");
        }
        let mut binds = Self(vec![(root.clone(), ROOT.into(), true)]);
        for mount in &spec.mounts {
            container = binds.add(mount, container)?;
        }
        Ok((binds, container))
    }

    fn add(&mut self, mount: &Mount, container: Container) -> Result<Container> {
        let Mount { destination, r#type, source, options } = mount;
        let target = Path::new("/").join(destination);
        for option in IMPOSSIBLE.into_iter().filter(|it| mount.has(it)) {
            ignoring(format_args!("{option} for {}", target.display()), "a VM has its own mounts");
        }
        let options = options.iter().map(|it| if it == "rro" { "ro" } else { it });
        let options = options.filter(|it| !IMPLIED.contains(it) && !IMPOSSIBLE.contains(it));
        if !mount.is_bind() {
            let fs_type = if r#type == "cgroup" { "cgroup2" } else { r#type };
            return Ok(container.mount(fs_type, source, target, options));
        } else if target == Path::new("/dev/shm") {
            // Engines bind a tmpfs of the container's own here, which is of more use in its memory.
            return Ok(container.mount("tmpfs", "shm", target, options.chain(["mode=1777"])));
        }
        let about =
            source.metadata().with_context(|| format!("can't mount {}", source.display()))?;
        if !about.is_dir() && !about.is_file() {
            ignoring(
                format_args!("the mount of {}", source.display()),
                "only files and directories can enter a VM",
            );
            return Ok(container);
        }
        let share =
            options.clone().rfind(|it| SHARES.iter().any(|share| share.0 == *it)).unwrap_or("rw");
        let place = PathBuf::from(format!("/{share}/{}", self.0.len()));
        self.0.push((source.clone(), place.clone(), mount.has("rbind") || !mount.has("bind")));
        Ok(container.mount("bind", place, target, options))
    }

    /// This process must have a mount namespace of its own.
    pub fn gather(&self, stage: &Path) -> Result<()> {
        mount::mount("stage", stage, "tmpfs", MountFlags::empty(), c"mode=755")
            .context("can't mount a tmpfs")?;
        [EMPTY, SHARES[0].0, SHARES[1].0]
            .iter()
            .try_for_each(|it| fs::create_dir(stage.join(it)))?;
        for (source, place, is_recursive) in &self.0 {
            let place = stage.join(place.strip_prefix("/")?);
            if source.is_dir() { fs::create_dir(&place) } else { File::create(&place).map(drop) }?;
            let bind = if *is_recursive { mount::mount_bind_recursive } else { mount::mount_bind };
            bind(source, &place).with_context(|| format!("can't mount {}", source.display()))?;
        }
        // Or a guest could fill the host's memory with files here.
        Ok(mount::mount_remount(stage, MountFlags::BIND | MountFlags::RDONLY, "")?)
    }
}

/// `maps_ids` says whether the configuration's ranges of ids are yet to be applied.
pub fn share(stage: &Path, spec: &Spec, maps_ids: bool, mut vm: VmBuilder) -> VmBuilder {
    for (name, read_only) in SHARES {
        let mut share =
            Share::new(stage.join(name), Path::new("/").join(name)).read_only(read_only);
        if maps_ids {
            share = spec
                .linux
                .uid_mappings
                .iter()
                .fold(share, |share, it| share.map_users(it.container, it.host, it.size));
            share = spec
                .linux
                .gid_mappings
                .iter()
                .fold(share, |share, it| share.map_groups(it.container, it.host, it.size));
        }
        vm = vm.share(share);
    }
    vm.root(Root::Directory(stage.join(EMPTY)))
}
