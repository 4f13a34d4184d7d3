//! The guest's and containers' mounts, with the options of `mount(8)`.

use std::env;
use std::ffi::CString;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::Path;

use ringlet_agent::confinement::{Mount, SHARED_SOURCE};
use ringlet_agent::protocol;
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags, mknodat, openat2};
use rustix::mount::{
    self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags,
};

use crate::devices;
use crate::error::Context;
use crate::terminals::DEVPTS_OPTIONS;

/// Each flag, with the option that sets it and the one that clears it.
const FLAGS: [(MountFlags, &str, &str); 12] = [
    (MountFlags::RDONLY, "ro", "rw"),
    (MountFlags::NOSUID, "nosuid", "suid"),
    (MountFlags::NODEV, "nodev", "dev"),
    (MountFlags::NOEXEC, "noexec", "exec"),
    (MountFlags::NOATIME, "noatime", "atime"),
    (MountFlags::NODIRATIME, "nodiratime", "diratime"),
    (MountFlags::RELATIME, "relatime", "norelatime"),
    (MountFlags::STRICTATIME, "strictatime", "nostrictatime"),
    (MountFlags::NOSYMFOLLOW, "nosymfollow", "symfollow"),
    (MountFlags::SYNCHRONOUS, "sync", "async"),
    (MountFlags::DIRSYNC, "dirsync", "nodirsync"),
    (MountFlags::LAZYTIME, "lazytime", "nolazytime"),
];
/// The option that fills a new tmpfs with a copy of the files beneath it.
const COPY_UP: &str = "tmpcopyup";
/// Options that hold for every bind mount here anyway.
const IMPLIED: [&str; 5] = ["bind", "rbind", "private", "rprivate", "defaults"];
/// Where the tmpfs mounts are that containers share.
const SHARED_TMPFS: &str = "/run/shared";
const UNBINDABLE: &str = "unbindable";

/// A mount whose source has been opened, so that it can be finished after pivot_root.
pub struct PendingMount<'a> {
    mount: &'a Mount,
    /// The detached bind mount of the source. `None` for a new file system.
    tree: Option<File>,
}

/// Separates the options that are flags of `mount(2)` from those that the file system takes.
pub fn parse_options<'a>(options: impl Iterator<Item = &'a str>) -> (MountFlags, String) {
    let mut flags = MountFlags::empty();
    let mut data = Vec::new();
    for option in options {
        match FLAGS.iter().find(|&&(_, on, off)| option == on || option == off) {
            Some(&(flag, on, _)) => flags.set(flag, option == on),
            None => data.push(option),
        }
    }
    (flags, data.join(","))
}

pub fn mount(spec: &protocol::Mount, target: impl AsRef<Path>) -> io::Result<()> {
    let target = target.as_ref();
    let (mut flags, data) = parse_options(spec.options.split_terminator(','));
    if spec.read_only {
        flags |= MountFlags::RDONLY;
    }
    let options = CString::new(data)?;
    fs::create_dir_all(target).context(format_args!("make the directory {}", target.display()))?;
    mount::mount(&spec.source, target, &spec.fs_type, flags, &*options).context(format_args!(
        "mount {} at {}",
        spec.fs_type,
        target.display()
    ))
}

pub fn mount_new(fs_type: &str, options: &str, target: impl AsRef<Path>) -> io::Result<()> {
    let spec = protocol::Mount {
        source: fs_type.into(),
        fs_type: fs_type.into(),
        options: options.into(),
        read_only: false,
    };
    mount(&spec, target)
}

fn clone_tree(source: &Path) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    Ok(mount::open_tree(CWD, source, flags | OpenTreeFlags::AT_RECURSIVE)?)
}

fn attach(tree: impl std::os::fd::AsFd, target: &Path) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
    Ok(mount::move_mount(tree, "", CWD, target, flags | MoveMountFlags::MOVE_MOUNT_T_AUTOMOUNTS)?)
}

pub fn bind(source: &Path, target: &Path) -> io::Result<()> {
    attach(clone_tree(source)?, target)
}

/// The options that `mount(2)` takes, as [`parse_options`] returns them.
fn kernel_options(mount: &Mount) -> (MountFlags, String) {
    let is_handled_here = |option: &&str| {
        [COPY_UP, UNBINDABLE, SHARED_SOURCE].contains(option) || IMPLIED.contains(option)
    };
    parse_options(mount.options.iter().map(String::as_str).filter(|word| !is_handled_here(word)))
}

fn has_shared_source(mount: &Mount) -> bool {
    mount.options.iter().any(|option| option == SHARED_SOURCE)
}

