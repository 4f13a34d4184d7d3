//! Where the host's ends of connections come from.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::event::epoll::EventFlags;

use crate::{Poller, SocketFile, event, socket_file};

pub(super) struct Host {
    socket: Option<(SocketFile, PathBuf)>,
    /// Clients from this process, and the event that announces them.
    local_clients: Mutex<VecDeque<UnixStream>>,
    local_client_added: Arc<OwnedFd>,
    /// Streams that wait for the guest's next connection to a port.
    expected: Mutex<HashMap<u32, UnixStream>>,
}

impl Host {
    pub(super) fn new(socket: Option<&Path>) -> io::Result<Self> {
        let bind = |path: &Path| SocketFile::bind(path).map(|file| (file, path.to_owned()));
        Ok(Self {
            socket: socket.map(bind).transpose()?,
            local_clients: Mutex::default(),
            local_client_added: event::new()?,
            expected: Mutex::default(),
        })
    }

    /// Has `poller` report `token` when there may be a client to accept.
    pub(super) fn watch(&self, poller: &Poller, token: u32) -> io::Result<()> {
        if let Some((socket, _)) = &self.socket {
            poller.watch(socket.listener(), token, EventFlags::IN)?;
        }
        poller.watch(&self.local_client_added, token, EventFlags::IN)
    }

    /// The next client that wants to reach the guest, or `WouldBlock`.
    pub(super) fn accept(&self) -> io::Result<UnixStream> {
        match (self.local_clients.lock().pop_front(), &self.socket) {
            (Some(client), _) => Ok(client),
            (None, Some((socket, _))) => Ok(socket.listener().accept()?.0),
            (None, None) => Err(io::ErrorKind::WouldBlock.into()),
        }
    }

    /// Reaches whoever listens on the host's `port`.
    pub(super) fn connect(&self, port: u32) -> io::Result<UnixStream> {
        if let Some(stream) = self.expected.lock().remove(&port) {
            return Ok(stream);
        }
        let (_, base) = self.socket.as_ref().ok_or(io::ErrorKind::ConnectionRefused)?;
        let mut path = base.clone().into_os_string();
        path.push(format!("_{port}"));
        socket_file::connect(path.as_ref())
    }
}

/// Makes connections with the guest from inside the process. It does not keep the device alive,
/// and its streams end when the device is dropped.
#[derive(Clone)]
pub struct Connector(Weak<Host>);

impl Connector {
    pub(super) fn new(host: &Arc<Host>) -> Self {
        Self(Arc::downgrade(host))
    }

    fn host(&self) -> io::Result<Arc<Host>> {
        Ok(self.0.upgrade().ok_or(io::ErrorKind::NotConnected)?)
    }

    /// Connects to a listener in the guest, and waits for its answer.
    pub fn connect(&self, port: u32) -> io::Result<UnixStream> {
        let (mut ours, devices) = UnixStream::pair()?;
        ours.write_all(format!("CONNECT {port}\n").as_bytes())?;
        {
            let host = self.host()?;
            host.local_clients.lock().push_back(devices);
            event::signal(&host.local_client_added)?;
        }
        // Byte by byte, so that nothing after the reply is consumed.
        let mut byte = [0];
        while byte != *b"\n" {
            ours.read_exact(&mut byte).map_err(|_| io::ErrorKind::ConnectionRefused)?;
        }
        Ok(ours)
    }

    /// A stream that will be joined to the guest's next connection to the host's `port`.
    pub fn expect(&self, port: u32) -> io::Result<UnixStream> {
        let (ours, devices) = UnixStream::pair()?;
        self.host()?.expected.lock().insert(port, devices);
        Ok(ours)
    }
}
