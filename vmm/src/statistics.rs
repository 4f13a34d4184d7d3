//! What the host has counted of a guest, and what the guest says of its memory.

use std::collections::BTreeMap;

use ringlet_devices::balloon::Statistics;

/// Counts by source, such as `vcpu0`, `_disk0` or `_disk0/queue0`, and then by name.
pub type Counters = BTreeMap<String, BTreeMap<String, u64>>;

/// A guest's own figures, which it may make up. Those that it doesn't give are `None`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStatistics {
    /// The bytes that it manages.
    pub total: Option<u64>,
    /// The bytes that it doesn't use at all.
    pub free: Option<u64>,
    /// The bytes that new programs could have without swapping.
    pub available: Option<u64>,
    /// The bytes in its page cache.
    pub cached: Option<u64>,
    /// The bytes that it has swapped in.
    pub swapped_in: Option<u64>,
    /// The bytes that it has swapped out.
    pub swapped_out: Option<u64>,
    /// Its page faults that took I/O.
    pub major_faults: Option<u64>,
    /// Its other page faults. Linux counts all of them here.
    pub minor_faults: Option<u64>,
    /// The processes that it killed for lack of memory.
    pub oom_kills: Option<u64>,
}

impl MemoryStatistics {
    pub(crate) fn new(by_tag: Statistics) -> Self {
        Self {
            swapped_in: by_tag[0],
            swapped_out: by_tag[1],
            major_faults: by_tag[2],
            minor_faults: by_tag[3],
            free: by_tag[4],
            total: by_tag[5],
            available: by_tag[6],
            cached: by_tag[7],
            oom_kills: by_tag[10],
        }
    }
}
