//! Everything that depends on the CPU architecture. The rest of the crate uses these names alone.
//!
//! Each architecture's module exports the same names. The other modules here are what they share.

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg_attr(target_arch = "aarch64", allow(dead_code, reason = "Arm has no ACPI or SMBIOS"))]
mod board;
mod buses;
mod feature;
#[cfg_attr(target_arch = "aarch64", allow(dead_code, reason = "Arm has no ACPI or SMBIOS"))]
mod images;
#[cfg_attr(target_arch = "aarch64", allow(dead_code, reason = "Arm has no ACPI or SMBIOS"))]
pub mod registers;
mod topology;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
pub use aarch64::*;
pub use board::{Board, DeviceLayout, PciLayout, SystemInfo};
pub use buses::{Buses, PlatformDevices, VirtioBus};
pub use feature::Feature;
pub use images::{BootImages, InitramfsImage};
pub use topology::Topology;
#[cfg(target_arch = "x86_64")]
pub use x86_64::*;

/// The host's wall clock, in nanoseconds since 1970.
pub fn wall_time() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_nanos() as u64)
}
