//! Guest memory, and the translation of guest physical addresses to host addresses.

#[cfg(loom)]
pub(crate) mod shadow;

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, PoisonError, RwLock};

use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};

use crate::device_memory::DeviceMemory;
use crate::dirty_log::DirtyLog;
use crate::error::Error;

/// A guest's memory. Clones share it, and it stays mapped until the last one is dropped.
#[derive(Clone)]
pub struct Memory(Arc<Shared>);

/// The creator of a [`Memory`]'s mappings, which knows what backs them.
pub trait Owner: Send + Sync + 'static {
    /// Replaces any private file mapping at these host addresses, whose contents the guest no
    /// longer needs, and returns whether that worked. Discarding pages of such a mapping would
    /// bring back the file's data instead of zeroes.
    fn detach(&self, _addresses: Range<usize>) -> bool {
        true
    }

    /// The host addresses at which a private file mapping has data, whether or not the pages were
    /// faulted in.
    fn inherited(&self) -> Vec<Range<usize>> {
        Vec::new()
    }
}

impl Owner for () {}

/// While this guard exists, no page of the memory is released to the host.
pub struct Pinned(Memory);

impl Drop for Pinned {
    fn drop(&mut self) {
        *self.0.0.pins.write().unwrap_or_else(PoisonError::into_inner) -= 1;
    }
}

struct Shared {
    regions: Box<[Region]>,
    mapping: GuestMemoryMmap,
    owner: Box<dyn Owner>,
    /// Device memory that buffers may lie in, each with its guest address.
    devices: RwLock<Vec<(u64, Arc<dyn DeviceMemory>)>>,
    dirty_log: RwLock<Option<Arc<DirtyLog>>>,
    is_incomplete: AtomicBool,
    usable_end: AtomicU64,
    pins: RwLock<usize>,
    #[cfg(loom)]
    shadow: shadow::Shadow,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Region {
    guest_start: u64,
    len: u64,
    host_start: usize,
}

impl Region {
    /// The host address of a range that lies wholly in this region.
    #[inline]
    pub(crate) fn translate(&self, address: u64, len: u64) -> Option<usize> {
        let offset = address.wrapping_sub(self.guest_start);
        (offset < self.len && len <= self.len - offset).then(|| self.host_start + offset as usize)
    }

    pub(crate) fn bytes_from(&self, address: u64) -> u64 {
        self.len - (address - self.guest_start)
    }
}

impl Memory {
    /// Wraps guest memory that unmaps itself on drop.
    pub fn new(mapping: GuestMemoryMmap) -> Self {
        Self::with_owner(mapping, ())
    }

    /// Wraps guest memory that `owner` has mapped, and keeps `owner` alive.
    pub fn with_owner(mapping: GuestMemoryMmap, owner: impl Owner) -> Self {
        let regions = mapping.iter().map(|region| Region {
            guest_start: region.start_addr().0,
            len: region.len(),
            host_start: region.as_ptr().expose_provenance(),
        });
        Self(Arc::new(Shared {
            regions: regions.collect(),
            mapping,
            owner: Box::new(owner),
            devices: RwLock::default(),
            dirty_log: RwLock::default(),
            is_incomplete: false.into(),
            usable_end: u64::MAX.into(),
            pins: RwLock::default(),
            #[cfg(loom)]
            shadow: Default::default(),
        }))
    }

    /// The same memory, for the crates that build on `vm-memory`.
    #[inline]
    pub fn mapping(&self) -> &GuestMemoryMmap {
        &self.0.mapping
    }

    /// The owner that was passed to [`with_owner`](Self::with_owner).
    pub fn owner(&self) -> &dyn Owner {
        &*self.0.owner
    }

    /// Keeps rings and buffers out of the mapping from this guest physical address on. Once a device has
    /// started, the address may only rise.
    pub fn set_usable_end(&self, address: u64) {
        self.0.usable_end.store(address, Ordering::Release);
    }

    /// See [`set_usable_end`](Self::set_usable_end).
    #[inline]
    pub fn usable_end(&self) -> u64 {
        self.0.usable_end.load(Ordering::Acquire)
    }

