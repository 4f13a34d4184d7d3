//! The host side of a queue pair.

use std::io;

use ringlet_virtqueue::{Chain, Readable};
use rustix::event::epoll::EventFlags;

use super::{Header, ReceiveSpace};
use crate::runtime::Poller;

/// How many transmitted frames are prefetched, sent and published together.
pub(super) const SEND_BATCH: usize = 32;

/// The source and destination of one queue pair's frames, such as a tap. No method may block.
pub trait Link: Send + 'static {
    /// The offloads that the link can carry, as feature bits.
    fn offloads(&self) -> u64 {
        0
    }

    /// Starts to serve a driver that has negotiated `features`.
    fn start(&mut self, _poller: &Poller, _features: u64) -> io::Result<()> {
        Ok(())
    }

    /// Undoes [`start`](Self::start).
    fn stop(&mut self) {}

    /// Records an event on an fd that the link watches.
    fn on_event(&mut self, _events: EventFlags) {}

    /// Whether [`send`](Self::send) may succeed. This makes no system call.
    fn can_send(&self) -> bool {
        true
    }

    /// Whether [`receive`](Self::receive) may succeed. This makes no system call.
    fn can_receive(&self) -> bool;

    /// Sends a frame that begins with its [`Header`]. After `WouldBlock` the frame is sent again
    /// once the link can send. After any other error it is dropped.
    fn send(&mut self, frame: Readable) -> io::Result<()>;

    /// Sends up to 32 frames at once, and calls `dropped` with the index of each that fails. Returns
    /// false, having sent none, if that would be no faster than [`send`](Self::send).
    fn send_all(&mut self, _frames: &[Chain], _dropped: &mut dyn FnMut(usize, io::Error)) -> bool {
        false
    }

    /// Puts the next frame into `space`, and returns its header and length, or `WouldBlock`.
    fn receive(&mut self, space: ReceiveSpace) -> io::Result<(Header, usize)>;

    /// Called at the end of each round, so that `send` can defer work until then.
    fn flush(&mut self) {}
}
