//! Flow control. Credit is a promise of memory, so this is also what bounds the device's.

use std::collections::VecDeque;
use std::num::Wrapping;
use std::sync::Arc;

use super::packet::Header;

/// Connections past this many are refused.
pub const MAX_CONNECTIONS: usize = 8192;

/// Every connection has a window of this many bytes.
const NARROW: usize = 16 << 10;
/// Some have one like that of Linux. All windows together come to less than 256 MiB.
const WIDE: usize = 256 << 10;
const WIDE_WINDOWS: usize = 512;

/// Linux resets a connection whose queued packets have more overhead than its buffer has bytes.
/// It merges those of a stream, but not messages. This is above the overhead of one.
const MESSAGE_OVERHEAD: usize = 1024;
const MAX_UNREAD_MESSAGES: usize = 1024;

/// A device's wide windows.
#[derive(Default)]
pub(super) struct Allowances(Arc<()>);

/// The size of a window. A wide one is free again once every clone is dropped.
#[derive(Clone, Default)]
pub(super) struct Allowance(Option<Arc<Share>>);

/// One of the wide windows, which are counted by these references.
struct Share {
    _of: Arc<()>,
}

impl Allowances {
    fn wide_if_fewer_than(&self, limit: usize) -> Allowance {
        let is_free = Arc::strong_count(&self.0) <= limit;
        Allowance(is_free.then(|| Arc::new(Share { _of: self.0.clone() })))
    }

    /// For a connection that has a use for a wide window.
    pub(super) fn needed(&self) -> Allowance {
        self.wide_if_fewer_than(WIDE_WINDOWS)
    }

    /// For one that may well stay idle. Credit can't be taken back, so these get only half.
    pub(super) fn spare(&self) -> Allowance {
        self.wide_if_fewer_than(WIDE_WINDOWS / 2)
    }
}

impl Allowance {
    pub(super) fn is_wide(&self) -> bool {
        self.0.is_some()
    }

    pub(super) fn bytes(&self) -> usize {
        if self.is_wide() { WIDE } else { NARROW }
    }
}

/// The credit that the guest has from us.
#[derive(Default)]
pub(super) struct Window {
    pub(super) allowance: Allowance,
    forwarded: Wrapping<u32>,
    forwarded_as_told: Wrapping<u32>,
    update_requested: bool,
}

impl Window {
    pub(super) fn on_forwarded(&mut self, len: usize) {
        self.forwarded += len as u32;
    }

    pub(super) fn request_update(&mut self) {
        self.update_requested = true;
    }

    /// Whether it is narrow, and the host has taken more than it holds.
    pub(super) fn is_cramped(&self) -> bool {
        !self.allowance.is_wide() && self.forwarded.0 as usize >= NARROW
    }

    /// The guest needs news once half of its window looks used to it. Linux narrows the window to
    /// its own buffer size, whatever we advertise.
    pub(super) fn owes_update(&self, backlog: usize, guest: &GuestBuffer) -> bool {
        let freed = (self.forwarded - self.forwarded_as_told).0 as usize;
        let size = self.allowance.bytes().min(guest.size);
        self.update_requested || freed > 0 && freed + backlog >= size / 2
    }

    /// Puts the news in a packet that is certain to be sent.
    pub(super) fn tell(&mut self, header: &mut Header) {
        (self.forwarded_as_told, self.update_requested) = (self.forwarded, false);
        (header.buf_alloc, header.fwd_cnt) = (self.allowance.bytes() as u32, self.forwarded.0);
    }
}

/// The credit that we have from the guest.
#[derive(Default)]
pub(super) struct GuestBuffer {
    size: usize,
    sent: Wrapping<u32>,
    consumed: Wrapping<u32>,
    /// The value of `sent` at the end of each message that the guest has yet to read.
    unread_messages: VecDeque<Wrapping<u32>>,
    /// How much of the current message has been sent.
    unfinished: usize,
}

impl GuestBuffer {
    pub(super) fn update(&mut self, header: &Header) {
        (self.size, self.consumed) = (header.buf_alloc as usize, Wrapping(header.fwd_cnt));
        let (sent, unread) = (self.sent, self.sent - self.consumed);
        while self.unread_messages.pop_front_if(|end| sent - *end >= unread).is_some() {}
    }

    /// How many bytes the guest has room for.
    pub(super) fn room(&self) -> usize {
        if self.unread_messages.len() > (self.size / MESSAGE_OVERHEAD).min(MAX_UNREAD_MESSAGES) {
            return 0;
        }
        self.size.saturating_sub((self.sent - self.consumed).0 as usize)
    }

    pub(super) fn on_bytes_sent(&mut self, len: usize) {
        self.sent += len as u32;
    }

    /// Returns false if the message can never be finished, since the guest reads only whole ones.
    pub(super) fn on_message_part_sent(&mut self, len: usize, is_last: bool) -> bool {
        self.on_bytes_sent(len);
        self.unfinished = if is_last { 0 } else { self.unfinished + len };
        if is_last {
            self.unread_messages.push_back(self.sent);
        }
        self.unfinished < self.size
    }
}
