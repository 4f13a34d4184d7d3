//! A byte stream between two threads of this process, in place of a pair of sockets.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::coop;

use super::credit::Allowance;

/// The reader or the writer of a channel.
#[derive(Default)]
struct Party {
    /// Kept after a wake-up, since a close wakes also those who don't wait.
    waker: Option<Waker>,
    waits: bool,
}

impl Party {
    fn wait<T>(&mut self, waker: &Waker) -> Poll<T> {
        self.waker.get_or_insert_with(|| waker.clone()).clone_from(waker);
        self.waits = true;
        Poll::Pending
    }

    /// Returns whom to wake once the lock is released.
    fn end_wait(&mut self) -> Option<Waker> {
        std::mem::take(&mut self.waits).then(|| self.waker.clone())?
    }
}

/// One direction.
#[derive(Default)]
struct Channel {
    bytes: Vec<u8>,
    /// Held for as long as the bytes are, which may be longer than the connection lasts.
    allowance: Allowance,
    is_unlimited: bool,
    is_closed: bool,
    reader: Party,
    writer: Party,
}

/// One end of a pipe. Dropping it closes both directions, and what it has written stays readable.
pub struct Pipe {
    incoming: Arc<Mutex<Channel>>,
    outgoing: Arc<Mutex<Channel>>,
    /// The reader swaps this for all that the channel has, and then copies without the lock.
    taken: Vec<u8>,
    consumed: usize,
}

fn wake(waker: Option<Waker>) {
    waker.into_iter().for_each(Waker::wake);
}

impl Pipe {
    pub(super) fn pair() -> (Self, Self) {
        let [one, other]: [Arc<Mutex<Channel>>; 2] = Default::default();
        let end = |incoming, outgoing| Self { incoming, outgoing, taken: Vec::new(), consumed: 0 };
        (end(one.clone(), other.clone()), end(other, one))
    }

    /// Shows `consume` the waiting bytes, or none at the end, and drops as many as it returns.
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

    /// Lets `append` lengthen the waiting bytes up to a limit, and returns by how much it did.
    pub(super) fn poll_append(
        &self,
        waker: &Waker,
        append: impl FnOnce(&mut Vec<u8>, usize),
    ) -> Poll<io::Result<usize>> {
        let mut channel = self.outgoing.lock();
        let limit = if channel.is_unlimited { usize::MAX } else { channel.allowance.bytes() };
        let before = channel.bytes.len();
        if channel.is_closed {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        } else if before >= limit {
            return channel.writer.wait(waker);
        }
        append(&mut channel.bytes, limit);
        let (len, reader) = (channel.bytes.len() - before, channel.reader.end_wait());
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

    pub(super) fn set_allowance(&self, allowance: &Allowance) {
        self.incoming.lock().allowance = allowance.clone();
        self.outgoing.lock().allowance = allowance.clone();
    }

    pub(super) fn lift_limit(&self) {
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
        // Whichever of the two wake-ups the other end hears, it finds both directions closed.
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
