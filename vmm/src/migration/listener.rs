//! Waits for a migration's sender.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use ringlet_sys::socket_file::SocketFile;
use rustix::event::PollFlags;

use super::MigrationTls;
use super::address::Address;
use super::link::Link;
use super::socket::{Canceller, Socket};
#[cfg(feature = "migration-tls")]
use super::tls;
use crate::error::{Error, Result};

enum Endpoint {
    Unix(SocketFile),
    Tcp(TcpListener),
}

/// A socket at which a VM can [arrive](crate::VmBuilder::from_migration).
pub struct MigrationListener {
    endpoint: Endpoint,
    #[cfg(feature = "migration-tls")]
    tls: Option<tls::Server>,
    canceller: Arc<Canceller>,
}

impl MigrationListener {
    /// Listens at `unix:PATH`, where only this user can connect, or at `tcp:HOST:PORT`, which needs `tls`.
    pub fn bind(url: &str, tls: Option<MigrationTls>) -> Result<Self> {
        let address = Address::parse(url, tls.as_ref())?;
        #[cfg(feature = "migration-tls")]
        let tls = match &tls {
            Some(MigrationTls::Directory(directory)) => Some(tls::Server::new(directory)?),
            _ => None,
        };
        let endpoint = match address {
            Address::Unix(path) => SocketFile::bind_private(path).map(Endpoint::Unix),
            Address::Tcp { host, port, .. } => {
                TcpListener::bind((host, port)).and_then(|listener| {
                    listener.set_nonblocking(true).map(|()| Endpoint::Tcp(listener))
                })
            }
        };
        Ok(Self {
            endpoint: endpoint.map_err(Error::unusable("a migration's address", url.as_ref()))?,
            #[cfg(feature = "migration-tls")]
            tls,
            canceller: Canceller::new().map_err(Error::receiving)?,
        })
    }

    /// The TCP address, with the port that the host has chosen if that was 0.
    pub fn tcp_address(&self) -> Option<SocketAddr> {
        match &self.endpoint {
            Endpoint::Unix(_) => None,
            Endpoint::Tcp(listener) => listener.local_addr().ok(),
        }
    }

    /// From any thread, fails the wait for a VM, and any migration that has come through this listener
    /// but is not complete. The listener is then of no further use.
    pub fn cancel(&self) {
        self.canceller.cancel();
    }

    /// Waits for a sender that has a right to be one, and that has sent something.
    pub(super) fn accept(&self) -> io::Result<Link> {
        loop {
            let socket = match self.accept_socket() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                socket => socket?,
            };
            // A script that waits for the port to open, or a port scan, must not end the wait.
            match self.open_link(socket) {
                Ok(link) => return Ok(link),
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {}
                Err(error) => {
                    ringlet_sys::warn_limited!("turned a migration's sender away: {error}")
                }
            }
        }
    }

    fn open_link(&self, socket: Socket) -> io::Result<Link> {
        #[cfg(feature = "migration-tls")]
        if let Some(tls) = &self.tls {
            return tls.accept(socket);
        }
        let mut link = Link::new(socket);
        link.await_input().map(|()| link)
    }

    fn accept_socket(&self) -> io::Result<Socket> {
        let canceller = self.canceller.clone();
        match &self.endpoint {
            Endpoint::Unix(file) => {
                canceller.wait(file.listener(), PollFlags::IN, None)?;
                Socket::new(file.listener().accept()?.0, canceller)
            }
            Endpoint::Tcp(listener) => {
                canceller.wait(listener, PollFlags::IN, None)?;
                let (stream, _) = listener.accept()?;
                stream.set_nodelay(true)?;
                Socket::new(stream, canceller)
            }
        }
    }
}
