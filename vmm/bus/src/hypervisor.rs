//! What a transport needs of the hypervisor to keep the VMM off the data path.

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use ringlet_devices::regions::{Mapper, Region};
use ringlet_sys::event::EventFd;

/// The write that raises a message-signalled interrupt.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MsiMessage {
    /// The address written to.
    pub address: u64,
    /// The value written.
    pub data: u32,
}

/// The host memory behind a virtio device's shared memory regions.
pub trait SharedMemory: Mapper {
    /// Maps the region with this id into the guest at `address`, or unmaps it.
    fn set_address(&self, region: u8, address: Option<u64>) -> io::Result<()>;
}

/// Pages of a passed-through device's BAR, which the guest accesses without an exit.
pub trait MappedBar: Send {
    /// Maps the pages into the guest at `address`, or unmaps them.
    fn set_address(&self, address: Option<u64>) -> io::Result<()>;
}

/// Memslots, irqfds and ioeventfds.
pub trait Hypervisor: Send + Sync {
    /// Creates empty shared memory regions, which have no guest address yet.
    fn create_shared_memory(&self, regions: &[Region]) -> io::Result<Arc<dyn SharedMemory>>;

    /// Maps whole pages of a VFIO device's file, which have no guest address yet.
    fn map_bar(&self, device: &dyn AsRawFd, offsets: Range<u64>) -> io::Result<Box<dyn MappedBar>>;

    /// Delivers `message` whenever `event` is signalled, and at once if it already is.
    fn register_irqfd(&self, event: &EventFd, message: MsiMessage) -> io::Result<()>;

    /// Stops delivering. Later signals stay pending in `event`.
    fn unregister_irqfd(&self, event: &EventFd) -> io::Result<()>;

    /// Signals `event` on every guest write to the MMIO `address`.
    fn register_ioeventfd(&self, event: &EventFd, address: u64) -> io::Result<()>;

    /// Signals `event` whenever the guest writes these 32 bits to the MMIO `address`, for as long as
    /// the VM exists.
    fn register_ioeventfd_for_value(
        &self,
        event: &EventFd,
        address: u64,
        value: u32,
    ) -> io::Result<()>;

    /// Makes writes to `address` exit to the VMM again.
    fn unregister_ioeventfd(&self, event: &EventFd, address: u64) -> io::Result<()>;
}
