//! One PCI bus, reached through the configuration ports or through memory. Nothing here knows KVM.

mod config_space;
mod hotplug;
mod interrupt;
mod msix;
mod passthrough;
mod saving;
mod virtio;

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use config_space::{BARS, ConfigSpace, Identity};
use hotplug::Hotplug;
pub use interrupt::MsiMessage;
use parking_lot::{Mutex, RwLock};
pub use passthrough::Passthrough;
use ringlet_devices::Counts;
use ringlet_devices::regions::{Mapper, Region};
use ringlet_sys::event::EventFd;
pub use saving::BusState;
pub use virtio::VirtioPci;
use virtio::VirtioState;

/// A bus has 32 slots, and the host bridge takes one.
pub const MAX_DEVICES: usize = 31;

const ADDRESS_PORT: u16 = 0;
const DATA_PORT: u16 = 4;
const ADDRESS_ENABLED: u32 = 1 << 31;

/// The memory behind a device's regions.
pub trait Regions: Mapper {
    /// Shows the guest a region at `address`, or not at all.
    fn place(&self, region: u8, address: Option<u64>) -> io::Result<()>;
}

/// Memory that the guest reaches without an exit.
pub trait Placeable: Send {
    /// Shows it to the guest at `address`, or not at all.
    fn place(&self, address: Option<u64>) -> io::Result<()>;
}

/// The hypervisor's shortcuts between a guest and its devices.
pub trait Wiring: Send + Sync {
    /// Makes empty regions, which the guest doesn't see yet.
    fn add_regions(&self, regions: &[Region]) -> io::Result<Arc<dyn Regions>>;
    /// Maps whole pages of the file of a host's device, which the guest doesn't see yet.
    fn map_bar(&self, file: &dyn AsRawFd, offsets: Range<u64>) -> io::Result<Box<dyn Placeable>>;
    /// Delivers `message` whenever `event` is signalled, and at once if it already is.
    fn connect_interrupt(&self, event: &EventFd, message: MsiMessage) -> io::Result<()>;
    /// From here on, signals stay pending in `event`.
    fn disconnect_interrupt(&self, event: &EventFd) -> io::Result<()>;
    /// Signals `event` on every write to `address`.
    fn connect_kick(&self, event: &EventFd, address: u64) -> io::Result<()>;
    fn disconnect_kick(&self, event: &EventFd, address: u64) -> io::Result<()>;
}

/// A device in a slot. Offsets and lengths are the guest's, and may be anything.
pub trait Function: Send {
    fn config_space(&mut self) -> &mut ConfigSpace;

    fn read_config(&mut self, offset: usize, data: &mut [u8]) {
        self.config_space().read(offset, data);
    }

    fn write_config(&mut self, offset: usize, data: &[u8]) {
        self.config_space().write(offset, data);
    }

    fn read_bar(&mut self, _bar: usize, _offset: u64, _data: &mut [u8]) {}

    fn write_bar(&mut self, _bar: usize, _offset: u64, _data: &[u8]) {}

    /// Lets go of all that the hypervisor has of it.
    fn unplug(&mut self) {}

    /// The counts of each queue that this process serves, by its index.
    fn counts(&self) -> Vec<(usize, Counts)> {
        Vec::new()
    }

    /// Stops all work, and returns what the configuration space doesn't tell.
    fn suspend(&mut self) -> io::Result<Option<VirtioState>> {
        Ok(None)
    }

    fn resume(&mut self) {}

    fn restore(&mut self, config_space: &[u8], _rest: Option<&VirtioState>) -> io::Result<()> {
        self.config_space().write(0, config_space);
        Ok(())
    }
}

/// Linux trusts the configuration ports only if it finds this.
struct HostBridge(ConfigSpace);

impl Function for HostBridge {
    fn config_space(&mut self) -> &mut ConfigSpace {
        &mut self.0
    }
}

#[derive(Default)]
struct Slot {
    function: Mutex<Option<Box<dyn Function>>>,
    /// A copy of where its BARs answer, so that finding one device waits for no other.
    decoded: RwLock<[Option<Range<u64>>; BARS]>,
}

impl Slot {
    fn with<T>(&self, task: impl FnOnce(&mut dyn Function) -> T) -> Option<T> {
        Some(task(self.function.lock().as_deref_mut()?))
    }

    fn follow(&self, function: &mut dyn Function) {
        *self.decoded.write() = std::array::from_fn(|bar| function.config_space().decoded(bar));
    }

    fn write_config(&self, offset: usize, data: &[u8]) {
        self.with(|function| {
            function.write_config(offset, data);
            self.follow(function);
        });
    }
}

pub struct PciBus {
    slots: [Slot; MAX_DEVICES + 1],
    config_address: AtomicU32,
    pub hotplug: Hotplug,
}

