//! Where the host's ends of connections come from.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use ringlet_sys::socket_file::{self, SocketFile};
use rustix::net::{self, SocketFlags, accept_with};
use tokio::sync::mpsc;

use super::ends::{Datagrams, End, Framed, Local, Stream};
use super::local::Bell;
use super::packet::SocketType;
use super::pipe::Pipe;
use super::{Error, Forward};

/// Someone on the host who wants to reach the guest.
pub(super) enum Client {
    /// One that has yet to name a port.
    Unannounced(OwnedFd),
    Forwarded {
        end: Box<dyn End>,
        port: u32,
    },
    Local {
        pipe: Pipe,
        port: u32,
    },
}

/// Someone in this process who waits for the guest's streams.
pub(super) enum Service {
    Listener(mpsc::Sender<Pipe>),
    Once(OwnedFd),
}

impl Service {
    fn is_over(&self) -> bool {
        matches!(self, Self::Listener(queue) if queue.is_closed())
    }
}

/// A socket at which the device listens.
pub(super) struct Door {
    pub(super) socket: SocketFile,
    /// Where it leads, unless each client says so itself.
    target: Option<(u32, SocketType)>,
}

fn unix_type(socket_type: SocketType) -> net::SocketType {
    match socket_type {
        SocketType::Stream => net::SocketType::STREAM,
        SocketType::Seqpacket => net::SocketType::SEQPACKET,
    }
}

/// The end for a Unix socket of the same type as the guest's.
fn plain_end(socket: OwnedFd, socket_type: SocketType) -> Box<dyn End> {
    match socket_type {
        SocketType::Stream => Box::new(Stream(socket)),
        SocketType::Seqpacket => Box::new(Datagrams::new(socket)),
    }
}

impl Door {
    fn open(path: &Path, target: Option<(u32, SocketType)>) -> Result<Self, Error> {
        let socket_type = unix_type(target.map_or(SocketType::Stream, |it| it.1));
        Ok(Self {
            socket: SocketFile::bind_as(path, socket_type).map_err(Error::at(path))?,
            target,
        })
    }

    /// The next client, or `WouldBlock`.
    pub(super) fn accept(&self) -> io::Result<Client> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = accept_with(self.socket.listener(), flags)?;
        Ok(match self.target {
            Some((port, kind)) => Client::Forwarded { end: plain_end(socket, kind), port },
            None => Client::Unannounced(socket),
        })
    }
}

pub(super) struct Host {
    pub(super) doors: Vec<Door>,
    pub(super) bell: Arc<Bell>,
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
    pub(super) fn new(socket: Option<PathBuf>, list: Vec<Forward>) -> Result<Self, Error> {
        let (mut doors, mut forwards) = (Vec::new(), HashMap::new());
        doors.extend(socket.as_ref().map(|path| Door::open(path, None)).transpose()?);
        for forward in list {
            match forward {
                Forward::ToGuest { path, port, socket_type } => {
                    doors.push(Door::open(&path, Some((port, socket_type)))?);
                }
                Forward::ToHost { port, path } => {
                    socket_file::address(&path).map_err(Error::at(&path))?;
                    if forwards.insert(port, path).is_some() {
                        return Err(Error::Repeated(port));
                    }
                }
            }
        }
        Ok(Self { doors, bell: Bell::new()?, services: Mutex::default(), forwards, socket })
    }

    pub(super) fn serve(&self, port: u32, service: Service) -> io::Result<()> {
        let mut services = self.services.lock();
        services.retain(|_, service| !service.is_over());
        if services.contains_key(&port) {
            let reason = format!("the host's vsock port {port} has a listener already");
            return Err(io::Error::new(io::ErrorKind::AddrInUse, reason));
        }
        services.insert(port, service);
        Ok(())
    }

    /// Reaches whoever listens on the host's `port`, for the connection that will have `index`.
    pub(super) fn connect(
        &self,
        port: u32,
        socket_type: SocketType,
        index: usize,
    ) -> Option<Box<dyn End>> {
        if socket_type == SocketType::Stream {
            let mut services = self.services.lock();
            match services.remove(&port).filter(|service| !service.is_over()) {
                Some(Service::Once(socket)) => return Some(Box::new(Stream(socket))),
                Some(Service::Listener(queue)) => {
                    let (ours, theirs) = Pipe::pair();
                    let queued = queue.try_send(theirs);
                    services.insert(port, Service::Listener(queue));
                    queued.ok()?;
                    return Some(Box::new(Local::new(ours, self.bell.waker(index))));
                }
                None => {}
            }
        }
        let by_convention = || Some(with_suffix(self.socket.as_ref()?, &format!("_{port}")));
        let path = self.forwards.get(&port).cloned().or_else(by_convention)?;
        match socket_file::connect_as(&path, unix_type(socket_type)) {
            Ok(socket) => Some(plain_end(socket, socket_type)),
            Err(_) if socket_type == SocketType::Stream => None,
            Err(_) => {
                let socket = socket_file::connect(&with_suffix(&path, ".framed")).ok()?;
                Some(Box::new(Framed::new(socket.into())))
            }
        }
    }
}
