//! A virtio driver for both ring layouts, which runs any device natively, with no VM.
//!
//! The driver shares no ring logic with the device side, so that the two can't agree on a mistake.
//! It panics when a device breaks the protocol or doesn't answer.

pub mod block;
pub mod cpus;
pub mod daemon;
pub mod dpdk;
mod driver;
pub mod fuse;
pub mod regions;
pub mod ring;
pub mod vsock;

use std::fs::File;

pub use driver::{Completion, Driver};
use ringlet_virtqueue::{Layout, Memory, features};
use rustix::fs::{MemfdFlags, memfd_create};
use vm_memory::{FileOffset, GuestAddress, GuestMemoryMmap};

/// Zeroed guest memory from address 0.
pub fn memory(len: usize) -> Memory {
    Memory::new(GuestMemoryMmap::from_ranges(&[(GuestAddress(0), len)]).unwrap())
}

/// Like [`memory`], but backed by a memfd, which a daemon can map.
pub fn shared_memory(len: usize) -> Memory {
    let file = File::from(memfd_create("guest", MemfdFlags::CLOEXEC).unwrap());
    file.set_len(len as u64).unwrap();
    let range = (GuestAddress(0), len, Some(FileOffset::new(file, 0)));
    Memory::new(GuestMemoryMmap::from_ranges_with_files([range]).unwrap())
}

/// Runs `test` four times: for each ring layout, with no optional ring features and with all of
/// them.
pub fn for_each_ring(test: impl Fn(u64)) {
    for layout in [Layout::Packed, Layout::Split] {
        let all = layout.offered_features() | features::IN_ORDER;
        for accepted in [all & (features::PACKED | features::VERSION_1), all] {
            println!("ring features {accepted:#x}");
            test(accepted);
        }
    }
}
