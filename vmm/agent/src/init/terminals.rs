//! Each container has a devpts of its own, so that it can't open the terminals of another.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::mount::{UnmountFlags, unmount};
use rustix::stdio;

use crate::mounts::mount_new;

pub const DEVPTS_OPTIONS: &str = "gid=5,mode=620,ptmxmode=666";

/// Where the guest has the devpts of the container with this number.
pub fn path_of(container: u64) -> PathBuf {
    format!("/dev/.pts{container}").into()
}

pub fn create(container: u64) -> io::Result<()> {
    mount_new("devpts", DEVPTS_OPTIONS, path_of(container))
}

pub fn remove(container: u64) {
    let _ = unmount(path_of(container), UnmountFlags::DETACH);
    let _ = fs::remove_dir(path_of(container));
}

fn open(path: &Path, flags: i32) -> io::Result<File> {
    File::options().read(true).write(true).custom_flags(libc::O_NOCTTY | flags).open(path)
}

/// Opens a new pty in the devpts of a container, or in the guest's own.
pub fn open_master(container: Option<u64>) -> io::Result<OwnedFd> {
    Ok(open(&container.map_or("/dev".into(), path_of).join("ptmx"), 0)?.into())
}

/// Opens this process's terminal again through the container's /dev/pts, where `ttyname` looks for it.
pub fn reopen_stdio() -> io::Result<()> {
    let streams: [(_, fn(File) -> _); 3] = [
        (stdio::stdin(), stdio::dup2_stdin),
        (stdio::stdout(), stdio::dup2_stdout),
        (stdio::stderr(), stdio::dup2_stderr),
    ];
    for (stream, replace) in streams.into_iter().filter(|(fd, _)| rustix::termios::isatty(fd)) {
        let terminal = rustix::fs::fstat(stream)?;
        let is_same =
            |found: fs::Metadata| (found.dev(), found.ino()) == (terminal.st_dev, terminal.st_ino);
        // The container may have no devpts, or may have put something else there.
        let path = PathBuf::from(format!("/dev/pts/{}", rustix::fs::minor(terminal.st_rdev)));
        if path.symlink_metadata().is_ok_and(is_same)
            && let Ok(file) = open(&path, libc::O_NOFOLLOW)
            && file.metadata().is_ok_and(is_same)
        {
            replace(file)?;
        }
    }
    Ok(())
}
