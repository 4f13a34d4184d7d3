//! Data that the guest has sent and the host's endpoint has not accepted yet. It is stored with no
//! overhead for each packet, so credit bounds its memory.

use std::collections::VecDeque;

use ringlet_virtqueue::Readable;

use super::packet::{END_OF_MESSAGE, END_OF_RECORD, SocketType};

/// Bytes that can be sent in one call: part of a stream, or one message.
#[derive(Clone, Copy, Default)]
struct Run {
    len: usize,
    ends_record: bool,
}

/// Message lengths as LEB128 varints. An encoded length is never longer than its message.
#[derive(Default)]
struct Boundaries(VecDeque<u8>);

impl Boundaries {
    fn push(&mut self, message: Run) {
        let mut word = message.len << 1 | usize::from(message.ends_record);
        while word >= 0x80 {
            self.0.push_back(word as u8 | 0x80);
            word >>= 7;
        }
        self.0.push_back(word as u8);
    }

    fn pop(&mut self) -> Option<Run> {
        let len = self.0.iter().position(|&byte| byte < 0x80)? + 1;
        let word = self.0.drain(..len).rfold(0, |word, byte| word << 7 | usize::from(byte & 0x7f));
        Some(Run { len: word >> 1, ends_record: word & 1 != 0 })
    }
}

pub(super) struct Backlog {
    socket_type: SocketType,
    bytes: Vec<u8>,
    /// How many of `bytes` have been consumed.
    start: usize,
    /// For a stream, all unsent bytes. For messages, the unsent part of the first one, once it is
    /// complete.
    front: Run,
    later_messages: Boundaries,
    /// The length so far of the message that the guest is sending.
    unfinished: usize,
}

impl Backlog {
    pub(super) fn new(socket_type: SocketType) -> Self {
        Self {
            socket_type,
            bytes: Vec::new(),
            start: 0,
            front: Run::default(),
            later_messages: Boundaries::default(),
            unfinished: 0,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.bytes.len() - self.start
    }

    /// Appends a packet's payload. The caller has checked that it fits in `window`.
    pub(super) fn push(&mut self, payload: Readable, flags: u32, window: usize) {
        if self.bytes.len() + payload.len() > window {
            self.bytes.drain(..std::mem::take(&mut self.start));
        }
        payload.append(&mut self.bytes);
        if self.socket_type == SocketType::Stream {
            self.front.len += payload.len();
            return;
        }
        self.unfinished += payload.len();
        if flags & END_OF_MESSAGE != 0 && self.unfinished > 0 {
            let len = std::mem::take(&mut self.unfinished);
            let message = Run { len, ends_record: flags & END_OF_RECORD != 0 };
            match self.front.len {
                0 => self.front = message,
                _ => self.later_messages.push(message),
            }
        }
    }

    /// The next bytes for the host, and whether they end a record.
    pub(super) fn front(&self) -> Option<(&[u8], bool)> {
        let Run { len, ends_record } = self.front;
        (len > 0).then(|| (&self.bytes[self.start..][..len], ends_record))
    }

    /// Removes the first `len` bytes.
    pub(super) fn consume(&mut self, len: usize) {
        self.start += len;
        self.front.len -= len;
        if self.len() == 0 {
            self.clear();
        } else if self.front.len == 0 {
            self.front = self.later_messages.pop().unwrap_or_default();
        }
    }

    /// Discards the data, and frees its memory.
    pub(super) fn clear(&mut self) {
        *self = Self::new(self.socket_type);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_boundary_is_never_larger_than_its_message() {
        let mut boundaries = Boundaries::default();
        for len in 1..=1 << 18 {
            boundaries.push(Run { len, ends_record: len % 3 == 0 });
            assert!(boundaries.0.len() <= len);
            let message = boundaries.pop().unwrap();
            assert_eq!((message.len, message.ends_record), (len, len % 3 == 0));
        }
        assert!(boundaries.pop().is_none());
    }
}
