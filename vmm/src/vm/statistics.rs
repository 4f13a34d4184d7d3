//! What a guest reports about its memory through the balloon.

use ringlet_devices::balloon::Statistics;

/// The guest's own figures, so don't trust them. A figure that it doesn't report is `None`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStatistics {
    /// The bytes that the guest's kernel manages.
    pub total: Option<u64>,
    /// The bytes that are not in use at all.
    pub free: Option<u64>,
    /// The bytes that new programs could have without swapping.
    pub available: Option<u64>,
    /// The bytes in the guest's page cache.
    pub cached: Option<u64>,
    /// The bytes swapped in.
    pub swapped_in: Option<u64>,
    /// The bytes swapped out.
    pub swapped_out: Option<u64>,
    /// The page faults that needed I/O.
    pub major_faults: Option<u64>,
    /// The other page faults. Linux counts major ones here too.
    pub minor_faults: Option<u64>,
    /// The processes that the OOM killer has killed.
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
