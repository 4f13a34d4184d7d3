//! A paused machine: its vCPUs, interrupt controller and buses.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{arch, pci, virtio};

/// Everything but memory and the config.
#[derive(Deserialize, Serialize)]
pub struct Machine {
    /// The vCPUs, by index.
    #[serde(rename = "vcpus")]
    pub vcpus: Vec<arch::Vcpu>,
    /// The guest's clocks.
    #[serde(rename = "clock")]
    pub clock: arch::Clock,
    /// The interrupt controller that the vCPUs share.
    #[cfg_attr(target_arch = "aarch64", serde(rename = "gic"))]
    #[cfg_attr(target_arch = "x86_64", serde(rename = "io_apic"))]
    pub irqchip: arch::Irqchip,
    /// The serial port.
    #[serde(rename = "serial")]
    pub serial: arch::Serial,
    /// The PCI bus and its devices.
    #[serde(rename = "pci")]
    pub pci: pci::Bus,
    /// The virtio-mmio devices, in slot order.
    #[serde(rename = "mmio", default)]
    pub mmio: Vec<virtio::Mmio>,
    /// The bitmap and the action of each write-protected page, by guest physical address.
    #[serde(rename = "protected_pages")]
    pub protected_pages: BTreeMap<u64, (u32, OnWrite)>,
    /// The CPU hotplug controller, if there is one.
    #[serde(rename = "cpu_hotplug", default)]
    pub cpu_hotplug: Option<CpuHotplug>,
    /// The watchdog timer, if there is one.
    #[serde(rename = "watchdog", default)]
    pub watchdog: Option<Watchdog>,
    /// The CMOS clock, if there is one.
    #[serde(rename = "cmos", default)]
    pub cmos: Option<Cmos>,
}

/// Each set has indices of vCPUs.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct CpuHotplug {
    /// Those that the guest has.
    #[serde(rename = "present")]
    pub present: BTreeSet<u8>,
    /// Those that it has yet to hear of.
    #[serde(rename = "added")]
    pub added: BTreeSet<u8>,
    /// Those that it has yet to be asked to eject.
    #[serde(rename = "to_eject")]
    pub to_eject: BTreeSet<u8>,
}

/// The registers of the watchdog timer.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct Watchdog {
    /// Whether the guest has started it.
    #[serde(rename = "is_running")]
    pub is_running: bool,
    /// In seconds.
    #[serde(rename = "timeout")]
    pub timeout: u32,
    /// In seconds.
    #[serde(rename = "remaining")]
    pub remaining: u32,
}

/// The registers of the CMOS clock that a guest can write.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Cmos {
    /// The selected register.
    #[serde(rename = "index")]
    pub index: u8,
    /// Status register B.
    #[serde(rename = "status_b")]
    pub status_b: u8,
}

/// What a write to protected memory does.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub enum OnWrite {
    /// It is discarded.
    #[serde(rename = "Drop")]
    Drop,
    /// It is performed.
    #[serde(rename = "Allow")]
    Allow,
    /// It pauses the VM.
    #[serde(rename = "Pause")]
    Pause,
}
