//! One PCI bus.
//!
//! A slot's number is its PCI device number. Slots from 32 up stand for the further functions of
//! those devices; see [`device_and_function`].

mod config_space;
mod host_bridge;
mod hotplug;
mod irqfd;
mod msix;
mod state;
mod vfio;
mod virtio;

use std::io;
use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, OnceLock};

pub use config_space::ConfigSpace;
use config_space::NUM_BARS;
use host_bridge::HostBridge;
pub use host_bridge::{BarWindow, ConfigIo, Ecam};
pub use hotplug::Hotplug;
use parking_lot::{Mutex, RwLock};
use ringlet_devices::Counts;
pub use vfio::VfioPci;
pub use virtio::VirtioPci;

/// A bus has 32 slots, and the host bridge takes the first.
pub const MAX_DEVICES: usize = 31;
/// How many functions a multifunction device can have.
pub const MAX_FUNCTIONS: usize = 8;
const DEVICE_NUMBERS: u8 = MAX_DEVICES as u8 + 1;

/// The PCI device number and the function number of a slot.
pub fn device_and_function(slot: u8) -> (u8, u8) {
    (slot % DEVICE_NUMBERS, slot / DEVICE_NUMBERS)
}

/// The slot of each function of the device with this number.
pub fn slots_of_device(device: u8) -> impl Iterator<Item = u8> {
    (device..=u8::MAX).step_by(DEVICE_NUMBERS.into())
}

/// A PCI function. Offsets and lengths come from the guest, and may be anything.
pub trait PciFunction: Send {
    /// The emulated configuration space.
    fn config_space(&mut self) -> &mut ConfigSpace;

    /// Handles a configuration read.
    fn read_config(&mut self, offset: usize, data: &mut [u8]) {
        self.config_space().read(offset, data);
    }

    /// Handles a configuration write.
    fn write_config(&mut self, offset: usize, data: &[u8]) {
        self.config_space().write(offset, data);
    }

    /// Handles an MMIO read in a BAR.
    fn read_bar(&mut self, _bar: usize, _offset: u64, _data: &mut [u8]) {}

    /// Handles an MMIO write in a BAR.
    fn write_bar(&mut self, _bar: usize, _offset: u64, _data: &[u8]) {}

    /// Releases the function's irqfds, ioeventfds and memslots.
    fn unplug(&mut self) {}

    /// The counters of each virtqueue that this process serves, by queue index.
    fn queue_counts(&self) -> Vec<(usize, Counts)> {
        Vec::new()
    }

    /// Stops the device, and returns the state that its configuration space doesn't hold.
    fn suspend(&mut self) -> io::Result<Option<ringlet_state::virtio::Virtio>> {
        Ok(None)
    }

    /// Restarts the device after [`suspend`](Self::suspend).
    fn resume(&mut self) {}

    /// Has the device mark its writes in the dirty log that guest memory has now, if any.
    fn follow_dirty_log(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// Takes on a saved state, and starts the device if it was running.
    fn restore(&mut self, state: &ringlet_state::pci::Function) -> io::Result<()> {
        self.config_space().write(0, &state.config_space);
        Ok(())
    }
}

#[derive(Default)]
struct Slot {
    function: Mutex<Option<Box<dyn PciFunction>>>,
    /// A copy of the function's enabled BARs, so that routing an access never waits for a busy
    /// function in another slot.
    bars: RwLock<[Option<Range<u64>>; NUM_BARS]>,
}

impl Slot {
    /// Returns `None` if the slot is empty.
    fn with_function<T>(&self, task: impl FnOnce(&mut dyn PciFunction) -> T) -> Option<T> {
        Some(task(self.function.lock().as_deref_mut()?))
    }

    fn update_bars(&self, function: &mut dyn PciFunction) {
        *self.bars.write() = std::array::from_fn(|bar| function.config_space().enabled_bar(bar));
    }

