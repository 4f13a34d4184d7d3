//! The receive buffers that the device holds, and the frame that is being written into them.
//!
//! A tap doesn't report a frame's length before the read. So enough buffers for the longest frame
//! are kept popped. If the driver has provided too few, the rest of the frame waits in an overflow
//! buffer. While frames are short, a read gets only the first buffer, since the kernel spends time
//! on every iovec.

use std::collections::{VecDeque, vec_deque};
use std::io;
use std::os::fd::AsFd;

use ringlet_sys::warn_limited;
use ringlet_virtqueue::{Chain, Ring, Writable, read_scattered};
use zerocopy::IntoBytes;

use super::{Header, MAX_FRAME};
use crate::runtime::{Fault, Queue};

/// After this many frames in a row have fitted one buffer, a read gets only one. The rest of a
/// longer frame is then copied from the overflow buffer.
const SHORT_RUN: u8 = 8;

/// Space for one frame: the driver's buffers, followed by the overflow buffer.
pub struct ReceiveSpace<'a> {
    held: vec_deque::Iter<'a, Chain>,
    overflow: &'a mut [u8],
}

/// The buffers, minus the space for the header at the start of the first.
fn payload(held: vec_deque::Iter<'_, Chain>) -> impl Iterator<Item = Writable<'_>> {
    let skips = [Header::SIZE].into_iter().chain(std::iter::repeat(0));
    held.zip(skips).map(|(chain, skip)| chain.writable().skip(skip))
}

impl ReceiveSpace<'_> {
    /// Reads one frame, which begins with its header, with a single `readv`.
    pub fn read_from(self, file: impl AsFd) -> io::Result<(Header, usize)> {
        let mut header = Header::default();
        let len = read_scattered(file, header.as_mut_bytes(), payload(self.held), self.overflow)?;
        Ok((header, len.checked_sub(Header::SIZE).ok_or(io::ErrorKind::UnexpectedEof)?))
    }

    /// Copies a frame that needs no offload.
    pub fn copy_from(self, frame: &[u8]) -> (Header, usize) {
        let mut rest = frame;
        for buffer in payload(self.held) {
            rest = &rest[buffer.copy_from(rest)..];
            if rest.is_empty() {
                break;
            }
        }
        let len = rest.len().min(self.overflow.len());
        self.overflow[..len].copy_from_slice(&rest[..len]);
        (Header::default(), frame.len())
    }
}

/// A frame that waits for more buffers.
struct PendingFrame {
    header: Header,
    /// The frame's length, including the header.
    len: usize,
    /// How many bytes are already in the driver's buffers.
    placed: usize,
    /// How many buffers those bytes fill.
    chains: usize,
}

pub(super) struct ReceiveBuffers {
    mergeable: bool,
    held: VecDeque<Chain>,
    /// The total size of the buffers in `held`.
    capacity: usize,
    spare: Vec<Chain>,
    overflow: Vec<u8>,
    pending: Option<PendingFrame>,
    /// How many frames in a row took one buffer.
    short_frames: u8,
}

impl ReceiveBuffers {
    pub(super) fn new(mergeable: bool) -> Self {
        Self {
            mergeable,
            held: VecDeque::new(),
            capacity: 0,
            spare: Vec::new(),
            overflow: Vec::new(),
            pending: None,
            short_frames: 0,
        }
    }

    /// Pops buffers, and delivers the pending frame if it now fits. Returns the space for the next
    /// frame, if there is any.
    pub(super) fn next_space(
        &mut self,
        queue: &mut Queue<impl Ring>,
    ) -> Result<Option<ReceiveSpace<'_>>, Fault> {
        self.pop_buffers(queue)?;
        if self.finish_pending(queue) {
            self.pop_buffers(queue)?;
        } else if self.pending.is_some() && queue.is_exhausted_by(self.held.iter()) {
            warn_limited!("dropped a frame that is longer than all receive buffers together");
            self.pending = None;
        }
        if self.pending.is_some() || self.held.is_empty() {
            return Ok(None);
        }
        if self.overflow.is_empty() {
            self.overflow = vec![0; MAX_FRAME];
        }
        let (chains, _) = self.offered();
        Ok(Some(ReceiveSpace { held: self.held.range(..chains), overflow: &mut self.overflow }))
    }

    /// How many of the held buffers the next read gets, and their total size.
    fn offered(&self) -> (usize, usize) {
        match self.short_frames {
            SHORT_RUN.. => (1, self.held[0].writable().len()),
            _ => (self.held.len(), self.capacity),
        }
    }

    fn finish_pending(&mut self, queue: &mut Queue<impl Ring>) -> bool {
        let Some(pending) = self.pending.take_if(|frame| frame.len <= self.capacity) else {
            return false;
        };
        let mut rest = &self.overflow[..pending.len - pending.placed];
        for chain in self.held.range(pending.chains..) {
            rest = &rest[chain.writable().copy_from(rest)..];
        }
        self.deliver(queue, pending.header, pending.len);
        true
    }

    fn pop_buffers(&mut self, queue: &mut Queue<impl Ring>) -> Result<(), Fault> {
        while self.capacity < if self.mergeable { Header::SIZE + MAX_FRAME } else { 1 } {
            let mut chain = self.spare.pop().unwrap_or_default();
            if !queue.pop(&mut chain)? {
                self.spare.push(chain);
                break;
            }
            if chain.writable().len() < Header::SIZE {
                // Buffers must be unpopped newest first, so this one goes back before `release`
                // returns the rest.
                queue.unpop(&chain);
                return Err(Fault::Driver("a receive buffer has no room for a header"));
            }
            self.capacity += chain.writable().len();
            self.held.push_back(chain);
        }
        Ok(())
    }

    /// Delivers the frame of `len` bytes that was written to the last [`ReceiveSpace`].
    pub(super) fn accept(&mut self, queue: &mut Queue<impl Ring>, header: Header, len: usize) {
        let len = Header::SIZE + len;
        let (chains, placed) = self.offered();
        if len <= placed {
            self.deliver(queue, header, len);
        } else if self.mergeable {
            self.pending = Some(PendingFrame { header, len, placed, chains });
            self.finish_pending(queue);
        } else {
            warn_limited!("dropped a frame of {len} bytes, which is longer than a receive buffer");
        }
    }

    fn deliver(&mut self, queue: &mut Queue<impl Ring>, header: Header, len: usize) {
        let mut total = 0;
        let is_needed = |chain: &&Chain| {
            total += chain.writable().len();
            total - chain.writable().len() < len
        };
        let count = self.held.iter().take_while(is_needed).count();
        self.short_frames = if count == 1 { self.short_frames.saturating_add(1) } else { 0 };
        self.held[0].writable().copy_from(header.with_num_buffers(count).as_bytes());
        let mut rest = len;
        for chain in self.held.drain(..count) {
            let written = rest.min(chain.writable().len());
            queue.complete(&chain, written);
            rest -= written;
            self.capacity -= chain.writable().len();
            self.spare.push(chain);
        }
    }

    pub(super) fn has_pending(&self) -> bool {
        self.pending.is_some()
    }

    /// Returns the held buffers to the virtqueue.
    pub(super) fn release(&mut self, queue: &mut Queue<impl Ring>) {
        for chain in self.held.drain(..).rev() {
            queue.unpop(&chain);
        }
        *self = Self::new(self.mergeable);
    }
}
