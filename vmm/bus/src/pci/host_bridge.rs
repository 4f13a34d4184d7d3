//! The host bridge, which turns port I/O and MMIO into configuration and BAR accesses.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::config_space::{ConfigSpace, Identity};
use super::{PciBus, PciFunction, Slot};
use crate::bus::{BusDevice, GuestRequest};

const CONFIG_ADDRESS: u64 = 0;
const CONFIG_DATA: u64 = 4;
const CONFIG_ENABLE: u32 = 1 << 31;

/// The function in slot 0. Linux trusts the configuration ports only if it finds a host bridge.
pub struct HostBridge(ConfigSpace);

impl HostBridge {
    pub fn new() -> Self {
        // The PCI ID registry has these ids for a generic virtual host bridge.
        let identity = Identity { vendor: 0x1b36, device: 0x0008, class: 0x06_00_00, revision: 0 };
        Self(ConfigSpace::new(&identity))
    }

    /// Has the ids by which firmware for Cloud Hypervisor recognizes its machine.
    pub fn for_firmware() -> Self {
        let identity = Identity { vendor: 0x8086, device: 0x0d57, class: 0x06_00_00, revision: 0 };
        Self(ConfigSpace::new(&identity))
    }
}

impl PciFunction for HostBridge {
    fn config_space(&mut self) -> &mut ConfigSpace {
        &mut self.0
    }
}

/// Configuration mechanism 1: the eight ports of `CONFIG_ADDRESS` and `CONFIG_DATA`.
pub struct ConfigIo(pub Arc<PciBus>);

impl ConfigIo {
    /// The slot and the configuration offset that an access to `CONFIG_DATA` reaches.
    fn target(&self, port: u64, len: usize) -> Option<(&Slot, usize)> {
        let byte = port.checked_sub(CONFIG_DATA)? as usize;
        let address = self.0.config_address.load(Relaxed);
        // Only bus 0 exists, and AMD's extended register bits must be clear.
        if address & 0xffff_0000 != CONFIG_ENABLE || byte + len > 4 {
            return None;
        }
        let slot = self.0.slot_of_devfn((address >> 8) as u8)?;
        Some((slot, (address & 0xfc) as usize + byte))
    }
}

impl BusDevice for ConfigIo {
    fn read(&self, port: u64, data: &mut [u8]) {
        if port == CONFIG_ADDRESS && data.len() == 4 {
            data.copy_from_slice(&self.0.config_address.load(Relaxed).to_le_bytes());
        } else if let Some((slot, offset)) = self.target(port, data.len()) {
            slot.read_config(offset, data);
        }
    }

    fn write(&self, port: u64, data: &[u8]) -> Option<GuestRequest> {
        if let (CONFIG_ADDRESS, Ok(address)) = (port, data.try_into()) {
            self.0.config_address.store(u32::from_le_bytes(address), Relaxed);
        } else if let Some((slot, offset)) = self.target(port, data.len()) {
            slot.write_config(offset, data);
        }
        None
    }
}

/// The memory-mapped configuration spaces of bus 0, with 4 KiB for each function.
pub struct Ecam(pub Arc<PciBus>);

impl Ecam {
    fn target(&self, offset: u64, len: usize) -> Option<(&Slot, usize)> {
        let devfn = u8::try_from(offset >> 12).ok()?;
        if offset as usize % 4 + len > 4 {
            return None;
        }
        Some((self.0.slot_of_devfn(devfn)?, offset as usize & 0xfff))
    }
}

impl BusDevice for Ecam {
    fn read(&self, offset: u64, data: &mut [u8]) {
        if let Some((slot, offset)) = self.target(offset, data.len()) {
            slot.read_config(offset, data);
        }
    }

    fn write(&self, offset: u64, data: &[u8]) -> Option<GuestRequest> {
        let (slot, offset) = self.target(offset, data.len())?;
        slot.write_config(offset, data);
        None
    }
}

/// A range of guest physical addresses in which the guest may place BARs.
pub struct BarWindow {
    /// The bus whose functions answer.
    pub bus: Arc<PciBus>,
    /// The window's first address.
    pub start: u64,
}

impl BusDevice for BarWindow {
    fn read(&self, offset: u64, data: &mut [u8]) {
        if let Some((slot, bar, offset)) = self.bus.find_bar(self.start + offset) {
            slot.with_function(|function| function.read_bar(bar, offset, data));
        }
    }

    fn write(&self, offset: u64, data: &[u8]) -> Option<GuestRequest> {
        let (slot, bar, offset) = self.bus.find_bar(self.start + offset)?;
        slot.with_function(|function| function.write_bar(bar, offset, data));
        None
    }
}
