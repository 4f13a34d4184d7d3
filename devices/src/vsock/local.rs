//! Connections between the guest and code in this process.

use std::future::poll_fn;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};

use tokio::sync::mpsc;

use super::MAX_CONNECTIONS;
use super::client::Client;
use super::endpoints::Stream;
use super::host::{Host, Service};
use super::notifier::Notification;
use super::pipe::Pipe;

/// Makes connections with the guest. A connector doesn't keep the device alive, and its streams end
/// when the device is dropped.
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
        self.host()?.notifier.notify(Notification::Client(Client::Local { pipe, port }));
        let reply =
            |bytes: &[u8]| bytes.iter().position(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        match poll_fn(|context| ours.poll_consume(context.waker(), reply)).await {
            0 => Err(self.refusal(port)),
            _ => Ok(ours),
        }
    }

    /// Listens for the guest's connections to the host's `port`. This takes priority over any Unix
    /// socket for that port.
    pub fn listen(&self, port: u32) -> io::Result<Listener> {
        let (sender, receiver) = mpsc::channel(MAX_CONNECTIONS);
        self.host()?.serve(port, Service::Listener(sender))?;
        Ok(Listener(receiver))
    }

    /// Like [`connect`](Self::connect), but blocks, and returns a real socket.
    pub fn connect_socket(&self, port: u32) -> io::Result<UnixStream> {
        let (mut ours, device_end) = socket_pair()?;
        ours.write_all(format!("CONNECT {port}\n").as_bytes())?;
        self.host()?.notifier.notify(Notification::Client(Client::NeedsHandshake(device_end)));
        // Read one byte at a time, so that no data after the `OK` line is consumed.
        let mut byte = [0];
        while byte != *b"\n" {
            ours.read_exact(&mut byte).map_err(|_| self.refusal(port))?;
        }
        Ok(ours)
    }

    /// Makes `socket` the host's end of a new connection to the guest. It closes if the guest refuses.
    pub fn connect_from(&self, socket: UnixStream, port: u32) -> io::Result<()> {
        socket.set_nonblocking(true)?;
        let endpoint = Box::new(Stream(socket.into()));
        self.host()?.notifier.notify(Notification::Client(Client::Forwarded { endpoint, port }));
        Ok(())
    }

    /// Returns a socket that will be connected to the guest's next connection to the host's `port`.
    pub fn expect(&self, port: u32) -> io::Result<UnixStream> {
        let (ours, device_end) = socket_pair()?;
        self.host()?.serve(port, Service::Once(device_end))?;
        Ok(ours)
    }
}

fn socket_pair() -> io::Result<(UnixStream, OwnedFd)> {
    let (ours, device_end) = UnixStream::pair()?;
    device_end.set_nonblocking(true)?;
    Ok((ours, device_end.into()))
}

/// Accepts the guest's connections to one port. Dropping this frees the port.
pub struct Listener(mpsc::Receiver<Pipe>);

impl Listener {
    /// Waits for the next connection.
    pub async fn accept(&mut self) -> io::Result<Pipe> {
        self.0.recv().await.ok_or_else(gone)
    }
}
