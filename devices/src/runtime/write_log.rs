//! Marks what a virtqueue's device writes in the dirty log.

use std::ops::Range;
use std::sync::Arc;

use ringlet_virtqueue::{Chain, DirtyLog, Layout, Memory, RingConfig};

pub(super) struct WriteLog {
    log: Arc<DirtyLog>,
    /// All three areas, since a request that is put back is written to the driver's.
    ring: [Range<u64>; 3],
    /// A handler may write to a completed request until that is published.
    completed: Vec<Range<u64>>,
}

impl WriteLog {
    /// Returns `None` unless the memory has a dirty log.
    pub(super) fn new(memory: &Memory, ring: &RingConfig, features: u64) -> Option<Box<Self>> {
        let ring = ring.areas(Layout::negotiated(features));
        Some(Box::new(Self { log: memory.dirty_log()?, ring, completed: Vec::new() }))
    }

    #[cold]
    pub(super) fn complete(&mut self, chain: &Chain, written: usize) {
        // The balloon's requests are large and writable, but nothing is written to them.
        if written > 0 {
            self.completed.extend(chain.writable_addresses());
        }
    }

    /// Call this before publishing, so that a daemon's crash leaves no completed request unmarked.
    #[cold]
    pub(super) fn mark_buffers(&mut self) {
        self.completed.drain(..).for_each(|addresses| self.log.mark(addresses));
    }

    /// A migration ends only after the worker has stopped, so once, at that time, is enough.
    pub(super) fn mark_ring(&self) {
        self.ring.iter().for_each(|area| self.log.mark(area.clone()));
    }
}
