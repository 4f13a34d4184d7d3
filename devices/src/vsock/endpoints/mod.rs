//! The host's end of a connection. No call blocks: one that would gives `WouldBlock`.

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

use super::credit::Allowance;
use super::inbox::Rooms;
use super::packet::{Packet, SocketType};

/// What was put into the guest's buffers. No bytes means that the host has ended its sending.
#[derive(Default)]
pub(super) struct Received {
    pub(super) len: usize,
    /// Those of the last packet.
    pub(super) flags: u32,
}

pub(super) trait End: Send {
    /// The kind of the guest's socket.
    fn socket_type(&self) -> SocketType;

    /// Sends bytes of a stream, or a message. What is left must be offered again in the next call.
    fn send(&mut self, bytes: &[u8], ends_record: bool) -> io::Result<usize>;

    /// Sends what it can of these packets' payload straight from the guest's memory.
    fn send_in_place(&mut self, _packets: &[Packet]) -> io::Result<usize> {
        Ok(0)
    }

    /// Reads bytes of a stream, or of one message.
    fn receive(&mut self, rooms: Rooms) -> io::Result<Received>;

    fn link(&self) -> &dyn Link;

    /// Tells a client that the guest has accepted it.
    fn confirm(&mut self, reply: &[u8]) -> io::Result<usize> {
        self.send(reply, false)
    }
}

/// What carries an [`End`]'s bytes.
pub(super) trait Link {
    /// What to watch. A link without a descriptor rings the host's bell instead.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;

    /// Makes the link buffer about as much as the connection's window.
    fn allow(&self, allowance: &Allowance);

    fn shutdown(&self, how: Shutdown);

    /// Whether the host neither sends nor receives any more.
    fn has_hung_up(&self) -> bool;

    /// Waits for room, for a device that is about to go.
    fn await_room(&self, timeout: Duration);
}

fn events(socket: &OwnedFd, interest: PollFlags, timeout: Duration) -> PollFlags {
    let mut socket = [PollFd::new(socket, interest)];
    let _ = poll(&mut socket, Some(&timeout.try_into().unwrap_or_default()));
    socket[0].revents()
}

/// A Unix socket of any type.
impl Link for OwnedFd {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.as_fd())
    }

    fn allow(&self, allowance: &Allowance) {
        let _ = set_socket_send_buffer_size(self, allowance.bytes());
    }

    fn shutdown(&self, how: Shutdown) {
        let _ = rustix::net::shutdown(self, how);
    }

    fn has_hung_up(&self) -> bool {
        events(self, PollFlags::empty(), Duration::ZERO).contains(PollFlags::HUP)
    }

    fn await_room(&self, timeout: Duration) {
        events(self, PollFlags::OUT, timeout);
    }
}
