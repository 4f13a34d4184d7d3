//! Device memory behind a BAR. It has a memslot wherever the guest has put the BAR.
#![allow(unsafe_code)]

use std::io;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use parking_lot::Mutex;
use ringlet_bus::hypervisor::MappedBar;
use rustix::mm::{MapFlags, ProtFlags, mmap};
use vm_memory::MmapRegion;

use super::memslots::{HostRange, MemslotId, Memslots};

/// `T` owns the host mapping.
pub struct DeviceMemslot<T> {
    memslots: Arc<Memslots>,
    host: HostRange,
    /// The guest physical address and the memslot, while there is one.
    mapped: Mutex<Option<(u64, MemslotId)>>,
    backing: ManuallyDrop<T>,
}

impl<T> DeviceMemslot<T> {
    /// The memory has no guest address at first.
    ///
    /// # Safety
    /// `backing` must keep `host` mapped, for the guest to use.
    pub unsafe fn new(memslots: &Arc<Memslots>, host: HostRange, backing: T) -> Self {
        let backing = ManuallyDrop::new(backing);
        Self { memslots: memslots.clone(), host, mapped: Mutex::default(), backing }
    }

    pub fn backing(&self) -> &T {
        &self.backing
    }

    pub fn address(&self) -> Option<u64> {
        self.mapped.lock().as_ref().map(|&(gpa, _)| gpa)
    }

    /// Moves the memory to `address`, or unmaps it. `on_change` hears of the deletion of the old
    /// memslot and of the creation of the new one, each once it has succeeded.
    pub fn move_to(&self, address: Option<u64>, on_change: impl Fn(Option<u64>)) -> io::Result<()> {
        let mut mapped = self.mapped.lock();
        if let Some((gpa, id)) = &*mapped {
            if address == Some(*gpa) {
                return Ok(());
            }
            self.memslots.delete(id)?;
            *mapped = None;
            on_change(None);
        }
        if let Some(gpa) = address {
            // SAFETY: the backing has this range, and `drop` frees it only after the memslot is gone.
            *mapped = Some((gpa, unsafe { self.memslots.create(gpa, self.host) }?));
            on_change(address);
        }
        Ok(())
    }
}

impl<T> Drop for DeviceMemslot<T> {
    fn drop(&mut self) {
        // After a failure KVM may still use the host addresses, so the backing is leaked.
        if self.move_to(None, drop).is_ok() {
            // SAFETY: nothing uses the backing after this.
            unsafe { ManuallyDrop::drop(&mut self.backing) };
        }
    }
}

impl MappedBar for DeviceMemslot<MmapRegion> {
    fn set_address(&self, address: Option<u64>) -> io::Result<()> {
        self.move_to(address, drop)
    }
}

/// Maps whole pages of a VFIO device's file.
pub fn map_bar(
    memslots: &Arc<Memslots>,
    device: &dyn AsRawFd,
    offsets: Range<u64>,
) -> io::Result<DeviceMemslot<MmapRegion>> {
    let size = offsets.end - offsets.start;
    let reservation: MmapRegion = MmapRegion::new(size as usize).map_err(io::Error::other)?;
    let start = reservation.as_ptr();
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let flags = MapFlags::SHARED | MapFlags::FIXED;
    let host = HostRange { address: start.expose_provenance(), size, read_only: false };
    // SAFETY: `device` keeps the fd open. Its pages replace the reservation, which nothing else
    // uses, and which unmaps them only when it is dropped.
    unsafe {
        let fd = BorrowedFd::borrow_raw(device.as_raw_fd());
        mmap(start.cast(), size as usize, access, flags, fd, offsets.start)?;
        Ok(DeviceMemslot::new(memslots, host, reservation))
    }
}
