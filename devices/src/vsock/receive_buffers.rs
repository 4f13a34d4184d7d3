//! The receive buffers that the device holds. Several are kept popped, so that one `readv` can fill
//! them all.

use std::collections::VecDeque;

use ringlet_virtqueue::{Chain, Ring, Writable};
use zerocopy::IntoBytes;

use super::packet::{Header, MAX_PAYLOAD};
use crate::runtime::{Fault, Queue};

fn payload_buffer(chain: &Chain) -> Writable<'_> {
    chain.writable().skip(size_of::<Header>()).limit(MAX_PAYLOAD)
}

/// Iterates over the payload space of the held buffers, one packet at a time.
#[derive(Clone)]
pub(super) struct PayloadBuffers<'a> {
    chains: std::collections::vec_deque::Iter<'a, Chain>,
    /// No further buffer is started once this many bytes have been yielded.
    wanted: usize,
    /// The buffers are cut off after this many bytes.
    limit: usize,
}

impl PayloadBuffers<'_> {
    pub(super) fn limit(self, limit: usize) -> Self {
        Self { limit: self.limit.min(limit), ..self }
    }

    /// Copies as many bytes as fit, and returns that number.
    pub(super) fn copy_from(self, bytes: &[u8]) -> usize {
        self.limit(bytes.len()).fold(0, |done, buffer| done + buffer.copy_from(&bytes[done..]))
    }
}

impl<'a> Iterator for PayloadBuffers<'a> {
    type Item = Writable<'a>;

    fn next(&mut self) -> Option<Writable<'a>> {
        if self.wanted == 0 || self.limit == 0 {
            return None;
        }
        let buffer = payload_buffer(self.chains.next()?).limit(self.limit);
        self.wanted = self.wanted.saturating_sub(buffer.len());
        self.limit -= buffer.len();
        Some(buffer)
    }
}

#[derive(Default)]
pub(super) struct ReceiveBuffers {
    held: VecDeque<Chain>,
    /// How many bytes of payload fit in `held`.
    capacity: usize,
    spare: Vec<Chain>,
}

impl ReceiveBuffers {
    /// Pops buffers until `wanted` bytes of payload fit. Returns whether any buffer is held.
    pub(super) fn fill(
        &mut self,
        queue: &mut Queue<impl Ring>,
        wanted: usize,
    ) -> Result<bool, Fault> {
        while self.capacity < wanted {
            let mut chain = self.spare.pop().unwrap_or_default();
            if !queue.pop(&mut chain)? {
                self.spare.push(chain);
                break;
            }
            match payload_buffer(&chain).len() {
                0 => {
                    // Buffers must be unpopped newest first, so this one goes back before `release`
                    // returns the rest.
                    queue.unpop(&chain);
                    return Err(Fault::Driver("a receive buffer has no room for a packet"));
                }
                capacity => self.capacity += capacity,
            }
            self.held.push_back(chain);
        }
        Ok(!self.held.is_empty())
    }

    pub(super) fn buffers(&self, wanted: usize) -> PayloadBuffers<'_> {
        PayloadBuffers { chains: self.held.iter(), wanted, limit: usize::MAX }
    }

    /// Completes the buffers that hold `header`'s payload, as one packet each. Only the last packet
    /// gets the header's flags.
    pub(super) fn deliver(&mut self, queue: &mut Queue<impl Ring>, header: Header) {
        let mut rest = header.len as usize;
        while let Some(chain) = self.held.pop_front() {
            let capacity = payload_buffer(&chain).len();
            let len = capacity.min(rest);
            rest -= len;
            self.capacity -= capacity;
            let flags = if rest == 0 { header.flags } else { 0 };
            chain.writable().copy_from(Header { len: len as u32, flags, ..header }.as_bytes());
            queue.complete(&chain, size_of::<Header>() + len);
            self.spare.push(chain);
            if rest == 0 {
                break;
            }
        }
    }

    /// Returns the held buffers to the virtqueue.
    pub(super) fn release(&mut self, queue: &mut Queue<impl Ring>) {
        for chain in std::mem::take(self).held.iter().rev() {
            queue.unpop(chain);
        }
    }
}
