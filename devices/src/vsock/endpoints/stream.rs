//! A `SOCK_STREAM` connection over a Unix stream socket.

use std::io;
use std::os::fd::OwnedFd;

use ringlet_virtqueue::{read_scattered, send_gathered};
use rustix::net::{SendFlags, send};

use super::{Endpoint, Link, Received};
use crate::vsock::packet::{Packet, SocketType};
use crate::vsock::receive_buffers::PayloadBuffers;

pub(in crate::vsock) struct Stream(pub(in crate::vsock) OwnedFd);

impl Endpoint for Stream {
    fn socket_type(&self) -> SocketType {
        SocketType::Stream
    }

    fn send(&mut self, bytes: &[u8], _ends_record: bool) -> io::Result<usize> {
        Ok(send(&self.0, bytes, SendFlags::NOSIGNAL)?)
    }

    fn send_in_place(&mut self, packets: &[Packet]) -> io::Result<usize> {
        send_gathered(&self.0, packets.iter().map(Packet::payload))
    }

    fn receive(&mut self, buffers: PayloadBuffers) -> io::Result<Received> {
        Ok(Received { len: read_scattered(&self.0, &mut [], buffers, &mut [])?, flags: 0 })
    }

    fn link(&self) -> &dyn Link {
        &self.0
    }
}
