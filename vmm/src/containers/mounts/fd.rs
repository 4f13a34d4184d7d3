//! Resolves paths and attaches mounts through file descriptors, since a container's symlinks can't be
//! trusted.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;
use rustix::mount::{self, MoveMountFlags, OpenTreeFlags};

use crate::containers::sys;

/// The same limit as Linux's.
const MAX_SYMLINKS: usize = 40;

/// What [`resolve`] creates if the path doesn't exist. The default is a file that the caller owns.
#[derive(Clone, Copy, Default)]
pub struct Create {
    pub is_directory: bool,
    pub uid: Option<Uid>,
    pub gid: Option<Gid>,
}

pub struct Resolved {
    /// An `O_PATH` file descriptor.
    pub fd: OwnedFd,
    /// The absolute path within the root, without symlinks, `.` or `..`.
    pub path: PathBuf,
    pub mode: u32,
    pub was_created: bool,
}

impl Resolved {
    pub fn is_directory(&self) -> bool {
        FileType::from_raw_mode(self.mode) == FileType::Directory
    }
}

fn open_path(directory: impl AsFd, name: impl rustix::path::Arg) -> rustix::io::Result<OwnedFd> {
    fs::openat(directory, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

fn file_type(fd: impl AsFd) -> io::Result<FileType> {
    Ok(FileType::from_raw_mode(fs::fstat(fd)?.st_mode))
}

fn create_at(directory: &OwnedFd, name: &OsStr, create: Create) -> io::Result<OwnedFd> {
    let created = if create.is_directory {
        fs::mkdirat(directory, name, Mode::from_raw_mode(0o755))
    } else {
        fs::mknodat(directory, name, FileType::RegularFile, Mode::from_raw_mode(0o644), 0)
    };
    match created {
        // Another container with the same volume has just created it.
        Err(Errno::EXIST) => {}
        Ok(()) if create.uid.is_some() || create.gid.is_some() => {
            fs::chownat(directory, name, create.uid, create.gid, AtFlags::SYMLINK_NOFOLLOW)?
        }
        result => result?,
    }
    Ok(open_path(directory, name)?)
}

fn components_in_reverse(path: &Path) -> Vec<OsString> {
    path.iter().rev().map(OsString::from).collect()
}

/// Resolves `path` as if `root` were `/`. Each component is opened on its own, so neither a symlink nor a
/// concurrent rename can lead out of the root.
pub fn resolve(root: &Path, path: &Path, create: Option<Create>) -> io::Result<Resolved> {
    let root = open_path(fs::CWD, root)?;
    let mut remaining = components_in_reverse(path);
    let mut opened = Vec::<(OsString, OwnedFd)>::new();
    let mut symlinks = 0;
    let mut was_created = false;
    while let Some(name) = remaining.pop() {
        match name.as_encoded_bytes() {
            b"/" => opened.clear(),
            b".." => drop(opened.pop()),
            b"." => {}
            _ => {
                let directory = opened.last().map_or(&root, |(_, fd)| fd);
                let fd = match (open_path(directory, &name), create) {
                    (Err(Errno::NOENT), Some(create)) => {
                        was_created = true;
                        let is_directory = create.is_directory || !remaining.is_empty();
                        create_at(directory, &name, Create { is_directory, ..create })?
                    }
                    (result, _) => result?,
                };
                if file_type(&fd)? != FileType::Symlink {
                    opened.push((name, fd));
                } else if symlinks < MAX_SYMLINKS {
                    symlinks += 1;
                    let target = fs::readlinkat(&fd, "", Vec::new())?.into_bytes();
                    remaining.extend(components_in_reverse(OsString::from_vec(target).as_ref()));
                } else {
                    return Err(Errno::LOOP.into());
                }
            }
        }
    }
    let path = Path::new("/").join(PathBuf::from_iter(opened.iter().map(|(name, _)| name)));
    let fd = opened.pop().map_or(root, |(_, fd)| fd);
    Ok(Resolved { mode: fs::fstat(&fd)?.st_mode, fd, path, was_created })
}

fn open_tree(directory: impl AsFd, path: &Path, is_recursive: bool) -> io::Result<OwnedFd> {
    let mut flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    flags.set(OpenTreeFlags::AT_EMPTY_PATH, path == "");
    flags.set(OpenTreeFlags::AT_RECURSIVE, is_recursive);
    Ok(mount::open_tree(directory, path, flags)?)
}

/// Returns a detached bind mount of `path`.
pub fn bind_path(path: &Path, is_recursive: bool) -> io::Result<OwnedFd> {
    open_tree(fs::CWD, path, is_recursive)
}

/// Returns a detached bind mount of the file or directory `fd`.
pub fn bind_fd(fd: impl AsFd, is_recursive: bool) -> io::Result<OwnedFd> {
    open_tree(fd, "".as_ref(), is_recursive)
}

pub fn make_read_only(mount: impl AsFd, is_recursive: bool) -> io::Result<()> {
    sys::mount_setattr(mount, is_recursive, libc::MOUNT_ATTR_RDONLY, 0)
}

/// Attaches a detached mount at `target`.
pub fn attach(mount: impl AsFd, target: &Resolved) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    match (file_type(&mount)? == FileType::Directory, target.is_directory()) {
        (true, false) => Err(io::Error::other("a directory can't cover a file")),
        (false, true) => Err(io::Error::other("a file can't cover a directory")),
        _ => Ok(mount::move_mount(mount, "", &target.fd, "", flags)?),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn no_symlink_leads_out_of_the_root() {
        let outside = tempfile::tempdir().unwrap();
        let root = outside.path().join("root");
        std::fs::create_dir_all(root.join("a/b")).unwrap();
        for (name, target) in [("a/up", "../../.."), ("a/top", "/a/b"), ("a/loop", "loop")] {
            symlink(target, root.join(name)).unwrap();
        }
        symlink("/run/resolv.conf", root.join("a/dangling")).unwrap();
        for (path, expected, was_created) in [
            ("/a/up/made", "/made", true),
            ("../../a/./top/..", "/a", false),
            ("/a/dangling", "/run/resolv.conf", true),
            ("a/up", "/", false),
        ] {
            let resolved = resolve(&root, path.as_ref(), Some(Create::default())).unwrap();
            assert_eq!(resolved.path, Path::new(expected));
            assert_eq!(resolved.was_created, was_created, "{path}");
        }
        assert!(root.join("run/resolv.conf").is_file() && !outside.path().join("made").exists());
        let errno = |path: &str| resolve(&root, path.as_ref(), None).err().unwrap().raw_os_error();
        assert_eq!([errno("a/loop"), errno("absent")], [Some(libc::ELOOP), Some(libc::ENOENT)]);
    }
}