/// Makes a shared source a mount of the guest's own mount namespace, which the caller must still be in.
pub fn prepare_shared_source(mount: &Mount) -> io::Result<()> {
    let source = Path::new(&mount.source);
    if !has_shared_source(mount) {
        return Ok(());
    } else if mount.fs_type != "tmpfs" {
        // virtio-fs makes a new file system each time that it automounts a submount.
        return clone_tree(source).map(drop).context(format_args!("find {}", source.display()));
    }
    let root = Path::new(SHARED_TMPFS).join(source.iter().next().unwrap_or_default());
    if !root.exists() {
        mount_new("tmpfs", &kernel_options(mount).1, &root).inspect_err(|_| {
            let _ = fs::remove_dir(&root);
        })?;
    }
    Ok(())
}

/// `source` is the name of a shared tmpfs, and then a path in it. Missing directories get the mode of their
/// parents. No symlink is followed, since a container may have made it.
fn clone_shared_tmpfs(source: &Path) -> io::Result<OwnedFd> {
    let mut file = OwnedFd::from(File::open(SHARED_TMPFS)?);
    for name in source {
        let mode = Mode::from_raw_mode(rustix::fs::fstat(&file)?.st_mode);
        let umask = rustix::process::umask(Mode::empty());
        let _ = rustix::fs::mkdirat(&file, name, mode);
        rustix::process::umask(umask);
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        file = openat2(file, name, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve)?;
    }
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    Ok(mount::open_tree(file, "", flags | OpenTreeFlags::AT_EMPTY_PATH)?)
}

/// `terminals` is the container's devpts.
pub fn prepare<'a>(mount: &'a Mount, terminals: &Path) -> io::Result<PendingMount<'a>> {
    if mount.fs_type == "tmpfs" && has_shared_source(mount) {
        let tree = clone_shared_tmpfs(mount.source.as_ref());
        let tree = tree.context(format_args!("find {}", mount.source.display()))?;
        return Ok(PendingMount { mount, tree: Some(tree.into()) });
    }
    let source = match &*mount.fs_type {
        "bind" => Some(Path::new(&mount.source)),
        "devpts" => Some(terminals),
        _ => None,
    };
    let open = |path: &Path| clone_tree(path).context(format_args!("find {}", path.display()));
    Ok(PendingMount { mount, tree: source.map(open).transpose()?.map(File::from) })
}

impl PendingMount<'_> {
    /// With `forbid_devices`, only the default devices and individually bound devices can be opened.
    pub fn finish(self, forbid_devices: bool) -> io::Result<()> {
        let Mount { fs_type, target, .. } = self.mount;
        self.mount_at(&Path::new("/").join(target), forbid_devices)
            .context(format_args!("mount {fs_type} at {}", target.display()))
    }

    /// Whether this only changes a propagation type.
    pub fn is_change(&self) -> bool {
        self.mount.fs_type == "none"
    }

    fn has(&self, wanted: &str) -> bool {
        self.mount.options.iter().any(|option| option == wanted)
    }

    fn mount_at(&self, target: &Path, forbid_devices: bool) -> io::Result<()> {
        let (flags, data) = kernel_options(self.mount);
        let nodev = if forbid_devices { MountFlags::NODEV } else { MountFlags::empty() };
        match &self.tree {
            Some(tree) => self.attach_at(tree, target, flags, nodev, &data)?,
            None if self.is_change() && self.has("shared") => {
                mount::mount_change(target, MountPropagationFlags::SHARED)?
            }
            None if self.is_change() => {}
            None => self.mount_new(target, flags, nodev, &data)?,
        }
        if self.has(UNBINDABLE) {
            mount::mount_change(target, MountPropagationFlags::UNBINDABLE)?;
        }
        Ok(())
    }

    fn attach_at(
        &self,
        tree: &File,
        target: &Path,
        mut flags: MountFlags,
        nodev: MountFlags,
        data: &str,
    ) -> io::Result<()> {
        let is_directory = tree.metadata()?.is_dir();
        make_mount_point(target, is_directory)?;
        attach(tree, target)?;
        // Linux lists mounts in the order of their creation, and programs take that for the order of
        // mounting. Only an attached mount can be cloned.
        let newest = clone_tree(target)?;
        mount::unmount(target, UnmountFlags::DETACH)?;
        attach(newest, target)?;
        if self.mount.fs_type == "devpts" {
            // A remount resets the options that it doesn't repeat.
            let options = format!("{DEVPTS_OPTIONS},{data}");
            mount::mount_remount(target, MountFlags::empty(), options.trim_end_matches(','))?;
        } else if !data.is_empty() && self.mount.fs_type == "bind" {
            return Err(io::Error::other(format!("a bind mount has no option {data:?}")));
        } else if is_directory {
            flags |= nodev;
        }
        Ok(mount::mount_remount(target, flags | MountFlags::BIND, "")?)
    }

    fn mount_new(
        &self,
        target: &Path,
        flags: MountFlags,
        nodev: MountFlags,
        data: &str,
    ) -> io::Result<()> {
        let Mount { fs_type, source, .. } = self.mount;
        let mount = |flags| {
            io::Result::Ok(mount::mount(source, target, fs_type, flags, &*CString::new(data)?)?)
        };
        make_mount_point(target, true)?;
        if target == "/dev" {
            mount(flags - MountFlags::RDONLY)?;
            let nodes = devices::create_defaults()?;
            if !nodev.is_empty() {
                // A node that is a mount of its own keeps working when /dev becomes `nodev`.
                for node in &nodes {
                    bind(node, node)?;
                }
            }
        } else if self.has(COPY_UP) {
            // The working directory still leads to the files beneath the new mount.
            env::set_current_dir(target)?;
            mount(flags - MountFlags::RDONLY)?;
            copy_recursively(".".as_ref(), target)?;
            env::set_current_dir("/")?;
        } else {
            return mount(flags | nodev);
        }
        Ok(mount::mount_remount(target, flags | nodev | MountFlags::BIND, "")?)
    }
}

