//! Receive buffers, and the frame that is being put into them.
//!
//! A tap doesn't tell a frame's length before it is read. So buffers for the longest frame are kept
//! popped, and if the driver has given too few, the rest of a frame waits in a buffer of our own.
//! While frames are short, a read gets only the first buffer, since the kernel looks at each.

use std::collections::{VecDeque, vec_deque};
use std::io;
use std::os::fd::AsFd;

use ringlet_sys::warn_limited;
use ringlet_virtqueue::{Chain, Ring, Writable, read_scattered};
use zerocopy::IntoBytes;

use super::{Header, MAX_FRAME};
use crate::runtime::{Fault, Queue};

/// After so many frames that took one buffer, the next is expected to. If not, it is copied.
const SHORT_RUN: u8 = 8;

/// Room for one frame: the driver's buffers, and then our own.
pub struct Room<'a> {
    held: vec_deque::Iter<'a, Chain>,
    overflow: &'a mut [u8],
}

/// The buffers, without the place of the header.
fn payload(held: vec_deque::Iter<'_, Chain>) -> impl Iterator<Item = Writable<'_>> {
    let skips = [Header::SIZE].into_iter().chain(std::iter::repeat(0));
    held.zip(skips).map(|(chain, skip)| chain.writable().skip(skip))
}

impl Room<'_> {
    /// One read of a frame that begins with its header.
    pub fn read_from(self, file: impl AsFd) -> io::Result<(Header, usize)> {
        let mut header = Header::default();
        let len = read_scattered(file, header.as_mut_bytes(), payload(self.held), self.overflow)?;
        Ok((header, len.checked_sub(Header::SIZE).ok_or(io::ErrorKind::UnexpectedEof)?))
    }

    /// Copies a frame that needs no offload.
    pub fn copy_from(self, frame: &[u8]) -> (Header, usize) {
        let mut rest = frame;
        for room in payload(self.held) {
            rest = &rest[room.copy_from(rest)..];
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
struct Partial {
    header: Header,
    /// With the header.
    len: usize,
    /// How much the offered buffers had room for, and their number.
    placed: usize,
    chains: usize,
}

pub(super) struct Inbox {
    mergeable: bool,
    held: VecDeque<Chain>,
    /// The bytes in `held`.
    room: usize,
    spare: Vec<Chain>,
    overflow: Vec<u8>,
    partial: Option<Partial>,
    /// How many frames in a row took one buffer.
    short_frames: u8,
}

impl Inbox {
    pub(super) fn new(mergeable: bool) -> Self {
        Self {
            mergeable,
            held: VecDeque::new(),
            room: 0,
            spare: Vec::new(),
            overflow: Vec::new(),
            partial: None,
            short_frames: 0,
        }
    }

    /// Takes buffers, and finishes a waiting frame. Returns the room for the next, if there is any.
    pub(super) fn room(&mut self, queue: &mut Queue<impl Ring>) -> Result<Option<Room<'_>>, Fault> {
        self.gather(queue)?;
        if self.finish_partial(queue) {
            self.gather(queue)?;
        } else if self.partial.is_some() && queue.is_exhausted_by(self.held.iter()) {
            warn_limited!("dropped a frame that is longer than all receive buffers together");
            self.partial = None;
        }
        if self.partial.is_some() || self.held.is_empty() {
            return Ok(None);
        }
        if self.overflow.is_empty() {
            self.overflow = vec![0; MAX_FRAME];
        }
        let (chains, _) = self.offer();
        Ok(Some(Room { held: self.held.range(..chains), overflow: &mut self.overflow }))
    }

    /// How many of the held buffers a frame goes straight into, and their bytes.
    fn offer(&self) -> (usize, usize) {
        match self.short_frames {
            SHORT_RUN.. => (1, self.held[0].writable().len()),
            _ => (self.held.len(), self.room),
        }
    }

    fn finish_partial(&mut self, queue: &mut Queue<impl Ring>) -> bool {
        let Some(partial) = self.partial.take_if(|it| it.len <= self.room) else { return false };
        let mut rest = &self.overflow[..partial.len - partial.placed];
        for chain in self.held.range(partial.chains..) {
            rest = &rest[chain.writable().copy_from(rest)..];
        }
        self.deliver(queue, partial.header, partial.len);
        true
    }

    fn gather(&mut self, queue: &mut Queue<impl Ring>) -> Result<(), Fault> {
        while self.room < if self.mergeable { Header::SIZE + MAX_FRAME } else { 1 } {
            let mut chain = self.spare.pop().unwrap_or_default();
            if !queue.pop(&mut chain)? {
                self.spare.push(chain);
                break;
            }
            if chain.writable().len() < Header::SIZE {
                // The held buffers can go back only after this one.
                queue.unpop(&chain);
                return Err(Fault::Driver("a receive buffer has no room for a header"));
            }
            self.room += chain.writable().len();
            self.held.push_back(chain);
        }
        Ok(())
    }

    /// Passes on the `len` bytes that were put into the last [`Room`].
    pub(super) fn accept(&mut self, queue: &mut Queue<impl Ring>, header: Header, len: usize) {
        let (len, (chains, placed)) = (Header::SIZE + len, self.offer());
        if len <= placed {
            self.deliver(queue, header, len);
        } else if self.mergeable {
            self.partial = Some(Partial { header, len, placed, chains });
            self.finish_partial(queue);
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
        self.held[0].writable().copy_from(header.in_buffers(count).as_bytes());
        let mut rest = len;
        for chain in self.held.drain(..count) {
            let written = rest.min(chain.writable().len());
            queue.complete(&chain, written);
            (rest, self.room) = (rest - written, self.room - chain.writable().len());
            self.spare.push(chain);
        }
    }

    pub(super) fn has_partial(&self) -> bool {
        self.partial.is_some()
    }

    /// Hands the buffers back.
    pub(super) fn release(&mut self, queue: &mut Queue<impl Ring>) {
        self.held.drain(..).rev().for_each(|chain| queue.unpop(&chain));
        *self = Self::new(self.mergeable);
    }
}
