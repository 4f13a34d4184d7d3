//! 64-bit Arm: a machine that a device tree describes, with a GICv3, PSCI and the architected timer.

mod boot;
mod buses;
mod gic;
pub mod layout;
mod one_reg;
mod power;
mod primecell;
mod rtc;
mod state;
mod uart;
mod vcpu;

pub use boot::{Entry, Kernel};
pub use gic::{FIRST_MSI_GSI, Irqchip, PIN_IRQCHIP, create_irqchip, irq_line};
use kvm_ioctls::Cap;
pub use power::guest_exit;
pub use state::{StateReader, check_processor, processor_of, restore_vcpus};
pub use uart::Uart;
pub use vcpu::{ArchVcpu, HostCpu, disable_idle_exits};

use super::Feature;

/// The architecture's tag in snapshots.
pub const NAME: &str = "aarch64";
pub(super) const MISSING: &[Feature] = &[
    Feature::Firmware,
    Feature::CpuHotplug,
    Feature::StandardHotplug,
    Feature::Watchdog,
    Feature::Smbios,
    Feature::Passthrough,
    // KVM can't tell what a store pair or an atomic instruction would have written.
    Feature::WriteProtection,
    Feature::LowLatency,
];
/// No physical address has more bits.
pub const MAX_ADDRESS_BITS: u32 = 52;
/// As on x86, so that an index fits in a byte.
pub const MAX_VCPUS: u32 = 254;
pub const REQUIRED_KVM_CAPS: [Cap; 5] =
    [Cap::DeviceCtrl, Cap::IrqRouting, Cap::Irqfd, Cap::Ioeventfd, Cap::ArmPsci02];
/// The serial port's name in Linux.
pub const SERIAL_PORT: &str = "ttyAMA0";
/// Kernel parameters for a guest whose init is the agent. The serial port gets the kernel's errors.
pub const AGENT_KERNEL_PARAMETERS: &str = "console=ttyAMA0 quiet";

/// A program can't ask the processor, and Linux has no `/dev/kvm` without it.
pub fn has_virtualization() -> bool {
    true
}

/// An emulated host reads its counter's frequency from a register.
pub fn emulated_clock_parameters(_instruction_time: bool) -> String {
    String::new()
}
