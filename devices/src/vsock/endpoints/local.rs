//! A `SOCK_STREAM` connection over an in-process [`Pipe`].

use std::io;
use std::os::fd::BorrowedFd;
use std::task::{Poll, Waker};
use std::time::Duration;

use rustix::net::Shutdown;

use super::{Endpoint, Link, Received};
use crate::vsock::credit::WindowGrant;
use crate::vsock::packet::{Packet, SocketType};
use crate::vsock::pipe::Pipe;
use crate::vsock::receive_buffers::PayloadBuffers;

pub(in crate::vsock) struct Local {
    pipe: Pipe,
    /// Notifies the worker about this connection.
    waker: Waker,
}

impl Local {
    pub(in crate::vsock) fn new(pipe: Pipe, waker: Waker) -> Self {
        pipe.wake_on_close(&waker);
        Self { pipe, waker }
    }
}

fn or_would_block(poll: Poll<io::Result<usize>>) -> io::Result<usize> {
    match poll {
        Poll::Ready(result) => result,
        Poll::Pending => Err(io::ErrorKind::WouldBlock.into()),
    }
}

impl Endpoint for Local {
    fn socket_type(&self) -> SocketType {
        SocketType::Stream
    }

    fn send(&mut self, bytes: &[u8], _ends_record: bool) -> io::Result<usize> {
        or_would_block(self.pipe.poll_send(&self.waker, [bytes]))
    }

    fn send_in_place(&mut self, packets: &[Packet]) -> io::Result<usize> {
        or_would_block(self.pipe.poll_append(&self.waker, |bytes, limit| {
            for packet in packets {
                packet.payload().limit(limit - bytes.len()).append(bytes);
            }
        }))
    }

    fn receive(&mut self, buffers: PayloadBuffers) -> io::Result<Received> {
        let len = self.pipe.poll_consume(&self.waker, |bytes| buffers.copy_from(bytes));
        Ok(Received { len: or_would_block(len.map(Ok))?, flags: 0 })
    }

    fn link(&self) -> &dyn Link {
        &self.pipe
    }
}

impl Link for Pipe {
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn apply_grant(&self, grant: &WindowGrant) {
        self.set_grant(grant);
    }

    fn shutdown(&self, how: Shutdown) {
        if how != Shutdown::Write {
            self.close_incoming();
        }
        if how != Shutdown::Read {
            self.close_outgoing();
        }
    }

    fn has_hung_up(&self) -> bool {
        self.is_closed()
    }

    /// Doesn't wait: the pipe outlives the device, so it can buffer the rest of the backlog itself.
    fn wait_writable(&self, _timeout: Duration) {
        self.remove_limit();
    }
}
