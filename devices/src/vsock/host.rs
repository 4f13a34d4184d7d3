//! The host's side of connection setup: the sockets at which the device listens, and the listeners
//! that a guest can reach.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use ringlet_sys::socket_file::{self, Inherited, SocketFile};
use rustix::net::{self, SocketFlags, accept_with};
use tokio::sync::mpsc;

use super::client::Client;
use super::endpoints::{Datagrams, Endpoint, Framed, Local, Stream};
use super::notifier::Notifier;
use super::packet::SocketType;
use super::pipe::Pipe;
use super::{Error, Forward};

/// An in-process listener for the guest's `SOCK_STREAM` connections.
pub(super) enum Service {
    Listener(mpsc::Sender<Pipe>),
    Once(OwnedFd),
}

impl Service {
    fn is_closed(&self) -> bool {
        matches!(self, Self::Listener(queue) if queue.is_closed())
    }
}

/// A socket at which the device listens.
pub(super) struct HostListener {
    pub(super) socket: Arc<SocketFile>,
    /// The guest port and socket type to forward to, or `None` if each client sends a `CONNECT`
    /// line.
    target: Option<(u32, SocketType)>,
}

fn unix_type(socket_type: SocketType) -> net::SocketType {
    match socket_type {
        SocketType::Stream => net::SocketType::STREAM,
        SocketType::Seqpacket => net::SocketType::SEQPACKET,
    }
}

/// The endpoint for a Unix socket that has the same type as the guest's socket.
fn plain_endpoint(socket: OwnedFd, socket_type: SocketType) -> Box<dyn Endpoint> {
    match socket_type {
        SocketType::Stream => Box::new(Stream(socket)),
        SocketType::Seqpacket => Box::new(Datagrams::new(socket)),
    }
}

impl HostListener {
    fn open(
        path: &Path,
        target: Option<(u32, SocketType)>,
        inherited: &Inherited,
    ) -> Result<Self, Error> {
        let socket_type =
            unix_type(target.map_or(SocketType::Stream, |(_, socket_type)| socket_type));
        let socket = inherited.or_bind(path, |path| SocketFile::bind_as(path, socket_type));
        Ok(Self { socket: socket.map_err(Error::at(path))?, target })
    }

    /// The next client, or `WouldBlock`.
    pub(super) fn accept(&self) -> io::Result<Client> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = accept_with(self.socket.listener(), flags)?;
        Ok(match self.target {
            Some((port, kind)) => {
                Client::Forwarded { endpoint: plain_endpoint(socket, kind), port }
            }
            None => Client::NeedsHandshake(socket),
        })
    }
}

pub(super) struct Host {
    pub(super) listeners: Vec<HostListener>,
    pub(super) notifier: Arc<Notifier>,
    /// The guest's connections go to the first of these three that has their port.
    services: Mutex<HashMap<u32, Service>>,
    forwards: HashMap<u32, PathBuf>,
    socket: Option<PathBuf>,
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut path = path.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

impl Host {
    pub(super) fn new(
        socket: Option<PathBuf>,
        list: Vec<Forward>,
        inherited: &Inherited,
    ) -> Result<Self, Error> {
        let mut listeners = Vec::new();
        let mut forwards = HashMap::new();
        if let Some(path) = &socket {
            listeners.push(HostListener::open(path, None, inherited)?);
        }
        for forward in list {
            match forward {
                Forward::ToGuest { path, port, socket_type } => {
                    listeners.push(HostListener::open(
                        &path,
                        Some((port, socket_type)),
                        inherited,
                    )?);
                }
                Forward::ToHost { port, path } => {
                    socket_file::address(&path).map_err(Error::at(&path))?;
                    if forwards.insert(port, path).is_some() {
                        return Err(Error::Repeated(port));
                    }
                }
            }
        }
        Ok(Self {
            listeners,
            notifier: Notifier::new()?,
            services: Mutex::default(),
            forwards,
            socket,
        })
    }

    pub(super) fn serve(&self, port: u32, service: Service) -> io::Result<()> {
        let mut services = self.services.lock();
        services.retain(|_, service| !service.is_closed());
        if services.contains_key(&port) {
            let reason = format!("the host's vsock port {port} has a listener already");
            return Err(io::Error::new(io::ErrorKind::AddrInUse, reason));
        }
        services.insert(port, service);
        Ok(())
    }

    /// Connects to the listener for the host's `port`. `index` is the index that the connection
    /// will get.
    pub(super) fn connect(
        &self,
        port: u32,
        socket_type: SocketType,
        index: usize,
    ) -> Option<Box<dyn Endpoint>> {
        if socket_type == SocketType::Stream {
            let mut services = self.services.lock();
            match services.remove(&port).filter(|service| !service.is_closed()) {
                Some(Service::Once(socket)) => return Some(Box::new(Stream(socket))),
                Some(Service::Listener(queue)) => {
                    let (ours, theirs) = Pipe::pair();
                    let queued = queue.try_send(theirs);
                    services.insert(port, Service::Listener(queue));
                    queued.ok()?;
                    return Some(Box::new(Local::new(ours, self.notifier.waker(index))));
                }
                None => {}
            }
        }
        let by_convention = || Some(with_suffix(self.socket.as_ref()?, &format!("_{port}")));
        let path = self.forwards.get(&port).cloned().or_else(by_convention)?;
        match socket_file::connect_as(&path, unix_type(socket_type)) {
            Ok(socket) => Some(plain_endpoint(socket, socket_type)),
            Err(_) if socket_type == SocketType::Stream => None,
            Err(_) => {
                let socket = socket_file::connect(&with_suffix(&path, ".framed")).ok()?;
                Some(Box::new(Framed::new(socket.into())))
            }
        }
    }
}
