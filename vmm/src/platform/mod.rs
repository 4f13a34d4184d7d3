//! The devices that aren't on PCI. [`crate::arch`] gives them their addresses and GSIs.

mod cmos;
mod cpu_hotplug;
mod ged;
mod pvpanic;
mod relay;
mod serial;
pub mod vmgenid;
mod watchdog;

pub use cmos::Cmos;
pub use cpu_hotplug::CpuHotplug;
pub use ged::Ged;
pub use pvpanic::PvPanic;
pub use relay::{Relay, Relayed};
pub use serial::{ConsoleFiles, Serial};
pub use watchdog::Watchdog;
