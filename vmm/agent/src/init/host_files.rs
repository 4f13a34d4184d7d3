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

use crate::{Doing, transport};

const STAGE: &str = "/dev/files";
/// Linux wants room for a write of 1 MiB with its headers.
const MAX_MESSAGE: usize = (1 << 20) + 4096;
const REPLY_HEADER: usize = 16;

fn relay_requests(mut fuse: File, mut port: File) -> io::Result<()> {
    let mut buffer = vec![0; MAX_MESSAGE];
    loop {
        match fuse.read(&mut buffer) {
            Ok(len) => port.write_all(&buffer[..len])?,
            // The request was given up in the meantime.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::NOENT) => {}
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

fn relay_replies(mut port: File, mut fuse: File) -> io::Result<()> {
    let mut buffer = vec![0; MAX_MESSAGE];
    loop {
        port.read_exact(&mut buffer[..REPLY_HEADER])?;
        let len = u32::from_le_bytes([buffer[0], buffer[1], buffer[2], buffer[3]]) as usize;
        port.read_exact(buffer.get_mut(REPLY_HEADER..len).ok_or(io::ErrorKind::InvalidData)?)?;
        // This fails for a request that was given up.
        let _ = fuse.write(&buffer[..len]);
    }
}

/// Covers each of `directories` with the same one from the server.
pub fn mount_over(directories: &[OsString]) -> io::Result<()> {
    let port = transport::serial_port(FILES_PORT)?;
    let fuse = File::options().read(true).write(true).open("/dev/fuse");
    let fuse = fuse.doing("open /dev/fuse (the kernel needs CONFIG_FUSE_FS)")?;
    let options = format!(
        "fd={},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions",
        fuse.as_raw_fd()
    );
    fs::create_dir(STAGE)?;
    mount("ringlet", STAGE, "fuse", MountFlags::empty(), &*CString::new(options)?)?;
    let (fuse_too, port_too) = (fuse.try_clone()?, port.try_clone()?);
    thread::Builder::new().spawn(move || relay_requests(fuse_too, port_too))?;
    thread::Builder::new().spawn(move || relay_replies(port, fuse))?;

    for directory in directories.iter().map(Path::new) {
        let source = Path::new(STAGE).join(directory.strip_prefix("/").unwrap_or(directory));
        if directory.starts_with("/dev") {
            // That is this host's own, and has no such mount point yet.
            fs::create_dir_all(directory)?;
        }
        match mount_bind(&source, directory) {
            // It is closed to the outer user, or has just been removed.
            Ok(()) | Err(Errno::ACCESS | Errno::NOENT) => {}
            Err(error) => return Err(error).doing(format_args!("mount {}", directory.display())),
        }
    }
    unmount(STAGE, UnmountFlags::DETACH)?;
    fs::remove_dir(STAGE)
}
