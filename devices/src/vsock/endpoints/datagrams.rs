//! Messages, on a Unix sequential-packet socket, which has no way to mark a record.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::io::{Errno, ioctl_fionread};
use rustix::net::sockopt::socket_send_buffer_size;
use rustix::net::{RecvFlags, SendFlags, Shutdown, recv, send};

use super::{End, Link, Received, events};
use crate::vsock::inbox::Rooms;
use crate::vsock::packet::{END_OF_MESSAGE, SocketType};

pub(in crate::vsock) struct Datagrams {
    socket: OwnedFd,
    /// A message must be read whole, but the guest may have room for only part of it.
    message: Vec<u8>,
    delivered: usize,
}

impl Datagrams {
    pub(in crate::vsock) fn new(socket: OwnedFd) -> Self {
        Self { socket, message: Vec::new(), delivered: 0 }
    }

    /// The next message's length. It stays in the socket if `flags` say so.
    fn next_len(&self, flags: RecvFlags) -> rustix::io::Result<usize> {
        Ok(recv(&self.socket, &mut [0; 0], flags | RecvFlags::TRUNC)?.1)
    }

    /// Reads the next message. It is left empty at the end.
    fn fetch(&mut self) -> io::Result<()> {
        let again = Err(io::ErrorKind::Interrupted.into());
        match self.next_len(RecvFlags::PEEK) {
            // A peer that left messages unread says so ahead of those that it sent.
            Err(Errno::CONNRESET) => again,
            Err(error) => Err(error.into()),
            // The end looks just like an empty message, which vsock can't carry.
            Ok(0) => {
                let _ = self.next_len(RecvFlags::empty());
                let ended = events(&self.socket, PollFlags::RDHUP, Duration::ZERO);
                let ended = ended.contains(PollFlags::RDHUP) && ioctl_fionread(&self.socket)? == 0;
                if ended { Ok(()) } else { again }
            }
            // What the socket takes from us is also the most that we hold for it.
            Ok(len) if len > socket_send_buffer_size(&self.socket)? => Err(Errno::MSGSIZE.into()),
            Ok(len) => {
                self.message.reserve_exact(len);
                match recv(&self.socket, spare_capacity(&mut self.message), RecvFlags::empty()) {
                    Err(Errno::CONNRESET) => again,
                    result => Ok(result.map(drop)?),
                }
            }
        }
    }
}

impl End for Datagrams {
    fn socket_type(&self) -> SocketType {
        SocketType::Seqpacket
    }

    fn send(&mut self, message: &[u8], _ends_record: bool) -> io::Result<usize> {
        Ok(send(&self.socket, message, SendFlags::NOSIGNAL)?)
    }

    fn receive(&mut self, rooms: Rooms) -> io::Result<Received> {
        if self.message.is_empty() {
            self.fetch()?;
        }
        let len = rooms.copy_from(&self.message[self.delivered..]);
        self.delivered += len;
        if self.delivered < self.message.len() {
            return Ok(Received { len, flags: 0 });
        }
        (self.message, self.delivered) = (Vec::new(), 0);
        Ok(Received { len, flags: END_OF_MESSAGE })
    }

    fn link(&self) -> &dyn Link {
        &self.socket
    }
}

impl Drop for Datagrams {
    /// Messages left unread would give the peer an error ahead of those that we sent.
    fn drop(&mut self) {
        self.socket.shutdown(Shutdown::Read);
        while self.next_len(RecvFlags::empty()).is_ok_and(|len| len > 0) {}
    }
}
