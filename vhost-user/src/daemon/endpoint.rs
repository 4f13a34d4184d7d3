//! The socket at which a daemon gets its frontends.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ringlet_sys::socket_file::SocketFile;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::net::{AddressFamily, SocketType, sockopt};

/// A listening socket, or a single connection.
pub struct Endpoint {
    source: Source,
    /// The socket's file, if this process created it and so must remove it.
    pub(super) file: Option<SocketFile>,
}

enum Source {
    Listener(UnixListener),
    Connection(Option<UnixStream>),
}

impl Endpoint {
    /// Listens at `path`, replacing a stale socket but never one that has a listener.
    pub fn listen(path: &Path) -> Result<Self> {
        let file = SocketFile::bind(path);
        let file = file.with_context(|| format!("can't listen at {}", path.display()))?;
        Ok(Self { source: Source::Listener(file.listener().try_clone()?), file: Some(file) })
    }

    pub(super) fn inherit(number: RawFd) -> Result<Self> {
        let socket = ringlet_sys::inherited_fd(number)?;
        ensure!(
            sockopt::socket_domain(&socket) == Ok(AddressFamily::UNIX)
                && sockopt::socket_type(&socket) == Ok(SocketType::STREAM),
            "descriptor {number} is not a Unix stream socket"
        );
        let source = if sockopt::socket_acceptconn(&socket)? {
            Source::Listener(socket.into())
        } else {
            Source::Connection(Some(socket.into()))
        };
        Ok(Self { source, file: None })
    }

    pub(super) fn listens(&self) -> bool {
        matches!(self.source, Source::Listener(_))
    }

    /// The journal's default path, beside the socket, if the socket has a path.
    pub fn journal_path(&self) -> Option<PathBuf> {
        let Source::Listener(listener) = &self.source else { return None };
        Some(listener.local_addr().ok()?.as_pathname()?.with_added_extension("journal"))
    }

    /// Waits for the next frontend. Returns `None` if `stop` becomes readable, or if the single
    /// connection has been served.
    pub(super) fn accept(&mut self, stop: BorrowedFd) -> io::Result<Option<UnixStream>> {
        let listener = match &mut self.source {
            Source::Listener(listener) => listener,
            Source::Connection(connection) => return Ok(connection.take()),
        };
        let mut events =
            [stop, listener.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        retry_on_intr(|| poll(&mut events, None))?;
        if !events[0].revents().is_empty() {
            return Ok(None);
        }
        let (connection, _) = listener.accept()?;
        Ok(Some(connection))
    }
}
