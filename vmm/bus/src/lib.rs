//! The buses that a guest finds its devices on: port I/O, MMIO and PCI.
//!
//! Nothing here knows KVM or the architecture. What a device needs of the hypervisor goes through
//! [`hypervisor::Hypervisor`], so these buses also run under tests and the fuzzer.

mod bus;
pub mod hypervisor;
pub mod mmio;
pub mod pci;
mod virtio;

pub use bus::{Bus, BusDevice, GuestRequest};
