//! Connections with the guest from inside the process.

use std::future::poll_fn;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use parking_lot::Mutex;
use ringlet_sys::event;
use tokio::sync::mpsc;

use super::MAX_CONNECTIONS;
use super::host::{Client, Host, Service};
use super::pipe::Pipe;

/// What other threads have for the worker.
pub(super) enum News {
    Client(Client),
    /// Something happened to the pipe of the connection with this index.
    Pipe(usize),
}

/// Wakes the worker for [`News`].
pub(super) struct Bell {
    pub(super) event: Arc<event::EventFd>,
    news: Mutex<Vec<News>>,
}

impl Bell {
    pub(super) fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { event: event::new()?, news: Mutex::default() }))
    }

    fn ring(&self, item: News) {
        let mut news = self.news.lock();
        news.push(item);
        let is_first = news.len() == 1;
        drop(news);
        if is_first {
            event::signal(&self.event).expect("an eventfd of our own takes a write");
        }
    }

    /// Swaps the news for an empty list.
    pub(super) fn collect(&self, empty: &mut Vec<News>) {
        std::mem::swap(&mut *self.news.lock(), empty);
    }

    pub(super) fn waker(self: &Arc<Self>, index: usize) -> Waker {
        Arc::new(Pull(Arc::downgrade(self), index)).into()
    }
}

/// Weak, since a pipe may outlive the device.
struct Pull(Weak<Bell>, usize);

impl Wake for Pull {
    fn wake(self: Arc<Self>) {
        if let Some(bell) = self.0.upgrade() {
            bell.ring(News::Pipe(self.1));
        }
    }
}

/// Makes connections with the guest. It does not keep the device alive, and its streams end when
/// the device is dropped.
#[derive(Clone, Debug)]
pub struct Connector(Weak<Host>);

fn gone() -> io::Error {
    io::Error::new(io::ErrorKind::NotConnected, "the VM has ended")
}

impl Connector {
    pub(super) fn new(host: &Arc<Host>) -> Self {
        Self(Arc::downgrade(host))
    }

    fn host(&self) -> io::Result<Arc<Host>> {
        self.0.upgrade().ok_or_else(gone)
    }

    fn refusal(&self, port: u32) -> io::Error {
        let reason = format!("the guest took no connection at vsock port {port}");
        self.host().err().unwrap_or(io::Error::new(io::ErrorKind::ConnectionRefused, reason))
    }

    /// Connects to a listener in the guest.
    pub async fn connect(&self, port: u32) -> io::Result<Pipe> {
        let (mut ours, pipe) = Pipe::pair();
        self.host()?.bell.ring(News::Client(Client::Local { pipe, port }));
        let reply = |bytes: &[u8]| bytes.iter().position(|&it| it == b'\n').map_or(0, |at| at + 1);
        match poll_fn(|context| ours.poll_consume(context.waker(), reply)).await {
            0 => Err(self.refusal(port)),
            _ => Ok(ours),
        }
    }

    /// Takes the guest's streams to the host's `port`, ahead of any Unix socket.
    pub fn listen(&self, port: u32) -> io::Result<Listener> {
        let (sender, receiver) = mpsc::channel(MAX_CONNECTIONS);
        self.host()?.serve(port, Service::Listener(sender))?;
        Ok(Listener(receiver))
    }

    /// Like [`connect`](Self::connect), for a caller that blocks and wants a descriptor.
    pub fn connect_socket(&self, port: u32) -> io::Result<UnixStream> {
        let (mut ours, devices) = socket_pair()?;
        ours.write_all(format!("CONNECT {port}\n").as_bytes())?;
        self.host()?.bell.ring(News::Client(Client::Unannounced(devices)));
        // Byte by byte, so that nothing after the reply is consumed.
        let mut byte = [0];
        while byte != *b"\n" {
            ours.read_exact(&mut byte).map_err(|_| self.refusal(port))?;
        }
        Ok(ours)
    }

    /// A socket that will be joined to the guest's next stream to the host's `port`.
    pub fn expect(&self, port: u32) -> io::Result<UnixStream> {
        let (ours, devices) = socket_pair()?;
        self.host()?.serve(port, Service::Once(devices))?;
        Ok(ours)
    }
}

fn socket_pair() -> io::Result<(UnixStream, OwnedFd)> {
    let (ours, devices) = UnixStream::pair()?;
    devices.set_nonblocking(true)?;
    Ok((ours, devices.into()))
}

/// The guest's streams to one port. Dropping it frees the port.
pub struct Listener(mpsc::Receiver<Pipe>);

impl Listener {
    /// The next stream.
    pub async fn accept(&mut self) -> io::Result<Pipe> {
        self.0.recv().await.ok_or_else(gone)
    }
}
