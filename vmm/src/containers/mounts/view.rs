//! The view: the container's file tree as an engine finds it, through /proc/PID/root or the proxy's
//! mount namespace.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use libc::{
    MOUNT_ATTR_NODEV, MOUNT_ATTR_NOEXEC, MOUNT_ATTR_NOSUID, MOUNT_ATTR_NOSYMFOLLOW,
    MOUNT_ATTR_RDONLY,
};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, UnmountFlags};
use rustix::thread::UnshareFlags;

use super::fd::{self, Create, Resolved};
use super::layout::{EMPTY, VIEW};
use crate::containers::sys;

/// The guest writes these files, so the host must never execute them, load them as libraries or open
/// them as devices.
pub const UNTRUSTED: u64 = MOUNT_ATTR_NOEXEC | MOUNT_ATTR_NODEV | MOUNT_ATTR_NOSUID;
/// The name of an unreadable file. Engines show the name in their error message.
const MARKER: &str = "files-here-are-only-in-the-VM.use-exec-and-tar";

/// Binds `mount` into the view at `target`.
pub fn bind(mount: impl AsFd, target: &Resolved) -> io::Result<()> {
    let copy = fd::bind_fd(mount, true)?;
    sys::mount_setattr(&copy, true, UNTRUSTED, 0)?;
    fd::attach(copy, target)
}

/// A tmpfs that takes the place of a guest-only file system, and holds the mount points below it.
pub struct Placeholder {
    mount: OwnedFd,
    needs_markers: bool,
}

impl Placeholder {
    pub fn mount(fs_type: &str, target: &Resolved) -> io::Result<Self> {
        let context = mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        mount::fsconfig_set_string(&context, "mode", "755")?;
        mount::fsconfig_create(&context)?;
        let flags = MountAttrFlags::from_bits_retain(UNTRUSTED as u32);
        let mount = mount::fsmount(context, FsMountFlags::FSMOUNT_CLOEXEC, flags)?;
        fd::attach(&mount, target)?;
        // `podman top` would take a marker in /dev/pts for a terminal.
        Ok(Self { mount, needs_markers: fs_type != "devpts" })
    }

    /// Makes copies fail instead of silently losing files. A copy into the placeholder fails because it is
    /// read-only, and a copy out of it because each directory has an unreadable marker file.
    pub fn seal(&self) -> io::Result<()> {
        if self.needs_markers {
            add_markers(&self.mount)?;
        }
        fd::make_read_only(&self.mount, false)
    }
}

fn add_markers(directory: &OwnedFd) -> io::Result<()> {
    let path = PathBuf::from(format!("/proc/self/fd/{}/.", directory.as_raw_fd()));
    for entry in fs::read_dir(&path)? {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let resolve = ResolveFlags::NO_XDEV | ResolveFlags::NO_SYMLINKS;
        match openat2(directory, entry?.file_name(), flags, Mode::empty(), resolve) {
            Ok(subdirectory) => add_markers(&subdirectory)?,
            // A mount point, or a file.
            Err(Errno::XDEV | Errno::NOTDIR) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    // Mode bits don't stop root, and rootless podman skips files that give EACCES. This procfs file has
    // no read operation, so reading it fails with EINVAL instead.
    let unreadable = fd::bind_path("/proc/self/clear_refs".as_ref(), false)?;
    sys::mount_setattr(&unreadable, false, UNTRUSTED | MOUNT_ATTR_RDONLY, 0)?;
    fd::attach(unreadable, &fd::resolve(&path, MARKER.as_ref(), Some(Create::default()))?)
}

/// Gives the view a /proc with only what `ps` needs to list the caller, which is PID 1. A whole procfs
/// would expose the host's settings.
fn add_proc(staging: &Path) -> io::Result<()> {
    let scratch = staging.join(EMPTY);
    mount::mount("proc", &scratch, "proc", MountFlags::empty(), None)?;
    let own_directory = fd::bind_path(&scratch.join("1"), false)?;
    // The magic links in there lead to the runtime's executable and libraries on the host.
    let attributes = UNTRUSTED | MOUNT_ATTR_RDONLY | MOUNT_ATTR_NOSYMFOLLOW;
    sys::mount_setattr(&own_directory, false, attributes, 0)?;
    let stat = fs::read_to_string(scratch.join("stat"))?;
    let boot_time = stat.lines().find(|line| line.starts_with("btime ")).unwrap_or_default();

    mount::mount("proc", &scratch, "tmpfs", MountFlags::empty(), c"mode=555")?;
    fs::write(scratch.join("stat"), format!("{boot_time}\n"))?;
    fs::create_dir(scratch.join("1"))?;
    fd::attach(own_directory, &fd::resolve(&scratch, "1".as_ref(), None)?)?;
    let proc = fd::bind_path(&scratch, true)?;
    sys::mount_setattr(&proc, true, UNTRUSTED | MOUNT_ATTR_RDONLY, 0)?;
    fd::attach(proc, &fd::resolve(&staging.join(VIEW), "proc".as_ref(), None)?)
}

/// Enters a new mount namespace whose root is the view. The caller must be PID 1 of its PID namespace.
pub fn enter_view(staging: &Path) -> io::Result<()> {
    sys::unshare(UnshareFlags::NEWNS)?;
    // This fails if the container has no /proc, or if the runtime is itself in a container that may not
    // mount procfs. Engines then list no processes.
    let _ = add_proc(staging);
    env::set_current_dir(staging.join(VIEW))?;
    match rustix::process::pivot_root(".", ".") {
        Ok(()) => mount::unmount(".", UnmountFlags::DETACH)?,
        // The host's root is an initramfs, which can be overmounted but not pivoted away from.
        Err(Errno::INVAL) => {
            mount::mount_move(".", "/")?;
            rustix::process::chroot(".")?;
        }
        Err(errno) => return Err(errno.into()),
    }
    env::set_current_dir("/")
}
