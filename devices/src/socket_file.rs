//! A listening Unix socket that cleans up after itself, and after a crashed predecessor.

use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

/// A non-blocking listener whose file is removed on drop.
#[derive(Debug)]
pub struct SocketFile {
    listener: UnixListener,
    path: PathBuf,
}

impl SocketFile {
    /// Listens at `path`. A socket that nobody listens on is replaced. A live one gives
    /// `AddrInUse`, and any other file `AlreadyExists`.
    pub fn bind(path: &Path) -> io::Result<Self> {
        if let Ok(existing) = fs::symlink_metadata(path) {
            if !existing.file_type().is_socket() {
                let advice = "a file that is no socket is in the way; choose another path";
                return Err(io::Error::new(io::ErrorKind::AlreadyExists, advice));
            }
            if !connect(path).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused) {
                let advice = "it is in use; stop its listener, or choose another path";
                return Err(io::Error::new(io::ErrorKind::AddrInUse, advice));
            }
            fs::remove_file(path)?;
        }
        let socket = Self { path: std::path::absolute(path)?, listener: UnixListener::bind(path)? };
        socket.listener.set_nonblocking(true)?;
        Ok(socket)
    }

    /// The socket.
    pub fn listener(&self) -> &UnixListener {
        &self.listener
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Connects without blocking: a listener with a full backlog gives `WouldBlock`.
pub fn connect(path: &Path) -> io::Result<UnixStream> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(socket.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replaces_only_a_stale_socket() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("socket");
        drop(UnixListener::bind(&path).unwrap());

        let live = SocketFile::bind(&path).unwrap();
        assert_eq!(SocketFile::bind(&path).unwrap_err().kind(), io::ErrorKind::AddrInUse);
        UnixStream::connect(&path).unwrap();
        drop(live);
        assert!(!path.exists());

        fs::write(&path, "precious").unwrap();
        assert_eq!(SocketFile::bind(&path).unwrap_err().kind(), io::ErrorKind::AlreadyExists);
        assert_eq!(fs::read(&path).unwrap(), b"precious");
    }
}
