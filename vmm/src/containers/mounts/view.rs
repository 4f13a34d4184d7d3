//! The container's files as an engine finds them, through /proc/PID/root or the mount namespace.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;
use std::{env, fs, io};

use libc::{
    MOUNT_ATTR_NODEV, MOUNT_ATTR_NOEXEC, MOUNT_ATTR_NOSUID, MOUNT_ATTR_NOSYMFOLLOW,
    MOUNT_ATTR_RDONLY,
};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, UnmountFlags};
use rustix::thread::UnshareFlags;

use super::tree::{self, Found};
use super::{EMPTY, VIEW};
use crate::sys;

/// A guest writes these files, so the host must never run one, load one as a library, or take one
/// for a device.
const INERT: u64 = MOUNT_ATTR_NOEXEC | MOUNT_ATTR_NODEV | MOUNT_ATTR_NOSUID;

/// Shows the mount `files` at `target` too.
pub fn add(files: impl AsFd, target: &Found) -> io::Result<()> {
    let copy = tree::copy(files, "".as_ref(), true)?;
    sys::mount_setattr(&copy, true, INERT, 0).and_then(|()| tree::attach(copy, target))
}

fn new_tmpfs() -> io::Result<OwnedFd> {
    let context = mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    mount::fsconfig_set_string(&context, "mode", "755")?;
    mount::fsconfig_create(&context)?;
    let flags = MountAttrFlags::from_bits_retain(INERT as u32);
    Ok(mount::fsmount(context, FsMountFlags::FSMOUNT_CLOEXEC, flags)?)
}

/// Mounts an empty tmpfs in place of a file system that only the guest has.
pub fn add_placeholder(target: &Found) -> io::Result<OwnedFd> {
    let placeholder = new_tmpfs()?;
    tree::attach(&placeholder, target).map(|()| placeholder)
}

/// The name shows in the error of an engine that copies a directory with this file in it.
const MARKER: &str = "files-here-are-only-in-the-VM.use-exec-and-tar";

/// Makes a `placeholder` read-only, and puts an unreadable file in each of its directories. A copy
/// into or out of a guest-only file system then fails, instead of silently losing the files.
pub fn seal_placeholder(placeholder: &OwnedFd) -> io::Result<()> {
    mark_directories(placeholder)?;
    sys::mount_setattr(placeholder, false, MOUNT_ATTR_RDONLY, 0)
}

fn mark_directories(directory: &OwnedFd) -> io::Result<()> {
    let path = std::path::PathBuf::from(format!("/proc/self/fd/{}/.", directory.as_raw_fd()));
    for entry in fs::read_dir(&path)? {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let resolve = ResolveFlags::NO_XDEV | ResolveFlags::NO_SYMLINKS;
        match openat2(directory, entry?.file_name(), flags, Mode::empty(), resolve) {
            Ok(subdirectory) => mark_directories(&subdirectory)?,
            // A mount point, or a file.
            Err(Errno::XDEV | Errno::NOTDIR) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    // No mode bits stop root, and rootless podman skips files that give EACCES. This file has no
    // read operation, so reading it gives EINVAL to everyone.
    let unreadable = tree::copy(CWD, "/proc/self/clear_refs".as_ref(), false)?;
    sys::mount_setattr(&unreadable, false, INERT | MOUNT_ATTR_RDONLY, 0)?;
    let file = tree::Missing { is_directory: false, owner: (None, None) };
    tree::attach(unreadable, &tree::find(&path, MARKER.as_ref(), Some(file))?)
}

/// Gives the view a /proc with what `ps` and its kind need to list the caller, which is process 1,
/// and with none of the host's settings.
fn add_proc(stage: &Path) -> io::Result<()> {
    let (scratch, view) = (stage.join(EMPTY), stage.join(VIEW));
    mount::mount("proc", &scratch, "proc", MountFlags::empty(), None)?;
    let own = tree::copy(CWD, &scratch.join("1"), false)?;
    // Its links lead to this program and its libraries.
    sys::mount_setattr(&own, false, INERT | MOUNT_ATTR_RDONLY | MOUNT_ATTR_NOSYMFOLLOW, 0)?;
    let stat = fs::read_to_string(scratch.join("stat"))?;
    let boot_time = stat.lines().find(|line| line.starts_with("btime ")).unwrap_or_default();

    mount::mount("proc", &scratch, "tmpfs", MountFlags::empty(), c"mode=555")?;
    fs::write(scratch.join("stat"), format!("{boot_time}\n"))?;
    fs::create_dir(scratch.join("1"))?;
    tree::attach(own, &tree::find(&scratch, "1".as_ref(), None)?)?;
    let proc = tree::copy(CWD, &scratch, true)?;
    sys::mount_setattr(&proc, true, INERT | MOUNT_ATTR_RDONLY, 0)?;
    tree::attach(proc, &tree::find(&view, "proc".as_ref(), None)?)
}

/// Makes the view in `stage` the root of a new mount namespace, for process 1 of a PID namespace.
pub fn enter(stage: &Path) -> io::Result<()> {
    sys::unshare(UnshareFlags::NEWNS)?;
    // A container may have no /proc, and a runtime that is in a container itself may mount none.
    // Engines then list no process.
    drop(add_proc(stage));
    env::set_current_dir(stage.join(VIEW))?;
    match rustix::process::pivot_root(".", ".") {
        Ok(()) => mount::unmount(".", UnmountFlags::DETACH)?,
        // The host's root is an initramfs, which can only be covered.
        Err(rustix::io::Errno::INVAL) => {
            mount::mount_move(".", "/")?;
            rustix::process::chroot(".")?;
        }
        Err(error) => return Err(error.into()),
    }
    env::set_current_dir("/")
}
