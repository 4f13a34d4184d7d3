//! Registers the platform's devices at their I/O ports and MMIO addresses.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use ringlet_bus::Bus;
use ringlet_bus::pci::ConfigIo;
use ringlet_virtqueue::Memory;

use super::layout::*;
use super::pm_timer::PmTimer;
use super::power::{AcpiReset, AcpiSleep, I8042};
use crate::arch::buses::{Buses, PlatformDevices, VirtioBus, widen};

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
        if let VirtioBus::Pci(pci) = &virtio {
            pio.register(widen(PCI_CONFIG_PORTS), Arc::new(ConfigIo(pci.clone())));
            pio.register(widen(HOTPLUG_PORTS), pci.hotplug().clone());
        }
        let mut mmio = Bus::default();
        virtio.register(&mut mmio, pmem_end);
        Self { pio, mmio }
    }
}
