//! The container's files as an engine finds them, through /proc/PID/root or the mount namespace.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::{env, fs, io};

use libc::{
    MOUNT_ATTR_NODEV, MOUNT_ATTR_NOEXEC, MOUNT_ATTR_NOSUID, MOUNT_ATTR_NOSYMFOLLOW,
    MOUNT_ATTR_RDONLY,
};
use rustix::fs::CWD;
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
