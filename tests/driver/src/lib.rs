//! A virtio driver for both ring layouts, which runs any device natively, with no VM.
//!
//! It shares no ring logic with the device side, so that the two can't agree on a mistake. It
//! panics when a device breaks the protocol or doesn't answer.

mod driver;
pub mod ring;

pub use driver::{Completion, Driver};
use ringlet_virtqueue::{Layout, Memory, features};
use vm_memory::{GuestAddress, GuestMemoryMmap};

/// Zeroed guest memory from address 0.
pub fn memory(len: usize) -> Memory {
    Memory::new(GuestMemoryMmap::from_ranges(&[(GuestAddress(0), len)]).unwrap())
}

/// Runs `test` with the ring features of a plain driver and of an eager one, for each layout.
pub fn for_each_ring(test: impl Fn(u64)) {
    for layout in [Layout::Packed, Layout::Split] {
        let all = layout.offered_features() | features::IN_ORDER;
        for accepted in [all & (features::PACKED | features::VERSION_1), all] {
            println!("ring features {accepted:#x}");
            test(accepted);
        }
    }
}
