//! x86-64: a hardware-reduced ACPI platform with local APICs and an I/O APIC, and no PIC or PIT.

mod acpi;
mod boot;
mod buses;
mod cpuid;
mod irqchip;
pub mod layout;
mod mptable;
mod msr;
mod pm_timer;
mod power;
mod smbios;
mod state;
mod topology;
mod tsc;
mod uart;
mod vcpu;

pub use boot::{Entry, Kernel};
pub use cpuid::has_virtualization;
pub use irqchip::{FIRST_MSI_GSI, Irqchip, PIN_IRQCHIP, create_irqchip, irq_line};
use kvm_ioctls::Cap;
pub use power::guest_exit;
pub use state::{StateReader, check_processor, processor_of, restore_vcpus};
pub use tsc::emulated_clock_parameters;
pub use uart::Uart;
pub use vcpu::{ArchVcpu, HostCpu, disable_idle_exits};

use super::Feature;

/// The architecture's tag in snapshots.
pub const NAME: &str = "x86_64";
pub(super) const MISSING: &[Feature] = &[];
/// No physical address has more bits.
pub const MAX_ADDRESS_BITS: u32 = 52;
/// An xAPIC id has 8 bits, and 255 is the broadcast.
pub const MAX_VCPUS: u32 = 254;
pub const REQUIRED_KVM_CAPS: [Cap; 5] =
    [Cap::Irqchip, Cap::IrqRouting, Cap::Irqfd, Cap::Ioeventfd, Cap::TscDeadlineTimer];
/// The serial port's name in Linux.
pub const SERIAL_PORT: &str = "ttyS0";
/// Kernel parameters for a guest whose init is the agent. The serial port gets the kernel's errors.
/// On some CPUs, QEMU's among them, the early PCI scan would probe all 256 buses twice.
pub const AGENT_KERNEL_PARAMETERS: &str = "console=ttyS0 quiet pci=noearly";
