//! vsock streams between the guest and async tasks of this process. They use no host socket.

use std::fmt;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use ringlet_devices::vsock::{Connector, Listener, Pipe};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::error::{Result, invalid};

/// Makes vsock streams with one guest. It doesn't keep the VM alive: once the VM has ended,
/// calls fail with `NotConnected`.
///
/// ```no_run
/// use tokio::io::{AsyncReadExt, AsyncWriteExt};
///
/// # async fn ask(vm: &ringlet::Vm) -> Result<(), Box<dyn std::error::Error>> {
/// let mut stream = vm.vsock()?.connect(52).await?;
/// stream.write_all(b"question").await?;
/// stream.shutdown().await?;
/// let mut answer = String::new();
/// stream.read_to_string(&mut answer).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct VsockConnector(Connector);

impl VsockConnector {
    pub(crate) fn of(device: Option<&Connector>) -> Result<Self> {
        match device {
            Some(connector) => Ok(Self(connector.clone())),
            None => invalid!("this VM has no vsock device in this process; give it `Vsock::new`"),
        }
    }

    /// Connects to the guest's `port`, or fails with `ConnectionRefused`. This waits for a guest
    /// that has yet to start its driver.
    pub async fn connect(&self, port: u32) -> io::Result<VsockStream> {
        self.0.connect(port).await.map(VsockStream)
    }

    /// Accepts the guest's streams to the host's `port`, in place of any Unix socket. It fails with
    /// `AddrInUse` while another listener has the port.
    pub fn listen(&self, port: u32) -> io::Result<VsockListener> {
        self.0.listen(port).map(VsockListener)
    }
}

/// The guest's streams to one port of the host. Dropping it frees the port.
pub struct VsockListener(Listener);

impl VsockListener {
    /// The next stream. This is safe to cancel.
    pub async fn accept(&mut self) -> io::Result<VsockStream> {
        self.0.accept().await.map(VsockStream)
    }
}

/// A stream with a socket in the guest.
///
/// `shutdown` closes only the write half. Dropping closes both halves, and what was written still arrives.
/// When the VM ends, reads return what the guest had sent and then EOF.
pub struct VsockStream(Pipe);

impl fmt::Debug for VsockListener {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("VsockListener").finish_non_exhaustive()
    }
}

impl fmt::Debug for VsockStream {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("VsockStream").finish_non_exhaustive()
    }
}

impl AsyncRead for VsockStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl AsyncWrite for VsockStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
