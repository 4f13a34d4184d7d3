//! Counts the data that a device moves.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// A device's counts by name, since it was made.
pub type Counts = Vec<(&'static str, u64)>;

/// Transfers in one direction.
#[derive(Default)]
pub(crate) struct Tally {
    transfers: AtomicU64,
    bytes: AtomicU64,
}

impl Tally {
    /// Only one thread at a time calls this, so it takes no locked instruction.
    #[inline]
    pub(crate) fn add(&self, transfers: usize, bytes: usize) {
        self.transfers.store(self.transfers.load(Relaxed).wrapping_add(transfers as u64), Relaxed);
        self.bytes.store(self.bytes.load(Relaxed).wrapping_add(bytes as u64), Relaxed);
    }
}

/// What one queue has carried. Only its worker writes here.
#[derive(Default)]
#[repr(align(64))]
pub struct QueueCounts {
    pub(crate) is_served: AtomicBool,
    pub(crate) requests: Tally,
    pub(crate) interrupts: AtomicU64,
    pub(crate) errors: AtomicU64,
}

impl QueueCounts {
    /// Nothing, unless a worker of this process has served the queue.
    pub fn read(&self) -> Option<Counts> {
        let Self { is_served, requests, interrupts, errors } = self;
        let counts = [
            ("requests", &requests.transfers),
            ("bytes", &requests.bytes),
            ("interrupts", interrupts),
            ("errors", errors),
        ];
        is_served.load(Relaxed).then(|| counts.map(|(name, it)| (name, it.load(Relaxed))).into())
    }
}

/// The transfers of one worker, on a cache line of their own.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct Traffic {
    pub(crate) to_guest: Tally,
    pub(crate) from_guest: Tally,
}

impl Traffic {
    pub(crate) fn for_workers(count: usize) -> Vec<Arc<Self>> {
        (0..count).map(|_| Arc::default()).collect()
    }

    /// The `names` are for transfers and bytes to the guest, and then for those from it.
    pub(crate) fn sum(workers: &[Arc<Self>], names: [&'static str; 4]) -> Counts {
        let mut counts = names.map(|name| (name, 0u64));
        for Self { to_guest: to, from_guest: from } in workers.iter().map(Arc::as_ref) {
            let parts = [&to.transfers, &to.bytes, &from.transfers, &from.bytes];
            for ((_, sum), part) in counts.iter_mut().zip(parts) {
                *sum = sum.wrapping_add(part.load(Relaxed));
            }
        }
        counts.into()
    }
}