/// For a dangling symlink, which an image's /etc/resolv.conf often is, this creates the link's target.
pub fn make_mount_point(path: &Path, is_directory: bool) -> io::Result<()> {
    let parent = path.parent().unwrap_or(path);
    match (path.metadata(), path.read_link()) {
        (Ok(_), _) => Ok(()),
        (Err(error), _) if error.kind() != ErrorKind::NotFound => Err(error),
        (_, Ok(link)) => make_mount_point(&parent.join(link), is_directory),
        _ => {
            make_mount_point(parent, true)?;
            if is_directory { fs::create_dir(path) } else { File::create(path).map(drop) }
        }
    }
}

fn copy_recursively(from: &Path, to: &Path) -> io::Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let original = entry.path();
        let copy = to.join(entry.file_name());
        let metadata = entry.metadata()?;
        match metadata.file_type() {
            kind if kind.is_dir() => {
                fs::create_dir(&copy)?;
                copy_recursively(&original, &copy)?;
            }
            kind if kind.is_file() => drop(fs::copy(original, &copy)?),
            kind if kind.is_symlink() => symlink(original.read_link()?, &copy)?,
            _ => {
                let kind = FileType::from_raw_mode(metadata.mode());
                mknodat(CWD, &copy, kind, Mode::empty(), metadata.rdev())?
            }
        }
        lchown(&copy, Some(metadata.uid()), Some(metadata.gid()))?;
        if !metadata.is_symlink() {
            fs::set_permissions(copy, metadata.permissions())?;
        }
    }
    Ok(())
}

/// A bind mount of the guest's /dev/null, for one [`mask`]. The container's /dev/null can't be trusted.
pub fn null_device() -> io::Result<OwnedFd> {
    clone_tree("/dev/null".as_ref()).context("find /dev/null")
}

fn metadata_if_exists(path: &Path) -> io::Result<Option<Metadata>> {
    match path.metadata() {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        metadata => metadata.map(Some),
    }
}

pub fn mask(path: &Path, null_device: OwnedFd) -> io::Result<()> {
    let overmount = || match metadata_if_exists(path)? {
        Some(metadata) if metadata.is_dir() => {
            Ok(mount::mount("tmpfs", path, "tmpfs", MountFlags::RDONLY, None)?)
        }
        Some(_) => attach(null_device, path),
        None => Ok(()),
    };
    overmount().context(format_args!("mask {}", path.display()))
}

/// Adds a `flag` to the mount at `path`, and keeps its other restrictions.
pub fn add_flag(path: &Path, flag: MountFlags) -> io::Result<()> {
    const ST_NOSYMFOLLOW: u64 = 0x2000;
    let current = rustix::fs::statvfs(path)?.f_flag.bits();
    // These flags have the same bits in statfs(2) and in mount(2).
    let common = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    let mut flags = MountFlags::from_bits_truncate(current as u32) & common;
    flags.set(MountFlags::NOSYMFOLLOW, current & ST_NOSYMFOLLOW != 0);
    Ok(mount::mount_remount(path, flags | flag | MountFlags::BIND, "")?)
}

pub fn make_read_only(path: &Path) -> io::Result<()> {
    let change = || {
        if metadata_if_exists(path)?.is_none() {
            return Ok(());
        }
        // The root is a mount already. A mount on top of it would not affect this process's root.
        if path.canonicalize()?.parent().is_some() {
            bind(path, path)?;
        }
        add_flag(path, MountFlags::RDONLY)
    };
    change().context(format_args!("make {} read-only", path.display()))
}
