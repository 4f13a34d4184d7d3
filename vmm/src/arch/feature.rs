//! What some architecture lacks.

use super::{MISSING, NAME};
use crate::error::{Result, invalid};

#[derive(Clone, Copy, PartialEq)]
pub enum Feature {
    Firmware,
    CpuHotplug,
    /// Hotplug of devices that needs no driver of Ringlet's in the guest.
    StandardHotplug,
    Watchdog,
    Smbios,
    Passthrough,
    WriteProtection,
    LowLatency,
}

impl Feature {
    pub fn exists(self) -> bool {
        !MISSING.contains(&self)
    }

    /// Refuses the feature by name, if this architecture lacks it.
    pub fn require(self) -> Result<()> {
        let (name, remedy) = match self {
            _ if self.exists() => return Ok(()),
            Self::Firmware => ("firmware boot", "boot the image's kernel with --kernel"),
            Self::CpuHotplug => ("vCPU hotplug", "boot with all vCPUs, and leave out max"),
            Self::StandardHotplug => (
                "device hotplug with a distribution's kernel",
                "use the one from `ringlet kernel build`, and start the VM with hotplug",
            ),
            Self::Watchdog => ("watchdog", "leave it out"),
            Self::Smbios => ("SMBIOS", "leave out the platform"),
            Self::Passthrough => ("device passthrough", "use a virtio device"),
            Self::WriteProtection => ("write protection", "that takes an x86-64 host"),
            Self::LowLatency => ("low-latency mode", "raise halt_poll_ns instead"),
        };
        invalid!("Ringlet has no {name} on {NAME} yet; {remedy}")
    }
}