    fn read_config(&self, offset: usize, data: &mut [u8]) {
        self.with_function(|function| function.read_config(offset, data));
    }

    fn write_config(&self, offset: usize, data: &[u8]) {
        self.with_function(|function| {
            function.write_config(offset, data);
            self.update_bars(function);
        });
    }
}

/// Bus 0. The guest reaches it through [`ConfigIo`], [`Ecam`] and [`BarWindow`]s.
pub struct PciBus {
    /// Function 0 of each device.
    slots: [Slot; MAX_DEVICES + 1],
    /// The other functions, which few VMs have.
    further_slots: OnceLock<Vec<Slot>>,
    /// The `CONFIG_ADDRESS` register of [`ConfigIo`].
    config_address: AtomicU32,
    hotplug: Arc<Hotplug>,
}

impl Default for PciBus {
    /// A bus with only the host bridge on it.
    fn default() -> Self {
        let bus = Self {
            slots: Default::default(),
            further_slots: OnceLock::new(),
            config_address: AtomicU32::default(),
            hotplug: Default::default(),
        };
        bus.insert(0, HostBridge::new());
        bus
    }
}

impl PciBus {
    /// A bus whose host bridge is the one that firmware expects.
    pub fn for_firmware() -> Self {
        let bus = Self::default();
        bus.insert(0, HostBridge::for_firmware());
        bus
    }

    /// The bus's ACPI hotplug controller.
    pub fn hotplug(&self) -> &Arc<Hotplug> {
        &self.hotplug
    }

    fn all_slots(&self) -> impl Iterator<Item = &Slot> + Clone {
        self.slots.iter().chain(self.further_slots.get().into_iter().flatten())
    }

    fn slot(&self, number: u8) -> Option<&Slot> {
        self.all_slots().nth(number.into())
    }

    /// The slot that a configuration address names with these eight bits.
    fn slot_of_devfn(&self, devfn: u8) -> Option<&Slot> {
        self.slot(devfn.rotate_right(3))
    }

    /// Puts `function` in `slot`, without telling the guest.
    pub fn insert(&self, slot: u8, function: impl PciFunction + 'static) {
        if slot >= DEVICE_NUMBERS {
            let empty = || (DEVICE_NUMBERS..=u8::MAX).map(|_| Slot::default()).collect();
            self.further_slots.get_or_init(empty);
        }
        let slot = self.slot(slot).expect("every number has a slot now");
        *slot.function.lock() = Some(Box::new(function));
    }

    /// Empties the slot with this number.
    pub fn remove(&self, number: u8) {
        let Some(slot) = self.slot(number) else { return };
        let function = slot.function.lock().take();
        *slot.bars.write() = Default::default();
        if let Some(mut function) = function {
            function.unplug();
        }
        if number < DEVICE_NUMBERS {
            self.hotplug.clear_events(number);
        }
    }

    /// Gives every BAR an address, as firmware would: 64-bit prefetchable ones from `high` upwards,
    /// and the others from `low`. Returns the end of each group.
    pub fn assign_bars(&self, mut low: u64, mut high: u64) -> [u64; 2] {
        for slot in self.all_slots() {
            slot.with_function(|function| function.config_space().assign_bars(&mut low, &mut high));
        }
        [low, high]
    }

    /// See [`PciFunction::queue_counts`].
    pub fn queue_counts(&self, slot: u8) -> Vec<(usize, Counts)> {
        let counts = |slot: &Slot| slot.with_function(|function| function.queue_counts());
        self.slot(slot).and_then(counts).unwrap_or_default()
    }

    /// The slot and the BAR that `address` lies in, and the offset in that BAR.
    fn find_bar(&self, address: u64) -> Option<(&Slot, usize, u64)> {
        for slot in self.all_slots() {
            for (bar, range) in slot.bars.read().iter().enumerate() {
                if let Some(range) = range
                    && range.contains(&address)
                {
                    return Some((slot, bar, address - range.start));
                }
            }
        }
        None
    }
}
