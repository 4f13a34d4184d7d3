//! One PCI bus, reached through the configuration ports. Nothing here knows KVM.

mod config_space;
mod msix;
mod saving;
mod virtio;

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use config_space::{ConfigSpace, Identity, REGISTERS};
pub use msix::MsiMessage;
use parking_lot::{Mutex, RwLock};
use ringlet_devices::regions::{Mapper, Region};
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

/// The hypervisor's shortcuts between a guest and its devices.
pub trait Wiring: Send + Sync {
    /// Makes empty regions, which the guest doesn't see yet.
    fn add_regions(&self, regions: &[Region]) -> io::Result<Arc<dyn Regions>>;
    /// Delivers `message` whenever `event` is signalled, and at once if it already is.
    fn connect_interrupt(&self, event: &OwnedFd, message: MsiMessage) -> io::Result<()>;
    /// From here on, signals stay pending in `event`.
    fn disconnect_interrupt(&self, event: &OwnedFd) -> io::Result<()>;
    /// Signals `event` on every write to `address`.
    fn connect_kick(&self, event: &OwnedFd, address: u64) -> io::Result<()>;
    fn disconnect_kick(&self, event: &OwnedFd, address: u64) -> io::Result<()>;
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

    fn read_bar(&mut self, _offset: u64, _data: &mut [u8]) {}

    fn write_bar(&mut self, _offset: u64, _data: &[u8]) {}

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

struct Slot {
    function: Mutex<Box<dyn Function>>,
    /// A copy of where its registers answer, so that finding one device waits for no other.
    decoded: RwLock<Option<Range<u64>>>,
}

pub struct PciBus {
    slots: Vec<Slot>,
    config_address: AtomicU32,
    next_low: u64,
    /// From the start of the window for regions to the end of the last.
    high: Range<u64>,
}

impl PciBus {
    /// A bus that places registers from `low` upwards, and regions from `high`.
    pub fn new(low: u64, high: u64) -> Self {
        let mut bus =
            Self { slots: Vec::new(), config_address: 0.into(), next_low: low, high: high..high };
        // The ids that the PCI ID registry has for a generic virtual host bridge.
        let bridge = Identity { vendor: 0x1b36, device: 0x0008, class: 0x06_00_00, revision: 0 };
        bus.add(HostBridge(ConfigSpace::new(&bridge)));
        bus
    }

    pub fn add(&mut self, mut function: impl Function + 'static) {
        assert!(self.slots.len() <= MAX_DEVICES, "the configuration was checked");
        function.config_space().place_bars(&mut self.next_low, &mut self.high.end);
        self.slots.push(Slot { function: Mutex::new(Box::new(function)), decoded: None.into() });
    }

    /// Where the last region ends, if there is any.
    pub fn end_of_regions(&self) -> Option<u64> {
        (!self.high.is_empty()).then_some(self.high.end)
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
            slot.function.lock().read_config(offset, data);
        }
    }

    pub fn write_port(&self, port: u16, data: &[u8]) {
        if let (ADDRESS_PORT, Ok(address)) = (port, data.try_into()) {
            self.config_address.store(u32::from_le_bytes(address), Relaxed);
        } else if let Some((slot, offset)) = self.selected(port, data.len()) {
            let mut function = slot.function.lock();
            function.write_config(offset, data);
            *slot.decoded.write() = function.config_space().decoded(REGISTERS);
        }
    }

    fn decode(&self, address: u64) -> Option<(&Slot, u64)> {
        self.slots.iter().find_map(|slot| {
            let range = slot.decoded.read().clone().filter(|range| range.contains(&address))?;
            Some((slot, address - range.start))
        })
    }

    pub fn read_memory(&self, address: u64, data: &mut [u8]) {
        data.fill(0xff);
        if let Some((slot, offset)) = self.decode(address) {
            slot.function.lock().read_bar(offset, data);
        }
    }

    pub fn write_memory(&self, address: u64, data: &[u8]) {
        if let Some((slot, offset)) = self.decode(address) {
            slot.function.lock().write_bar(offset, data);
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
