//! On an emulated host: mounts the outer machine's file server, and relays its FUSE messages.

use std::ffi::{CString, OsString};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::thread;

use ringlet_agent::protocol::FILES_PORT;
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, unmount};

use crate::error::Context;
use crate::transport;

/// Where the whole file system is mounted until its directories have been bound into place.
const TEMPORARY_MOUNT: &str = "/dev/files";
/// A read from /dev/fuse needs room for the largest request: a write of 1 MiB, with its headers.
const MAX_MESSAGE_LEN: usize = (1 << 20) + 4096;
const REPLY_HEADER_LEN: usize = 16;

fn relay_requests(mut fuse: File, mut port: File) -> io::Result<()> {
    let mut buffer = vec![0; MAX_MESSAGE_LEN];
    loop {
        match fuse.read(&mut buffer) {
            Ok(len) => port.write_all(&buffer[..len])?,
            // The request was interrupted before it could be read.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::NOENT) => {}
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

fn relay_replies(mut port: File, mut fuse: File) -> io::Result<()> {
    let mut buffer = vec![0; MAX_MESSAGE_LEN];
    loop {
        port.read_exact(&mut buffer[..REPLY_HEADER_LEN])?;
        let len = u32::from_le_bytes([buffer[0], buffer[1], buffer[2], buffer[3]]) as usize;
        port.read_exact(buffer.get_mut(REPLY_HEADER_LEN..len).ok_or(io::ErrorKind::InvalidData)?)?;
        // This fails if the request has been interrupted.
        let _ = fuse.write(&buffer[..len]);
    }
}

/// Mounts the server's version of each directory over the local one.
pub fn mount_over(directories: &[OsString]) -> io::Result<()> {
    let port = transport::serial_port(FILES_PORT)?;
    let fuse = File::options().read(true).write(true).open("/dev/fuse");
    let fuse = fuse.context("open /dev/fuse (the kernel needs CONFIG_FUSE_FS)")?;
    let options = format!(
        "fd={},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions",
        fuse.as_raw_fd()
    );
    fs::create_dir(TEMPORARY_MOUNT)?;
    mount("ringlet", TEMPORARY_MOUNT, "fuse", MountFlags::empty(), &*CString::new(options)?)?;
    let fuse_reader = fuse.try_clone()?;
    let port_writer = port.try_clone()?;
    thread::Builder::new().spawn(move || relay_requests(fuse_reader, port_writer))?;
    thread::Builder::new().spawn(move || relay_replies(port, fuse))?;

    for directory in directories.iter().map(Path::new) {
        let source =
            Path::new(TEMPORARY_MOUNT).join(directory.strip_prefix("/").unwrap_or(directory));
        if directory.starts_with("/dev") {
            // The emulated host has its own /dev, which lacks the mount point.
            fs::create_dir_all(directory)?;
        }
        match mount_bind(&source, directory) {
            // The outer machine's user may not enter the directory, or it has just been removed.
            Ok(()) | Err(Errno::ACCESS | Errno::NOENT) => {}
            Err(error) => return Err(error).context(format_args!("mount {}", directory.display())),
        }
    }
    unmount(TEMPORARY_MOUNT, UnmountFlags::DETACH)?;
    fs::remove_dir(TEMPORARY_MOUNT)
}
