//! Counters of requests and bytes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// Named counters, which start at zero when the device is created.
pub type Counts = Vec<(&'static str, u64)>;

/// Transfers in one direction.
#[derive(Default)]
pub(crate) struct Tally {
    transfers: AtomicU64,
    bytes: AtomicU64,
}

impl Tally {
    /// Only one thread at a time calls this, so it needs no locked instruction.
    #[inline]
    pub(crate) fn add(&self, transfers: usize, bytes: usize) {
        self.transfers.store(self.transfers.load(Relaxed).wrapping_add(transfers as u64), Relaxed);
        self.bytes.store(self.bytes.load(Relaxed).wrapping_add(bytes as u64), Relaxed);
    }
}

/// One virtqueue's counters, on a cache line of their own. Only the virtqueue's worker updates
/// them.
#[derive(Default)]
#[repr(align(64))]
pub struct QueueCounts {
    pub(crate) is_served: AtomicBool,
    pub(crate) requests: Tally,
    pub(crate) interrupts: AtomicU64,
    pub(crate) errors: AtomicU64,
}

impl QueueCounts {
    /// Reads the counters. Returns `None` if no worker in this process has served the virtqueue.
    pub fn read(&self) -> Option<Counts> {
        let Self { is_served, requests, interrupts, errors } = self;
        let counts = [
            ("requests", &requests.transfers),
            ("bytes", &requests.bytes),
            ("interrupts", interrupts),
            ("errors", errors),
        ];
        is_served
            .load(Relaxed)
            .then(|| counts.map(|(name, counter)| (name, counter.load(Relaxed))).into())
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

    /// Adds up the workers' counters. `names` are for the transfers and the bytes to the guest,
    /// then the transfers and the bytes from the guest.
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
