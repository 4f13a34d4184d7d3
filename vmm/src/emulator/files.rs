//! This machine's files on an emulated host.
//!
//! QEMU's 9p is the root, but it loses track of hard links and has no locks, pipes or sockets. So
//! Ringlet's own file server covers every directory that users keep their work in. It speaks FUSE
//! over a serial port. As a vhost-user daemon it would write to memory behind QEMU's back, and QEMU
//! would go on running the code that it had translated from the old bytes.

use std::ffi::OsString;
use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

use ringlet_devices::fs::{Fs, IdMap, Options, Owners};
use ringlet_sys::threads;
use rustix::process::{getegid, geteuid};

/// The emulated host's own directories, and those of programs, for which 9p is enough.
const NOT_SERVED: [&str; 7] = ["boot", "dev", "etc", "lost+found", "proc", "sys", "usr"];

/// The directories that the server is to cover, which include all of `shares`.
pub fn directories<'a>(shares: impl Iterator<Item = &'a Path>) -> Vec<OsString> {
    let top_level = std::fs::read_dir("/").into_iter().flatten().flatten();
    let top_level = top_level
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .filter(|entry| !NOT_SERVED.iter().any(|name| entry.file_name() == *name));
    let mut directories: Vec<PathBuf> = top_level.map(|entry| entry.path()).collect();
    for share in shares.flat_map(Path::canonicalize) {
        let is_covered = directories.iter().any(|directory| share.starts_with(directory));
        // The emulated host needs its own kernel's file systems, and nothing can be mounted over `/`.
        let is_kernel_fs = ["/dev", "/proc", "/sys"].iter().any(|own| share.starts_with(own))
            && !share.starts_with("/dev/shm");
        if !is_covered && !is_kernel_fs && share.parent().is_some() {
            directories.push(share);
        }
    }
    directories.into_iter().map(Into::into).collect()
}

/// Serves the files on a thread, until this is dropped.
pub struct FileServer {
    socket: UnixStream,
    thread: Option<JoinHandle<()>>,
}

impl FileServer {
    /// Also returns the socket for QEMU.
    pub fn start() -> io::Result<(Self, UnixStream)> {
        let mut options = Options { xattr: true, ..Options::default() };
        // Commands are root on the emulated host, and expect to be able to give files away.
        if !geteuid().is_root() {
            options.owners = Owners::Virtual;
            options.users = IdMap::with_root(geteuid().as_raw());
            options.groups = IdMap::with_root(getegid().as_raw());
        }
        let files = Fs::new("files", "/".as_ref(), options)?;
        let (socket, theirs) = UnixStream::pair()?;
        let ours = socket.try_clone()?;
        // An error means that QEMU has ended, and that is reported elsewhere.
        let thread = threads::spawn("ringlet-files", move || drop(files.serve_stream(&ours)))?;
        Ok((Self { socket, thread: Some(thread) }, theirs))
    }
}

impl Drop for FileServer {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
