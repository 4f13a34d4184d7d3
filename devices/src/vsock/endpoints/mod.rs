//! The host's endpoint of a connection. Sending and receiving never block, and return `WouldBlock`
//! instead.

mod datagrams;
mod framed;
mod local;
mod stream;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

pub(super) use datagrams::Datagrams;
pub(super) use framed::Framed;
pub(super) use local::Local;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::Shutdown;
use rustix::net::sockopt::set_socket_send_buffer_size;
pub(super) use stream::Stream;

use super::credit::WindowGrant;
use super::packet::{Packet, SocketType};
use super::receive_buffers::PayloadBuffers;

/// What a read has put into the guest's buffers. A length of 0 means that the host has shut down
/// its sending side.
#[derive(Default)]
pub(super) struct Received {
    pub(super) len: usize,
    /// The flags for the last packet.
    pub(super) flags: u32,
}

pub(super) trait Endpoint: Send {
    /// The type of the guest's socket.
    fn socket_type(&self) -> SocketType;

    /// Sends bytes of a stream, or one message. After a short count, the next call must pass the
    /// rest.
    fn send(&mut self, bytes: &[u8], ends_record: bool) -> io::Result<usize>;

    /// Sends as much of the packets' payload as possible, straight from guest memory.
    fn send_in_place(&mut self, _packets: &[Packet]) -> io::Result<usize> {
        Ok(0)
    }

    /// Reads bytes of a stream, or of one message.
    fn receive(&mut self, buffers: PayloadBuffers) -> io::Result<Received>;

    fn link(&self) -> &dyn Link;

    /// Sends the handshake's `OK` line to a client that the guest has accepted.
    fn confirm(&mut self, reply: &[u8]) -> io::Result<usize> {
        self.send(reply, false)
    }
}

/// The socket or pipe under an [`Endpoint`].
pub(super) trait Link {
    /// The fd to watch. A link without one wakes the worker through the `Notifier`.
    fn fd(&self) -> Option<BorrowedFd<'_>>;

    /// Sizes the link's buffer to about the connection's window.
    fn apply_grant(&self, grant: &WindowGrant);

    fn shutdown(&self, how: Shutdown);

    /// Whether the host has shut down both directions.
    fn has_hung_up(&self) -> bool;

    /// Waits until the link accepts more data. Only a device that is being dropped calls this.
    fn wait_writable(&self, timeout: Duration);
}

fn events(socket: &OwnedFd, interest: PollFlags, timeout: Duration) -> PollFlags {
    let mut socket = [PollFd::new(socket, interest)];
    let _ = poll(&mut socket, Some(&timeout.try_into().unwrap_or_default()));
    socket[0].revents()
}

/// A Unix socket of any type.
impl Link for OwnedFd {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.as_fd())
    }

    fn apply_grant(&self, grant: &WindowGrant) {
        let _ = set_socket_send_buffer_size(self, grant.bytes());
    }

    fn shutdown(&self, how: Shutdown) {
        let _ = rustix::net::shutdown(self, how);
    }

    fn has_hung_up(&self) -> bool {
        events(self, PollFlags::empty(), Duration::ZERO).contains(PollFlags::HUP)
    }

    fn wait_writable(&self, timeout: Duration) {
        events(self, PollFlags::OUT, timeout);
    }
}
