//! A byte stream between two threads of this process, which unlike a socket pair needs no system
//! call to move data.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::coop;

use super::credit::WindowGrant;

/// The reader or the writer of a channel.
#[derive(Default)]
struct Waiter {
    /// Kept after a wakeup, since a close must also wake a side that isn't waiting.
    waker: Option<Waker>,
    waits: bool,
}

impl Waiter {
    fn wait<T>(&mut self, waker: &Waker) -> Poll<T> {
        self.waker.get_or_insert_with(|| waker.clone()).clone_from(waker);
        self.waits = true;
        Poll::Pending
    }

    /// Returns the waker to call once the lock is released.
    fn end_wait(&mut self) -> Option<Waker> {
        if std::mem::take(&mut self.waits) { self.waker.clone() } else { None }
    }
}

/// One direction of a pipe.
#[derive(Default)]
struct Channel {
    bytes: Vec<u8>,
    /// Held for as long as the bytes are buffered, which may be longer than the connection lasts.
    grant: WindowGrant,
    is_unlimited: bool,
    is_closed: bool,
    reader: Waiter,
    writer: Waiter,
}

/// One end of a pipe. Dropping it closes both directions, and what it has written stays readable.
pub struct Pipe {
    incoming: Arc<Mutex<Channel>>,
    outgoing: Arc<Mutex<Channel>>,
    /// The reader swaps this buffer with the channel's, and then copies from it without holding the
    /// lock.
    taken: Vec<u8>,
    consumed: usize,
}

fn wake(waker: Option<Waker>) {
    if let Some(waker) = waker {
        waker.wake();
    }
}

impl Pipe {
    pub(super) fn pair() -> (Self, Self) {
        let [one, other]: [Arc<Mutex<Channel>>; 2] = Default::default();
        let end = |incoming, outgoing| Self { incoming, outgoing, taken: Vec::new(), consumed: 0 };
        (end(one.clone(), other.clone()), end(other, one))
    }

    /// Passes the buffered bytes to `consume`, and removes as many as it returns. The slice is
    /// empty at the end of the stream.
    pub(super) fn poll_consume(
        &mut self,
        waker: &Waker,
        consume: impl FnOnce(&[u8]) -> usize,
    ) -> Poll<usize> {
        if self.consumed == self.taken.len() {
            let mut channel = self.incoming.lock();
            if channel.bytes.is_empty() && !channel.is_closed {
                return channel.reader.wait(waker);
            }
            self.taken.clear();
            self.consumed = 0;
            std::mem::swap(&mut self.taken, &mut channel.bytes);
            let writer = channel.writer.end_wait();
            drop(channel);
            wake(writer);
        }
        let len = consume(&self.taken[self.consumed..]);
        self.consumed += len;
        Poll::Ready(len)
    }

    /// Lets `append` grow the buffer up to the given length, and returns how many bytes it added.
    pub(super) fn poll_append(
        &self,
        waker: &Waker,
        append: impl FnOnce(&mut Vec<u8>, usize),
    ) -> Poll<io::Result<usize>> {
        let mut channel = self.outgoing.lock();
        let limit = if channel.is_unlimited { usize::MAX } else { channel.grant.bytes() };
        let before = channel.bytes.len();
        if channel.is_closed {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        } else if before >= limit {
            return channel.writer.wait(waker);
        }
        append(&mut channel.bytes, limit);
        let len = channel.bytes.len() - before;
        let reader = channel.reader.end_wait();
        drop(channel);
        wake(reader);
        Poll::Ready(Ok(len))
    }

    pub(super) fn poll_send<'a>(
        &self,
        waker: &Waker,
        parts: impl IntoIterator<Item = &'a [u8]>,
    ) -> Poll<io::Result<usize>> {
        self.poll_append(waker, |bytes, limit| {
            for part in parts {
                bytes.extend_from_slice(&part[..part.len().min(limit - bytes.len())]);
            }
        })
    }

    pub(super) fn set_grant(&self, grant: &WindowGrant) {
        self.incoming.lock().grant = grant.clone();
        self.outgoing.lock().grant = grant.clone();
    }

    pub(super) fn remove_limit(&self) {
        self.outgoing.lock().is_unlimited = true;
    }

    pub(super) fn wake_on_close(&self, waker: &Waker) {
        self.outgoing.lock().writer.waker = Some(waker.clone());
    }

    pub(super) fn close_incoming(&self) {
        let mut channel = self.incoming.lock();
        channel.is_closed = true;
        let writer = channel.writer.waker.take();
        drop(channel);
        wake(writer);
    }

    pub(super) fn close_outgoing(&self) {
        let mut channel = self.outgoing.lock();
        channel.is_closed = true;
        let reader = channel.reader.waker.take();
        drop(channel);
        wake(reader);
    }

    pub(super) fn is_closed(&self) -> bool {
        [&self.incoming, &self.outgoing].iter().all(|channel| channel.lock().is_closed)
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        // Close both directions before the first wakeup, so that the other end never sees a
        // half-close.
        self.incoming.lock().is_closed = true;
        self.close_outgoing();
        self.close_incoming();
    }
}

impl AsyncRead for Pipe {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let turn = ready!(coop::poll_proceed(context));
        ready!(self.poll_consume(context.waker(), |bytes| {
            let len = bytes.len().min(buffer.remaining());
            buffer.put_slice(&bytes[..len]);
            len
        }));
        turn.made_progress();
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Pipe {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let turn = ready!(coop::poll_proceed(context));
        let sent = ready!(self.poll_send(context.waker(), parts.iter().map(|part| &**part)));
        turn.made_progress();
        Poll::Ready(sent)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        self.close_outgoing();
        Poll::Ready(Ok(()))
    }
}
