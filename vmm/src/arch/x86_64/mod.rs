//! x86-64: a hardware-reduced ACPI platform with local APICs and an I/O APIC, and no PIC or PIT.

mod acpi;
mod boot;
mod buses;
mod clocks;
mod cpuid;
pub mod emulator;
mod irqchip;
pub mod layout;
mod mptable;
mod msr;
mod power;
mod smbios;
mod state;
mod topology;
mod vcpu;

pub use acpi::{Board, DeviceLayout, PciLayout};
pub use boot::{BootImages, Entry, InitramfsImage, Kernel};
pub use buses::{Buses, PlatformDevices, VirtioBus};
pub use clocks::Cmos;
pub use cpuid::has_virtualization;
pub use irqchip::{FIRST_MSI_GSI, create_irqchip, irqchip_routes};
use kvm_ioctls::Cap;
pub use power::shutdown_exit;
pub use smbios::SystemInfo;
pub use state::{StateReader, check_processor, processor_of, restore_vcpus, wall_time};
pub use topology::Topology;
pub use vcpu::{ArchVcpu, HostCpu, disable_idle_exits};

/// The architecture's tag in snapshots.
pub const NAME: &str = "x86_64";
/// No physical address has more bits.
pub const MAX_ADDRESS_BITS: u32 = 52;
/// An xAPIC id has 8 bits, and 255 is the broadcast.
pub const MAX_VCPUS: u32 = 254;
pub const REQUIRED_KVM_CAPS: [Cap; 5] =
    [Cap::Irqchip, Cap::IrqRouting, Cap::Irqfd, Cap::Ioeventfd, Cap::TscDeadlineTimer];
/// Kernel parameters for a guest whose init is the agent. The serial port gets the kernel's errors.
/// On some CPUs, QEMU's among them, the early PCI scan would probe all 256 buses twice.
pub const AGENT_KERNEL_PARAMETERS: &str = "console=ttyS0 quiet pci=noearly";
