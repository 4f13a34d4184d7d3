//! Unix sockets with paths: connecting to them, and listeners that remove their files.

use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::fs::Mode;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

/// How long to wait for a process that has just started to begin listening.
const LISTEN_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(25);

/// Whether a failure to connect only means that nothing listens yet.
pub fn is_not_listening(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused)
}

/// Retries `connect` for up to two seconds while nothing listens.
pub fn await_listener<T>(mut connect: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + LISTEN_TIMEOUT;
    loop {
        match connect() {
            Err(error) if is_not_listening(&error) && Instant::now() < deadline => {}
            outcome => return outcome,
        }
        std::thread::sleep(RETRY_INTERVAL);
    }
}

/// A non-blocking listener whose file is removed on drop.
#[derive(Debug)]
pub struct SocketFile {
    listener: UnixListener,
    path: PathBuf,
    owns_file: AtomicBool,
}

/// Listeners that another process has handed over, by their absolute paths.
#[derive(Clone, Debug, Default)]
pub struct Inherited(pub Vec<Arc<SocketFile>>);

impl Inherited {
    /// The listener for `path`, or else a new one from `bind`.
    pub fn or_bind(
        &self,
        path: &Path,
        bind: impl FnOnce(&Path) -> io::Result<SocketFile>,
    ) -> io::Result<Arc<SocketFile>> {
        let absolute = std::path::absolute(path)?;
        match self.0.iter().find(|socket| socket.path == absolute) {
            Some(socket) => Ok(socket.clone()),
            None => bind(path).map(Arc::new),
        }
    }
}

impl SocketFile {
    /// Wraps another process's listener, whose file is still [that process's](Self::set_owns_file).
    pub fn inherit(listener: OwnedFd, path: PathBuf) -> Self {
        Self { listener: listener.into(), path, owns_file: false.into() }
    }

    /// Sets whether a drop removes the file.
    pub fn set_owns_file(&self, owns_file: bool) {
        self.owns_file.store(owns_file, Relaxed);
    }

    /// Listens at `path`, replacing a stale socket. A socket with a listener gives `AddrInUse`, and
    /// any other file `AlreadyExists`.
    pub fn bind(path: &Path) -> io::Result<Self> {
        Self::bind_as(path, SocketType::STREAM)
    }

    /// Like [`bind`](Self::bind), but only the socket's owner can connect.
    pub fn bind_private(path: &Path) -> io::Result<Self> {
        let socket = new_socket(SocketType::STREAM)?;
        // `bind` creates the socket's file with the mode of the fd.
        rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
        Self::listen(socket, path)
    }

    /// Like [`bind`](Self::bind), for any connection-oriented socket type.
    pub fn bind_as(path: &Path, socket_type: SocketType) -> io::Result<Self> {
        Self::listen(new_socket(socket_type)?, path)
    }

    fn listen(listener: OwnedFd, path: &Path) -> io::Result<Self> {
        let address = address(path)?;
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
        let absolute = std::path::absolute(path)?;
        net::bind(&listener, &address)?;
        let socket = Self { listener: listener.into(), path: absolute, owns_file: true.into() };
        // Linux caps the backlog at `net.core.somaxconn`.
        net::listen(&socket.listener, i32::MAX)?;
        Ok(socket)
    }

    /// The absolute path of the socket's file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The listening socket.
    pub fn listener(&self) -> &UnixListener {
        &self.listener
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.owns_file.load(Relaxed) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// The address of the socket at `path`, or an error with advice if the path can't be one.
pub fn address(path: &Path) -> io::Result<SocketAddrUnix> {
    let advice = "a socket's path has at most 107 bytes and no NUL; choose another";
    SocketAddrUnix::new(path).map_err(|_| io::Error::new(io::ErrorKind::InvalidInput, advice))
}

fn new_socket(socket_type: SocketType) -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(net::socket_with(AddressFamily::UNIX, socket_type, flags, None)?)
}

/// Connects without blocking: a listener with a full backlog gives `WouldBlock`.
pub fn connect(path: &Path) -> io::Result<UnixStream> {
    connect_as(path, SocketType::STREAM).map(Into::into)
}

/// Like [`connect`], for a socket of any type.
pub fn connect_as(path: &Path, socket_type: SocketType) -> io::Result<OwnedFd> {
    let socket = new_socket(socket_type)?;
    net::connect(&socket, &address(path)?)?;
    Ok(socket)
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
