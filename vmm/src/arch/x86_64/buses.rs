//! Registers the platform's devices at their I/O ports and MMIO addresses.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use ringlet_bus::mmio::VirtioMmio;
use ringlet_bus::pci::{BarWindow, ConfigIo, Ecam, PciBus};
use ringlet_bus::{Bus, BusDevice};
use ringlet_virtqueue::Memory;

use super::clocks::{Cmos, PmTimer};
use super::layout::*;
use super::power::{AcpiReset, AcpiSleep, I8042};

/// The devices that every architecture has, at addresses of its own choosing.
pub struct PlatformDevices {
    pub serial: Arc<dyn BusDevice>,
    pub pvpanic: Arc<dyn BusDevice>,
    pub cpu_hotplug: Option<Arc<dyn BusDevice>>,
    pub watchdog: Option<Arc<dyn BusDevice>>,
    /// Only a machine with firmware has this clock.
    pub cmos: Option<Arc<Cmos>>,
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

fn widen<T: Into<u64>>(range: Range<T>) -> Range<u64> {
    range.start.into()..range.end.into()
}

fn port(number: u16) -> Range<u64> {
    widen(number..number + 1)
}

impl Buses {
    pub fn new(devices: PlatformDevices, memory: &Memory, pmem_end: u64) -> Self {
        let PlatformDevices { serial, pvpanic, cpu_hotplug, watchdog, cmos, virtio } = devices;
        let mut pio = Bus::default();
        pio.register(widen(SERIAL_PORTS), serial);
        pio.register(port(PVPANIC_PORT), pvpanic);
        pio.register(port(SLEEP_PORT), Arc::new(AcpiSleep));
        // A kernel that firmware has loaded lacks Ringlet's parameters, so its warm reset is no panic.
        let reset_flag = cmos.is_none().then(|| memory.clone());
        pio.register(port(RESET_PORT), Arc::new(AcpiReset(reset_flag.clone())));
        pio.register(port(I8042_COMMAND_PORT), Arc::new(I8042(reset_flag)));
        if let Some(cmos) = cmos {
            pio.register(widen(CMOS_PORTS), cmos);
            pio.register(widen(PM_TIMER_PORTS), Arc::new(PmTimer(Instant::now())));
        }
        for (ports, device) in [(CPU_HOTPLUG_PORTS, cpu_hotplug), (WATCHDOG_PORTS, watchdog)] {
            if let Some(device) = device {
                pio.register(widen(ports), device);
            }
        }

        let mut buses = Self { pio, mmio: Bus::default() };
        match virtio {
            VirtioBus::Pci(pci) => buses.register_pci(pci, pmem_end),
            VirtioBus::Mmio(devices) => {
                for (slot, device) in devices {
                    buses.mmio.register(virtio_mmio(slot).0, device);
                }
            }
        }
        buses
    }

    fn register_pci(&mut self, pci: Arc<PciBus>, pmem_end: u64) {
        self.pio.register(widen(PCI_CONFIG_PORTS), Arc::new(ConfigIo(pci.clone())));
        self.pio.register(widen(HOTPLUG_PORTS), pci.hotplug().clone());
        for window in [widen(PCI_WINDOW_32), pci_window_64(pmem_end)] {
            let start = window.start;
            self.mmio.register(window, Arc::new(BarWindow { bus: pci.clone(), start }));
        }
        self.mmio.register(PCI_ECAM, Arc::new(Ecam(pci)));
    }
}
