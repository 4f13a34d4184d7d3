//! A stream, on a pipe to a task of this process.

use std::io;
use std::os::fd::BorrowedFd;
use std::task::{Poll, Waker};
use std::time::Duration;

use rustix::net::Shutdown;

use super::{End, Link, Received};
use crate::vsock::credit::Allowance;
use crate::vsock::inbox::Rooms;
use crate::vsock::packet::{Packet, SocketType};
use crate::vsock::pipe::Pipe;

pub(in crate::vsock) struct Local {
    pipe: Pipe,
    /// Rings the bell for this connection.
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

impl End for Local {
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

    fn receive(&mut self, rooms: Rooms) -> io::Result<Received> {
        let len = self.pipe.poll_consume(&self.waker, |bytes| rooms.copy_from(bytes));
        Ok(Received { len: or_would_block(len.map(Ok))?, flags: 0 })
    }

    fn link(&self) -> &dyn Link {
        &self.pipe
    }
}

impl Link for Pipe {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn allow(&self, allowance: &Allowance) {
        self.set_allowance(allowance);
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

    /// The reader keeps the pipe after the device has gone, so it can just as well hold the rest.
    fn await_room(&self, _timeout: Duration) {
        self.lift_limit();
    }
}