    /// The guest physical addresses of each region, up to the [usable end](Self::set_usable_end).
    pub fn usable_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let end = self.usable_end();
        let regions = self.0.regions.iter();
        let ranges =
            regions.map(move |region| region.guest_start..end.min(region.guest_start + region.len));
        ranges.filter(|range| !range.is_empty())
    }

    /// Makes `device` known at a guest address, or unknown with `None`. Buffers may lie in device
    /// memory, but rings may not.
    pub fn place(&self, device: &Arc<dyn DeviceMemory>, address: Option<u64>) {
        let mut devices = self.0.devices.write().unwrap_or_else(PoisonError::into_inner);
        devices.retain(|(_, other)| !Arc::ptr_eq(other, device));
        if let Some(address) = address {
            devices.push((address, device.clone()));
        }
    }

    /// Sets the log in which the devices that start from now on mark what they write.
    pub fn set_dirty_log(&self, log: Option<Arc<DirtyLog>>) {
        *self.0.dirty_log.write().unwrap_or_else(PoisonError::into_inner) = log;
    }

    /// See [`set_dirty_log`](Self::set_dirty_log).
    pub fn dirty_log(&self) -> Option<Arc<DirtyLog>> {
        self.0.dirty_log.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// The guest physical address of a host address in RAM or in device memory.
    pub(crate) fn guest_address(&self, host: usize) -> Option<u64> {
        let within = |region: Region| {
            let offset = host.wrapping_sub(region.host_start) as u64;
            (offset < region.len).then(|| region.guest_start + offset)
        };
        self.0.regions.iter().copied().find_map(within).or_else(|| {
            let devices = self.0.devices.read().unwrap_or_else(PoisonError::into_inner);
            devices.iter().find_map(|&(guest_start, ref device)| {
                within(Region { guest_start, len: device.size(), host_start: device.start() })
            })
        })
    }

    /// Stops pages from being released, for a device that does DMA. Its IOMMU mappings would keep
    /// pointing at a released page, while the guest gets a new one.
    pub fn pin(&self) -> Pinned {
        *self.0.pins.write().unwrap_or_else(PoisonError::into_inner) += 1;
        Pinned(self.clone())
    }

    /// Runs `task` unless the memory is [pinned](Self::pin). A call to `pin` waits for the task.
    pub fn unless_pinned<T>(&self, task: impl FnOnce() -> T) -> Option<T> {
        let pins = self.0.pins.read().unwrap_or_else(PoisonError::into_inner);
        (*pins == 0).then(task)
    }

    /// Records that the guest may have memory that this process has not mapped. A buffer at an
    /// unknown address then fails its own request with EFAULT, and doesn't break the virtqueue.
    pub fn set_incomplete(&self) {
        self.0.is_incomplete.store(true, Relaxed);
    }

    pub(crate) fn is_incomplete(&self) -> bool {
        self.0.is_incomplete.load(Relaxed)
    }

    /// The device memory that contains a whole range, and the range's host address.
    pub(crate) fn device_of(
        &self,
        address: u64,
        len: u64,
    ) -> Option<(Arc<dyn DeviceMemory>, usize)> {
        let devices = self.0.devices.read().unwrap_or_else(PoisonError::into_inner);
        devices.iter().find_map(|&(guest_start, ref device)| {
            let region = Region { guest_start, len: device.size(), host_start: device.start() };
            region.translate(address, len).map(|host| (device.clone(), host))
        })
    }

    #[inline]
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// A guest has only a few regions, so a linear scan is faster than a binary search.
    #[inline]
    pub(crate) fn region_of(&self, address: u64) -> Option<Region> {
        let mut regions = self.0.regions.iter();
        let region =
            regions.find(|region| address.wrapping_sub(region.guest_start) < region.len)?;
        let end = self.usable_end();
        (address < end).then(|| Region { len: region.len.min(end - region.guest_start), ..*region })
    }

    /// The host address of a range that lies in one region.
    #[inline]
    pub(crate) fn translate(&self, address: u64, len: u64) -> Result<usize, Error> {
        self.region_of(address)
            .and_then(|region| region.translate(address, len))
            .ok_or(Error::Unmapped { address, len })
    }

    #[cfg(loom)]
    pub(crate) fn shadow(&self) -> &shadow::Shadow {
        &self.0.shadow
    }
}
