//! A `SOCK_SEQPACKET` connection over a Unix socket of the same type, which can't carry `MSG_EOR`.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::io::{Errno, ioctl_fionread};
use rustix::net::sockopt::socket_send_buffer_size;
use rustix::net::{RecvFlags, SendFlags, Shutdown, recv, send};

use super::{Endpoint, Link, Received, events};
use crate::vsock::packet::{END_OF_MESSAGE, SocketType};
use crate::vsock::receive_buffers::PayloadBuffers;

pub(in crate::vsock) struct Datagrams {
    socket: OwnedFd,
    /// The current message. It must be read whole, but the guest may have credit for only part of
    /// it.
    message: Vec<u8>,
    delivered: usize,
}

impl Datagrams {
    pub(in crate::vsock) fn new(socket: OwnedFd) -> Self {
        Self { socket, message: Vec::new(), delivered: 0 }
    }

    /// The length of the next message, which is discarded unless `flags` has `PEEK`.
    fn next_len(&self, flags: RecvFlags) -> rustix::io::Result<usize> {
        Ok(recv(&self.socket, &mut [0; 0], flags | RecvFlags::TRUNC)?.1)
    }

    /// Reads the next message into `message`, which stays empty at the end of the stream.
    fn fetch(&mut self) -> io::Result<()> {
        let again = Err(io::ErrorKind::Interrupted.into());
        match self.next_len(RecvFlags::PEEK) {
            // If the peer closed with messages unread, ECONNRESET comes once, before the messages
            // that the peer had sent.
            Err(Errno::CONNRESET) => again,
            Err(error) => Err(error.into()),
            // The end of the stream looks like an empty message. vsock can't carry empty messages,
            // so they are skipped.
            Ok(0) => {
                let _ = self.next_len(RecvFlags::empty());
                let ended = events(&self.socket, PollFlags::RDHUP, Duration::ZERO);
                let ended = ended.contains(PollFlags::RDHUP) && ioctl_fionread(&self.socket)? == 0;
                if ended { Ok(()) } else { again }
            }
            // The send buffer's size follows the connection's window, so use it to bound memory in
            // this direction too.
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

impl Endpoint for Datagrams {
    fn socket_type(&self) -> SocketType {
        SocketType::Seqpacket
    }

    fn send(&mut self, message: &[u8], _ends_record: bool) -> io::Result<usize> {
        Ok(send(&self.socket, message, SendFlags::NOSIGNAL)?)
    }

    fn receive(&mut self, buffers: PayloadBuffers) -> io::Result<Received> {
        if self.message.is_empty() {
            self.fetch()?;
        }
        let len = buffers.copy_from(&self.message[self.delivered..]);
        self.delivered += len;
        if self.delivered < self.message.len() {
            return Ok(Received { len, flags: 0 });
        }
        self.message = Vec::new();
        self.delivered = 0;
        Ok(Received { len, flags: END_OF_MESSAGE })
    }

    fn link(&self) -> &dyn Link {
        &self.socket
    }
}

impl Drop for Datagrams {
    /// Drains the socket. Closing it with unread messages would give the peer ECONNRESET before the
    /// guest's last messages.
    fn drop(&mut self) {
        self.socket.shutdown(Shutdown::Read);
        while self.next_len(RecvFlags::empty()).is_ok_and(|len| len > 0) {}
    }
}
