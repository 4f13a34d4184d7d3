//! Paths in a tree of files whose symbolic links can't be trusted, and mounts on them.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;
use rustix::mount::{self, MoveMountFlags, OpenTreeFlags};

/// Linux has the same limit.
const MAX_LINKS: usize = 40;

/// What to make where a path leads to nothing, and for whom.
#[derive(Clone, Copy)]
pub struct Missing {
    pub is_directory: bool,
    pub owner: (Option<Uid>, Option<Gid>),
}

/// Where a path has led.
pub struct Found {
    pub file: OwnedFd,
    /// From the tree's root, without links, `.` or `..`.
    pub path: PathBuf,
    pub mode: u32,
    pub is_new: bool,
}

impl Found {
    pub fn is_directory(&self) -> bool {
        FileType::from_raw_mode(self.mode) == FileType::Directory
    }
}

fn open(directory: impl AsFd, name: impl rustix::path::Arg) -> rustix::io::Result<OwnedFd> {
    fs::openat(directory, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

fn make(directory: &OwnedFd, name: &OsString, what: Missing) -> io::Result<OwnedFd> {
    let made = match what.is_directory {
        true => fs::mkdirat(directory, name, Mode::from_raw_mode(0o755)),
        false => fs::mknodat(directory, name, FileType::RegularFile, Mode::from_raw_mode(0o644), 0),
    };
    match made {
        // Another container with the same volume was faster.
        Err(Errno::EXIST) => {}
        Ok(()) if what.owner != (None, None) => {
            fs::chownat(directory, name, what.owner.0, what.owner.1, AtFlags::SYMLINK_NOFOLLOW)?
        }
        other => other?,
    }
    Ok(open(directory, name)?)
}

/// Follows `path` as if `root` were `/`. It opens one name at a time, so no link or rename leads out.
pub fn find(root: &Path, path: &Path, missing: Option<Missing>) -> io::Result<Found> {
    let names_of = |path: &Path| Vec::from_iter(path.iter().rev().map(OsString::from));
    let (root, mut ahead) = (open(fs::CWD, root)?, names_of(path));
    let (mut behind, mut links, mut is_new) = (Vec::<(OsString, OwnedFd)>::new(), 0, false);
    while let Some(name) = ahead.pop() {
        match name.as_encoded_bytes() {
            b"/" => behind.clear(),
            b".." => drop(behind.pop()),
            b"." => {}
            _ => {
                let directory = behind.last().map_or(&root, |(_, file)| file);
                let file = match (open(directory, &name), missing) {
                    (Err(Errno::NOENT), Some(last)) => {
                        is_new = true;
                        let is_directory = last.is_directory || !ahead.is_empty();
                        make(directory, &name, Missing { is_directory, ..last })?
                    }
                    (file, _) => file?,
                };
                if FileType::from_raw_mode(fs::fstat(&file)?.st_mode) != FileType::Symlink {
                    behind.push((name, file));
                } else if links < MAX_LINKS {
                    links += 1;
                    let link = fs::readlinkat(&file, "", Vec::new())?;
                    ahead.extend(names_of(OsString::from_vec(link.into_bytes()).as_ref()));
                } else {
                    return Err(Errno::LOOP.into());
                }
            }
        }
    }
    let path = Path::new("/").join(PathBuf::from_iter(behind.iter().map(|(name, _)| name)));
    let file = behind.pop().map_or(root, |(_, file)| file);
    Ok(Found { mode: fs::fstat(&file)?.st_mode, file, path, is_new })
}

/// A bind mount of `path`, or of `directory` itself if that is empty, which is attached nowhere yet.
pub fn copy(directory: impl AsFd, path: &Path, is_recursive: bool) -> io::Result<OwnedFd> {
    let mut flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    flags.set(OpenTreeFlags::AT_EMPTY_PATH, path == "");
    flags.set(OpenTreeFlags::AT_RECURSIVE, is_recursive);
    Ok(mount::open_tree(directory, path, flags)?)
}

pub fn attach(mount: impl AsFd, target: &Found) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    let is_directory = FileType::from_raw_mode(fs::fstat(&mount)?.st_mode) == FileType::Directory;
    match (is_directory, target.is_directory()) {
        (true, false) => Err(io::Error::other("a directory can't cover a file")),
        (false, true) => Err(io::Error::other("a file can't cover a directory")),
        _ => Ok(mount::move_mount(mount, "", &target.file, "", flags)?),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn no_link_leads_out_of_the_root() {
        let outside = tempfile::tempdir().unwrap();
        let root = outside.path().join("root");
        std::fs::create_dir_all(root.join("a/b")).unwrap();
        for (name, target) in [("a/up", "../../.."), ("a/top", "/a/b"), ("a/loop", "loop")] {
            symlink(target, root.join(name)).unwrap();
        }
        symlink("/run/resolv.conf", root.join("a/dangling")).unwrap();
        let file = Some(Missing { is_directory: false, owner: (None, None) });
        for (path, expected, is_new) in [
            ("/a/up/made", "/made", true),
            ("../../a/./top/..", "/a", false),
            ("/a/dangling", "/run/resolv.conf", true),
            ("a/up", "/", false),
        ] {
            let found = find(&root, path.as_ref(), file).unwrap();
            assert_eq!((found.path.to_str().unwrap(), found.is_new), (expected, is_new));
        }
        assert!(root.join("run/resolv.conf").is_file() && !outside.path().join("made").exists());
        let errno = |path: &str| find(&root, path.as_ref(), None).err().unwrap().raw_os_error();
        assert_eq!([errno("a/loop"), errno("absent")], [Some(libc::ELOOP), Some(libc::ENOENT)]);
    }
}
