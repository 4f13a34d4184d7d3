//! The host's end of a pair of queues.

use std::io;

use ringlet_virtqueue::Readable;
use rustix::event::epoll::EventFlags;

use super::{Header, Room};
use crate::runtime::Poller;

/// Where frames go to and come from. Nothing here blocks.
pub trait Link: Send + 'static {
    /// The offloads that the link can carry, as feature bits.
    fn offloads(&self) -> u64 {
        0
    }

    /// Begins to serve a driver with `features`.
    fn start(&mut self, _poller: &Poller, _features: u64) -> io::Result<()> {
        Ok(())
    }

    /// Ends what [`start`](Self::start) began.
    fn stop(&mut self) {}

    /// Notes an event on a descriptor that the link watches.
    fn on_event(&mut self, _events: EventFlags) {}

    /// Whether [`send`](Self::send) is worth a try. This makes no system call.
    fn can_send(&self) -> bool {
        true
    }

    /// Whether [`receive`](Self::receive) is worth a try. This makes no system call.
    fn can_receive(&self) -> bool;

    /// Sends a frame that begins with its [`Header`]. After `WouldBlock` the frame comes again,
    /// once the link can send; after any other error it is dropped.
    fn send(&mut self, frame: Readable) -> io::Result<()>;

    /// Puts the next frame into `room`, and returns its header and length, or `WouldBlock`.
    fn receive(&mut self, room: Room) -> io::Result<(Header, usize)>;

    /// Ends a round, in which `send` may have held frames back.
    fn flush(&mut self) {}
}
