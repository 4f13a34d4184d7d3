//! A container's mounts, with the options of `mount(8)`.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::Path;

use ringlet_agent::confinement::Mount;
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::mount::{self, MountFlags, MoveMountFlags, OpenTreeFlags};

use crate::Doing;

/// Each flag, with the option that sets it and the one that clears it.
const FLAGS: [(MountFlags, &str, &str); 11] = [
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
    (MountFlags::LAZYTIME, "lazytime", "nolazytime"),
];
/// Fills a tmpfs with what it covers.
const COPY_UP: &str = "tmpcopyup";
/// The names, and the major and minor numbers.
const DEVICES: [(&str, u32, u32); 6] = [
    ("null", 1, 3),
    ("zero", 1, 5),
    ("full", 1, 7),
    ("random", 1, 8),
    ("urandom", 1, 9),
    ("tty", 5, 0),
];
const LINKS: [(&str, &str); 5] = [
    ("ptmx", "pts/ptmx"),
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
];

/// A mount whose source is at hand, so that the root can change.
pub struct Pending<'a> {
    mount: &'a Mount,
    tree: Option<File>,
}

fn copy_of_tree(source: &Path) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    Ok(mount::open_tree(CWD, source, flags | OpenTreeFlags::AT_RECURSIVE)?)
}

fn attach(tree: impl std::os::fd::AsFd, target: &Path) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
    Ok(mount::move_mount(tree, "", CWD, target, flags | MoveMountFlags::MOVE_MOUNT_T_AUTOMOUNTS)?)
}

pub fn bind(source: &Path, target: &Path) -> io::Result<()> {
    attach(copy_of_tree(source)?, target)
}

pub fn prepare(mount: &Mount) -> io::Result<Pending<'_>> {
    let source = match &*mount.fs_type {
        "bind" => Some(Path::new(&mount.source)),
        // Commands' terminals come from the guest's own.
        "devpts" => Some("/dev/pts".as_ref()),
        _ => None,
    };
    let open = |it: &Path| copy_of_tree(it).doing(format_args!("find {}", it.display()));
    Ok(Pending { mount, tree: source.map(open).transpose()?.map(File::from) })
}

impl Pending<'_> {
    pub fn finish(self) -> io::Result<()> {
        let Mount { fs_type, target, .. } = self.mount;
        self.mount_at(target.as_ref())
            .doing(format_args!("mount {fs_type} at {}", target.display()))
    }

    fn mount_at(&self, target: &Path) -> io::Result<()> {
        let (mut flags, mut data) = (MountFlags::empty(), Vec::new());
        let Mount { fs_type, source, options, .. } = self.mount;
        for option in options.iter().filter(|it| *it != COPY_UP) {
            match FLAGS.iter().find(|(_, on, off)| option == on || option == off) {
                Some(&(flag, on, _)) => flags.set(flag, option == on),
                None => data.push(option.as_str()),
            }
        }
        if let Some(tree) = &self.tree {
            make_mount_point(target, tree.metadata()?.is_dir())?;
            attach(tree, target)?;
            return Ok(mount::mount_remount(target, flags | MountFlags::BIND, "")?);
        }
        make_mount_point(target, true)?;
        let (covered, data) = (File::open(target)?, CString::new(data.join(","))?);
        let is_filled = options.iter().any(|it| it == COPY_UP) || target == "/dev";
        let at_first = if is_filled { flags - MountFlags::RDONLY } else { flags };
        mount::mount(source, target, fs_type, at_first, &*data)?;
        if target == "/dev" {
            make_devices()?;
        } else if is_filled {
            copy_all(format!("/proc/self/fd/{}", covered.as_raw_fd()).as_ref(), target)?;
        }
        Ok((at_first != flags)
            .then(|| mount::mount_remount(target, flags, ""))
            .transpose()
            .map(drop)?)
    }
}

/// A link that leads nowhere yet is followed, as an image's /etc/resolv.conf often is.
fn make_mount_point(path: &Path, is_directory: bool) -> io::Result<()> {
    let parent = path.parent().unwrap_or(path);
    match (path.metadata(), path.read_link()) {
        (Ok(_), _) => Ok(()),
        (Err(error), _) if error.kind() != io::ErrorKind::NotFound => Err(error),
        (_, Ok(link)) => make_mount_point(&parent.join(link), is_directory),
        _ => make_mount_point(parent, true).and_then(|()| match is_directory {
            true => fs::create_dir(path),
            false => File::create(path).map(drop),
        }),
    }
}

fn make_devices() -> io::Result<()> {
    let directory = Path::new("/dev");
    for (name, major, minor) in DEVICES {
        let path = directory.join(name);
        mknodat(CWD, &path, FileType::CharacterDevice, Mode::empty(), makedev(major, minor))?;
        fs::set_permissions(path, Permissions::from_mode(0o666))?;
    }
    LINKS.iter().try_for_each(|(name, to)| symlink(to, directory.join(name)))
}

fn copy_all(from: &Path, to: &Path) -> io::Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (original, copy, about) = (entry.path(), to.join(entry.file_name()), entry.metadata()?);
        match about.file_type() {
            kind if kind.is_dir() => {
                fs::create_dir(&copy).and_then(|()| copy_all(&original, &copy))?
            }
            kind if kind.is_file() => drop(fs::copy(original, &copy)?),
            kind if kind.is_symlink() => symlink(original.read_link()?, &copy)?,
            _ => continue,
        }
        lchown(&copy, Some(about.uid()), Some(about.gid()))?;
        if !about.is_symlink() {
            fs::set_permissions(copy, about.permissions())?;
        }
    }
    Ok(())
}

pub fn mask(path: &Path) -> io::Result<()> {
    match path.metadata() {
        Ok(it) if it.is_dir() => {
            Ok(mount::mount("tmpfs", path, "tmpfs", MountFlags::RDONLY, None)?)
        }
        Ok(_) => bind("/dev/null".as_ref(), path),
        Err(_) => Ok(()),
    }
    .doing(format_args!("mask {}", path.display()))
}

pub fn make_read_only(path: &Path) -> io::Result<()> {
    let change = || {
        // The root is a mount already, and another on top of it would go unseen.
        path.parent().map(|_| bind(path, path)).transpose()?;
        let kept = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        let flags =
            MountFlags::from_bits_truncate(rustix::fs::statvfs(path)?.f_flag.bits() as u32) & kept;
        io::Result::Ok(mount::mount_remount(
            path,
            flags | MountFlags::BIND | MountFlags::RDONLY,
            "",
        )?)
    };
    path.exists()
        .then(change)
        .transpose()
        .map(drop)
        .doing(format_args!("make {} read-only", path.display()))
}
