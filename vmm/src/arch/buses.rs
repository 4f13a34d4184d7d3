//! The address spaces in which a vCPU finds devices.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use ringlet_bus::mmio::VirtioMmio;
use ringlet_bus::pci::{BarWindow, Ecam, PciBus};
use ringlet_bus::{Bus, BusDevice};

use super::layout::{PCI_ECAM, PCI_WINDOW_32, pci_window_64, virtio_mmio};

/// The devices that every architecture has, at addresses of its own choosing.
pub struct PlatformDevices {
    pub serial: Arc<dyn BusDevice>,
    pub pvpanic: Arc<dyn BusDevice>,
    pub cpu_hotplug: Option<Arc<dyn BusDevice>>,
    pub watchdog: Option<Arc<dyn BusDevice>>,
    /// Only a machine with firmware has this clock.
    pub cmos: Option<Arc<dyn BusDevice>>,
    pub virtio: VirtioBus,
}

/// Where the virtio devices are.
pub enum VirtioBus {
    Pci(Arc<PciBus>),
    /// By slot.
    Mmio(BTreeMap<u8, Arc<VirtioMmio>>),
}

/// Where a vCPU's exits go.
pub struct Buses {
    pub pio: Bus,
    pub mmio: Bus,
}

pub(super) fn widen<T: Into<u64>>(range: Range<T>) -> Range<u64> {
    range.start.into()..range.end.into()
}

impl VirtioBus {
    pub(super) fn register(self, mmio: &mut Bus, pmem_end: u64) {
        match self {
            Self::Pci(pci) => {
                for window in [widen(PCI_WINDOW_32), pci_window_64(pmem_end)] {
                    let start = window.start;
                    mmio.register(window, Arc::new(BarWindow { bus: pci.clone(), start }));
                }
                mmio.register(PCI_ECAM, Arc::new(Ecam(pci)));
            }
            Self::Mmio(devices) => {
                for (slot, device) in devices {
                    mmio.register(virtio_mmio(slot).0, device);
                }
            }
        }
    }
}
