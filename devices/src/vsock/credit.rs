//! Credit-based flow control. The device must be able to buffer all the data that it gives credit
//! for, so credit also bounds the device's memory.

use std::collections::VecDeque;
use std::num::Wrapping;
use std::sync::Arc;

use super::packet::Header;

/// The most connections at a time. Further ones are refused.
pub const MAX_CONNECTIONS: usize = 8192;

/// The window that every connection gets, in bytes.
const SMALL_WINDOW: usize = 16 << 10;
/// The window that some connections get, equal to Linux's default. All windows together stay below
/// 256 MiB.
const LARGE_WINDOW: usize = 256 << 10;
const MAX_LARGE_WINDOWS: usize = 512;

/// An upper bound on Linux's overhead for one queued packet. Linux resets a connection whose queued
/// packets have more overhead than its buffer has bytes. It merges a stream's packets, but not
/// messages, so unread messages must be limited.
const MESSAGE_OVERHEAD: usize = 1024;
const MAX_UNREAD_MESSAGES: usize = 1024;

/// Hands out a device's large windows, and counts them by this `Arc`'s references.
#[derive(Default)]
pub(super) struct WindowPool(Arc<()>);

/// The right to a small or a large window. A large window returns to the pool when the last clone
/// is dropped.
#[derive(Clone, Default)]
pub(super) struct WindowGrant(Option<Arc<LargeWindow>>);

/// One large window that is in use.
struct LargeWindow {
    _pool: Arc<()>,
}

impl WindowPool {
    fn large_if_fewer_than(&self, limit: usize) -> WindowGrant {
        let is_free = Arc::strong_count(&self.0) <= limit;
        WindowGrant(is_free.then(|| Arc::new(LargeWindow { _pool: self.0.clone() })))
    }

    /// Grants a large window, if any is left, to a connection that needs one.
    pub(super) fn grant_needed(&self) -> WindowGrant {
        self.large_if_fewer_than(MAX_LARGE_WINDOWS)
    }

    /// Grants a large window to a new connection, which may stay idle. Credit can't be revoked, so
    /// only half of the large windows are given out this way.
    pub(super) fn grant_speculative(&self) -> WindowGrant {
        self.large_if_fewer_than(MAX_LARGE_WINDOWS / 2)
    }
}

impl WindowGrant {
    pub(super) fn is_large(&self) -> bool {
        self.0.is_some()
    }

    pub(super) fn bytes(&self) -> usize {
        if self.is_large() { LARGE_WINDOW } else { SMALL_WINDOW }
    }
}

/// The credit that the device gives the guest.
#[derive(Default)]
pub(super) struct Window {
    pub(super) grant: WindowGrant,
    forwarded: Wrapping<u32>,
    forwarded_advertised: Wrapping<u32>,
    update_requested: bool,
}

impl Window {
    pub(super) fn on_forwarded(&mut self, len: usize) {
        self.forwarded += len as u32;
    }

    pub(super) fn request_update(&mut self) {
        self.update_requested = true;
    }

    /// Whether the window is small, and the connection has already forwarded a whole window of
    /// data.
    pub(super) fn should_grow(&self) -> bool {
        !self.grant.is_large() && self.forwarded.0 as usize >= SMALL_WINDOW
    }

    /// Whether to send a credit update: the guest has asked for one, or half of the window looks
    /// used to the guest. Linux caps the window at its own buffer size, whatever the device
    /// advertises.
    pub(super) fn needs_update(&self, backlog: usize, guest: &GuestBuffer) -> bool {
        let freed = (self.forwarded - self.forwarded_advertised).0 as usize;
        let size = self.grant.bytes().min(guest.size);
        self.update_requested || freed > 0 && freed + backlog >= size / 2
    }

    /// Writes the current credit into the header of a packet that is certain to be sent.
    pub(super) fn advertise(&mut self, header: &mut Header) {
        self.forwarded_advertised = self.forwarded;
        self.update_requested = false;
        header.buf_alloc = self.grant.bytes() as u32;
        header.fwd_cnt = self.forwarded.0;
    }
}

/// The credit that the guest gives the device.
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
        self.size = header.buf_alloc as usize;
        self.consumed = Wrapping(header.fwd_cnt);
        let sent = self.sent;
        let unread = sent - self.consumed;
        while self.unread_messages.pop_front_if(|end| sent - *end >= unread).is_some() {}
    }

    /// How many bytes the device may send to the guest.
    pub(super) fn credit(&self) -> usize {
        if self.unread_messages.len() > (self.size / MESSAGE_OVERHEAD).min(MAX_UNREAD_MESSAGES) {
            return 0;
        }
        self.size.saturating_sub((self.sent - self.consumed).0 as usize)
    }

    pub(super) fn on_bytes_sent(&mut self, len: usize) {
        self.sent += len as u32;
    }

    /// Returns false if the message has outgrown the guest's buffer. It can then never be finished,
    /// since the guest reads only whole messages.
    pub(super) fn on_message_part_sent(&mut self, len: usize, is_last: bool) -> bool {
        self.on_bytes_sent(len);
        self.unfinished = if is_last { 0 } else { self.unfinished + len };
        if is_last {
            self.unread_messages.push_back(self.sent);
        }
        self.unfinished < self.size
    }
}
