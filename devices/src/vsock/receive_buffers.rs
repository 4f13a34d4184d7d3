//! Receive buffers. Several are kept popped, so that one system call can fill them all.

use std::collections::VecDeque;

use ringlet_virtqueue::{Chain, Ring, Writable};
use zerocopy::IntoBytes;

use super::packet::{Header, MAX_PAYLOAD};
use crate::runtime::{Fault, Queue};

fn payload_room(chain: &Chain) -> Writable<'_> {
    chain.writable().skip(size_of::<Header>()).limit(MAX_PAYLOAD)
}

/// Room for payload, a packet's worth at a time.
#[derive(Clone)]
pub(super) struct Rooms<'a> {
    chains: std::collections::vec_deque::Iter<'a, Chain>,
    /// No further buffer is begun after this many bytes.
    wanted: usize,
    /// Nothing is offered after this many.
    limit: usize,
}

impl Rooms<'_> {
    pub(super) fn limit(self, limit: usize) -> Self {
        Self { limit: self.limit.min(limit), ..self }
    }

    /// Copies as many bytes as fit, and returns that number.
    pub(super) fn copy_from(self, bytes: &[u8]) -> usize {
        self.limit(bytes.len()).fold(0, |done, room| done + room.copy_from(&bytes[done..]))
    }
}

impl<'a> Iterator for Rooms<'a> {
    type Item = Writable<'a>;

    fn next(&mut self) -> Option<Writable<'a>> {
        let chain = self.chains.next().filter(|_| self.wanted > 0 && self.limit > 0)?;
        let room = payload_room(chain).limit(self.limit);
        (self.wanted, self.limit) =
            (self.wanted.saturating_sub(room.len()), self.limit - room.len());
        Some(room)
    }
}

#[derive(Default)]
pub(super) struct Inbox {
    held: VecDeque<Chain>,
    /// The payload that `held` has room for.
    room: usize,
    spare: Vec<Chain>,
}

impl Inbox {
    /// Takes buffers until there is room for `wanted` bytes. Returns whether there is any.
    pub(super) fn fill(
        &mut self,
        queue: &mut Queue<impl Ring>,
        wanted: usize,
    ) -> Result<bool, Fault> {
        while self.room < wanted {
            let mut chain = self.spare.pop().unwrap_or_default();
            if !queue.pop(&mut chain)? {
                self.spare.push(chain);
                break;
            }
            match payload_room(&chain).len() {
                0 => {
                    // The held buffers can go back only after this one.
                    queue.unpop(&chain);
                    return Err(Fault::Driver("a receive buffer has no room for a packet"));
                }
                room => self.room += room,
            }
            self.held.push_back(chain);
        }
        Ok(!self.held.is_empty())
    }

    pub(super) fn rooms(&self, wanted: usize) -> Rooms<'_> {
        Rooms { chains: self.held.iter(), wanted, limit: usize::MAX }
    }

    /// Sends `header`, cut into packets if its payload lies in several [`Rooms`]. Only the last
    /// packet has the flags.
    pub(super) fn deliver(&mut self, queue: &mut Queue<impl Ring>, header: Header) {
        let mut rest = header.len as usize;
        while let Some(chain) = self.held.pop_front() {
            let room = payload_room(&chain).len();
            let len = room.min(rest);
            (rest, self.room) = (rest - len, self.room - room);
            let flags = if rest == 0 { header.flags } else { 0 };
            chain.writable().copy_from(Header { len: len as u32, flags, ..header }.as_bytes());
            queue.complete(&chain, size_of::<Header>() + len);
            self.spare.push(chain);
            if rest == 0 {
                break;
            }
        }
    }

    /// Hands the buffers back.
    pub(super) fn release(&mut self, queue: &mut Queue<impl Ring>) {
        std::mem::take(self).held.iter().rev().for_each(|chain| queue.unpop(chain));
    }
}