impl PciBus {
    pub fn new() -> Self {
        let (slots, config_address, hotplug) = Default::default();
        let bus = Self { slots, config_address, hotplug };
        // The ids that the PCI ID registry has for a generic virtual host bridge.
        let bridge = Identity { vendor: 0x1b36, device: 0x0008, class: 0x06_00_00, revision: 0 };
        bus.insert(0, HostBridge(ConfigSpace::new(&bridge)));
        bus
    }

    pub fn insert(&self, slot: u8, function: impl Function + 'static) {
        *self.slots[usize::from(slot)].function.lock() = Some(Box::new(function));
    }

    pub fn remove(&self, index: u8) {
        let slot = &self.slots[usize::from(index)];
        let function = slot.function.lock().take();
        *slot.decoded.write() = Default::default();
        function.into_iter().for_each(|mut it| it.unplug());
        self.hotplug.forget(index);
    }

    /// Places registers from `low` upwards and plain memory from `high`, as firmware would. Returns
    /// where each ends.
    pub fn place_bars(&self, mut low: u64, mut high: u64) -> [u64; 2] {
        for slot in &self.slots {
            slot.with(|function| function.config_space().place_bars(&mut low, &mut high));
        }
        [low, high]
    }

    pub fn counts(&self, slot: u8) -> Vec<(usize, Counts)> {
        self.slots[usize::from(slot)].with(|function| function.counts()).unwrap_or_default()
    }

    /// The slot and the register that a data port stands for at the moment.
    fn selected(&self, port: u16, len: usize) -> Option<(&Slot, usize)> {
        let byte = usize::from(port.checked_sub(DATA_PORT)?);
        let address = self.config_address.load(Relaxed);
        // Bus 0, function 0, and none of AMD's extended register bits.
        let exists = address & 0xffff_0700 == ADDRESS_ENABLED && byte + len <= 4;
        let slot = self.slots.get(address as usize >> 11 & 0x1f).filter(|_| exists)?;
        Some((slot, (address & 0xfc) as usize + byte))
    }

    pub fn read_port(&self, port: u16, data: &mut [u8]) {
        if port == ADDRESS_PORT && data.len() == 4 {
            data.copy_from_slice(&self.config_address.load(Relaxed).to_le_bytes());
        } else if let Some((slot, offset)) = self.selected(port, data.len()) {
            slot.with(|function| function.read_config(offset, data));
        }
    }

    pub fn write_port(&self, port: u16, data: &[u8]) {
        if let (ADDRESS_PORT, Ok(address)) = (port, data.try_into()) {
            self.config_address.store(u32::from_le_bytes(address), Relaxed);
        } else if let Some((slot, offset)) = self.selected(port, data.len()) {
            slot.write_config(offset, data);
        }
    }

    /// The same for an offset in the window that has 4 KiB for each function.
    fn in_window(&self, offset: u64, len: usize) -> Option<(&Slot, usize)> {
        let exists = offset & 0x7000 == 0 && offset as usize % 4 + len <= 4;
        Some((self.slots.get(offset as usize >> 15).filter(|_| exists)?, offset as usize & 0xfff))
    }

    pub fn read_window(&self, offset: u64, data: &mut [u8]) {
        if let Some((slot, offset)) = self.in_window(offset, data.len()) {
            slot.with(|function| function.read_config(offset, data));
        }
    }

    pub fn write_window(&self, offset: u64, data: &[u8]) {
        if let Some((slot, offset)) = self.in_window(offset, data.len()) {
            slot.write_config(offset, data);
        }
    }

    fn decode(&self, address: u64) -> Option<(&Slot, usize, u64)> {
        self.slots.iter().find_map(|slot| {
            slot.decoded.read().iter().enumerate().find_map(|(bar, range)| {
                let range = range.as_ref().filter(|range| range.contains(&address))?;
                Some((slot, bar, address - range.start))
            })
        })
    }

    pub fn read_memory(&self, address: u64, data: &mut [u8]) {
        data.fill(0xff);
        if let Some((slot, bar, offset)) = self.decode(address) {
            slot.with(|function| function.read_bar(bar, offset, data));
        }
    }

    pub fn write_memory(&self, address: u64, data: &[u8]) {
        if let Some((slot, bar, offset)) = self.decode(address) {
            slot.with(|function| function.write_bar(bar, offset, data));
        }
    }
}

/// Fills `data` from `registers` at `offset`, with zeroes for what lies outside.
fn read_registers(registers: &[u8], offset: usize, data: &mut [u8]) {
    let available = registers.get(offset..).unwrap_or_default();
    let len = available.len().min(data.len());
    data[..len].copy_from_slice(&available[..len]);
    data[len..].fill(0);
}
