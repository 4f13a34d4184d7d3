//! The memslots of a virtio device's shared memory regions, such as a DAX window.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::sync::Arc;

use ringlet_bus::hypervisor::SharedMemory;
use ringlet_devices::regions::{Mapper, Region, Source, Window};
use ringlet_virtqueue::DeviceMemory;
use rustix::io::Errno;

use super::dax_faults::{DaxFaults, DaxWindow};
use super::device_memslot::DeviceMemslot;
use super::memslots::{HostRange, Memslots};

enum Backing {
    ReadOnly(Window),
    Writable(Arc<DaxWindow>),
}

pub struct SharedMemoryMemslots {
    memslots: Arc<Memslots>,
    /// Each region's id and memory.
    regions: Vec<(u8, DeviceMemslot<Backing>)>,
}

impl SharedMemoryMemslots {
    pub fn new(
        memslots: &Arc<Memslots>,
        dax_faults: &DaxFaults,
        regions: &[Region],
    ) -> io::Result<Self> {
        let mut all = Self { memslots: memslots.clone(), regions: Vec::new() };
        for &Region { id, size, writable } in regions {
            let (address, backing) = if writable {
                let window = dax_faults.new_window(size)?;
                (window.start(), Backing::Writable(window))
            } else {
                let window = Window::new(size)?;
                (window.start(), Backing::ReadOnly(window))
            };
            let host = HostRange { address, size, read_only: !writable };
            // SAFETY: the window has this range, and exists for the guest.
            all.regions.push((id, unsafe { DeviceMemslot::new(memslots, host, backing) }));
        }
        Ok(all)
    }

    fn get(&self, region: u8) -> io::Result<&DeviceMemslot<Backing>> {
        let (_, memslot) = self.regions.iter().find(|(id, _)| *id == region).ok_or(Errno::INVAL)?;
        Ok(memslot)
    }
}

impl Mapper for SharedMemoryMemslots {
    fn map(&self, region: u8, range: Range<u64>, source: Option<Source>) -> io::Result<()> {
        match self.get(region)?.backing() {
            Backing::ReadOnly(window) => window.map(range, source),
            Backing::Writable(window) => window.map(range, source),
        }
    }

    fn address(&self, region: u8) -> Option<u64> {
        self.get(region).ok()?.address()
    }
}

impl SharedMemory for SharedMemoryMemslots {
    fn set_address(&self, region: u8, address: Option<u64>) -> io::Result<()> {
        let memslot = self.get(region)?;
        memslot.move_to(address, |address| {
            // A request's buffers may lie in a DAX window, so devices must know its address too.
            if let Backing::Writable(window) = memslot.backing() {
                self.memslots.memory().place(&(window.clone() as _), address);
            }
        })
    }
}

impl Drop for SharedMemoryMemslots {
    /// Also takes the windows out of the memory that devices see, which outlives a reboot.
    fn drop(&mut self) {
        for (id, _) in &self.regions {
            let _ = self.set_address(*id, None);
        }
    }
}
