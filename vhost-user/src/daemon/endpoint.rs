//! Where a daemon's front ends come from.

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
    /// The socket's file, if it is this process's to remove.
    pub(super) file: Option<SocketFile>,
}

enum Source {
    Listener(UnixListener),
    Connection(Option<UnixStream>),
}

impl Endpoint {
    /// Listens at `path`, in place of a stale socket but never of a live one.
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
        let source = match sockopt::socket_acceptconn(&socket)? {
            true => Source::Listener(socket.into()),
            false => Source::Connection(Some(socket.into())),
        };
        Ok(Self { source, file: None })
    }

    pub(super) fn listens(&self) -> bool {
        matches!(self.source, Source::Listener(_))
    }

    /// The journal's usual place, beside the socket, if that has a path.
    pub fn journal_path(&self) -> Option<PathBuf> {
        let Source::Listener(listener) = &self.source else { return None };
        Some(listener.local_addr().ok()?.as_pathname()?.with_added_extension("journal"))
    }

    /// Waits for the next front end, unless `stop` becomes readable or none can come.
    pub(super) fn accept(&mut self, stop: BorrowedFd) -> io::Result<Option<UnixStream>> {
        let listener = match &mut self.source {
            Source::Listener(listener) => listener,
            Source::Connection(connection) => return Ok(connection.take()),
        };
        let mut events =
            [stop, listener.as_fd()].map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN));
        retry_on_intr(|| poll(&mut events, None))?;
        events[0].revents().is_empty().then(|| Ok(listener.accept()?.0)).transpose()
    }
}
