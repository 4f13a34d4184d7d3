//! Registers the platform's devices at their MMIO addresses. Arm has no I/O ports.

use std::sync::Arc;

use ringlet_bus::Bus;
use ringlet_virtqueue::Memory;

use super::layout::{HOTPLUG, PVPANIC, RTC, SERIAL};
use super::rtc::Rtc;
use crate::arch::{Buses, PlatformDevices, VirtioBus};

impl Buses {
    pub fn new(devices: PlatformDevices, _: &Memory, pmem_end: u64) -> Self {
        let PlatformDevices { serial, pvpanic, cpu_hotplug, watchdog, cmos, virtio } = devices;
        debug_assert!([cpu_hotplug, watchdog, cmos].iter().all(Option::is_none));
        let mut mmio = Bus::default();
        if let VirtioBus::Pci(pci) = &virtio {
            mmio.register(HOTPLUG, pci.hotplug().clone());
        }
        virtio.register(&mut mmio, pmem_end);
        mmio.register(SERIAL, serial);
        mmio.register(RTC, Arc::new(Rtc));
        mmio.register(PVPANIC, pvpanic);
        Self { pio: Bus::default(), mmio }
    }
}
