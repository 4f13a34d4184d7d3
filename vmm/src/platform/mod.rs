//! The devices that aren't on PCI. [`crate::arch`] gives them their addresses and GSIs.

mod ged;
mod pvpanic;
mod serial;
pub mod vmgenid;

pub use ged::Ged;
pub use pvpanic::PvPanic;
pub use serial::{ConsoleFiles, Serial};
