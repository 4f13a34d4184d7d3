//! The devices of a machine whose transport is virtio-mmio.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use ringlet_bus::mmio::VirtioMmio;
use ringlet_state::{malformed, virtio as saved};

use crate::arch::layout::{self, GIB};
use crate::error::{Context, Result};
use crate::memory::MemoryManager;

/// The devices, by slot. A slot determines a device's address and interrupt.
#[derive(Clone, Default)]
pub struct MmioDevices(pub BTreeMap<u8, Arc<VirtioMmio>>);

impl MmioDevices {
    /// Puts the shared memory regions where a PCI bus would have its 64-bit BARs.
    pub fn place_regions(&self, memory: &MemoryManager, pmem_end: u64) -> Result<()> {
        let mut next = layout::pci_window_64(pmem_end).start;
        for device in self.0.values() {
            for (id, size) in device.regions() {
                // Linux hot-adds a DAX window as memory, in sections that it must not share.
                let address = next.next_multiple_of(GIB);
                next = address + size;
                memory.check_device_memory_end(next)?;
                device.place_region(id, address).context("map a device's memory")?;
            }
        }
        Ok(())
    }

    /// Stops every device, and returns the state. Call [`resume`](Self::resume) even after an error.
    pub fn suspend(&self) -> io::Result<Vec<saved::Mmio>> {
        self.0.values().map(|device| device.suspend()).collect()
    }

    pub fn resume(&self) {
        for device in self.0.values() {
            device.resume();
        }
    }

    pub fn follow_dirty_log(&self) -> io::Result<()> {
        self.0.values().map(|device| device.follow_dirty_log()).fold(Ok(()), io::Result::and)
    }

    pub fn restore(&self, states: &[saved::Mmio]) -> io::Result<()> {
        if self.0.len() != states.len() {
            return Err(malformed("it has other devices than it lists"));
        }
        let pairs = || self.0.values().zip(states);
        pairs().try_for_each(|(device, state)| device.restore(state))?;
        pairs().try_for_each(|(device, state)| device.restart(state))
    }
}
