//! A `SOCK_SEQPACKET` connection over a Unix stream socket. Unlike a Unix `SOCK_SEQPACKET` socket,
//! this framing carries `MSG_EOR`.
//!
//! Each message follows a little-endian `u32` with its length. Bit 31 is set if the message ends a
//! record.

use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;

use ringlet_virtqueue::read_scattered;
use rustix::net::{SendFlags, send, sendmsg};

use super::{Endpoint, Link, Received};
use crate::vsock::packet::{END_OF_MESSAGE, END_OF_RECORD, SocketType};
use crate::vsock::receive_buffers::PayloadBuffers;

const ENDS_RECORD: u32 = 1 << 31;
const PREFIX_LEN: usize = size_of::<u32>();

/// A message's prefix, and how many of its bytes have been sent or received.
#[derive(Default)]
struct Prefix {
    bytes: [u8; PREFIX_LEN],
    done: usize,
}

pub(in crate::vsock) struct Framed {
    socket: OwnedFd,
    outgoing: Prefix,
    incoming: Prefix,
    /// How many bytes of the incoming message are still to be read.
    unread: usize,
}

impl Framed {
    pub(in crate::vsock) fn new(socket: OwnedFd) -> Self {
        Self { socket, outgoing: Prefix::default(), incoming: Prefix::default(), unread: 0 }
    }
}

impl Endpoint for Framed {
    fn socket_type(&self) -> SocketType {
        SocketType::Seqpacket
    }

    fn send(&mut self, message: &[u8], ends_record: bool) -> io::Result<usize> {
        let Prefix { bytes, done } = &mut self.outgoing;
        if *done == 0 {
            *bytes = (message.len() as u32 | (u32::from(ends_record) * ENDS_RECORD)).to_le_bytes();
        }
        let parts = [&bytes[*done..], message].map(IoSlice::new);
        let total =
            *done + sendmsg(&self.socket, &parts, &mut Default::default(), SendFlags::NOSIGNAL)?;
        let sent = total.saturating_sub(PREFIX_LEN);
        *done = if sent == message.len() { 0 } else { total - sent };
        Ok(sent)
    }

    fn receive(&mut self, buffers: PayloadBuffers) -> io::Result<Received> {
        let Prefix { bytes, done } = &mut self.incoming;
        if self.unread == 0 {
            match rustix::io::read(&self.socket, &mut bytes[*done..])? {
                0 => return Ok(Received::default()),
                len => *done = (*done + len) % PREFIX_LEN,
            }
            if *done == 0 {
                self.unread = (u32::from_le_bytes(*bytes) & !ENDS_RECORD) as usize;
            }
        }
        if self.unread == 0 {
            // Either the prefix is incomplete, or the message is empty, which vsock can't carry.
            return Err(io::ErrorKind::Interrupted.into());
        }
        let len = read_scattered(&self.socket, &mut [], buffers.limit(self.unread), &mut [])?;
        self.unread -= len;
        let flags = match (self.unread, u32::from_le_bytes(*bytes) & ENDS_RECORD) {
            (0, 0) => END_OF_MESSAGE,
            (0, _) => END_OF_MESSAGE | END_OF_RECORD,
            _ => 0,
        };
        Ok(Received { len, flags })
    }

    fn link(&self) -> &dyn Link {
        &self.socket
    }

    fn confirm(&mut self, reply: &[u8]) -> io::Result<usize> {
        Ok(send(&self.socket, reply, SendFlags::NOSIGNAL)?)
    }
}
