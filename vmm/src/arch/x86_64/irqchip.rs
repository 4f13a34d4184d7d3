//! KVM's in-kernel local APICs and I/O APIC.

use std::io;

use kvm_bindings::*;
use kvm_ioctls::VmFd;

use super::layout::{KVM_IDENTITY_MAP, KVM_TSS};
use crate::error::IoctlContext;

/// The GSIs below this are the I/O APIC's pins.
pub const FIRST_MSI_GSI: u32 = KVM_IOAPIC_NUM_PINS;
/// Where the pins are routed. KVM's default table also routes to the PICs, which the guest isn't told about.
pub const PIN_IRQCHIP: u32 = KVM_IRQCHIP_IOAPIC;

/// The interrupt controllers are a part of the VM, and have no file descriptor.
pub struct Irqchip;

/// Call this before creating vCPUs. It also gives KVM the pages that it needs on Intel CPUs.
pub fn create_irqchip(vm: &VmFd) -> io::Result<Irqchip> {
    vm.set_identity_map_address(KVM_IDENTITY_MAP).ioctl("KVM_SET_IDENTITY_MAP_ADDR")?;
    vm.set_tss_address(KVM_TSS).ioctl("KVM_SET_TSS_ADDR")?;
    vm.create_irq_chip().ioctl("KVM_CREATE_IRQCHIP")?;
    Ok(Irqchip)
}

/// A pin's number for `KVM_IRQ_LINE`.
pub fn irq_line(gsi: u32) -> u32 {
    gsi
}
