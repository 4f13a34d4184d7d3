//! KVM's in-kernel local APICs and I/O APIC.

use std::io;

use kvm_bindings::*;
use kvm_ioctls::VmFd;

use super::layout::{KVM_IDENTITY_MAP, KVM_TSS};
use crate::error::IoctlContext;

/// The GSIs below this are the I/O APIC's pins.
pub const FIRST_MSI_GSI: u32 = KVM_IOAPIC_NUM_PINS;

/// Call this before creating vCPUs. It also gives KVM the pages that it needs on Intel CPUs.
pub fn create_irqchip(vm: &VmFd) -> io::Result<()> {
    vm.set_identity_map_address(KVM_IDENTITY_MAP).ioctl("KVM_SET_IDENTITY_MAP_ADDR")?;
    vm.set_tss_address(KVM_TSS).ioctl("KVM_SET_TSS_ADDR")?;
    vm.create_irq_chip().ioctl("KVM_CREATE_IRQCHIP")
}

/// Routes each pin to the I/O APIC alone. KVM's default table also routes to the PICs, which the
/// guest isn't told about.
pub fn irqchip_routes() -> impl Iterator<Item = kvm_irq_routing_entry> {
    (0..KVM_IOAPIC_NUM_PINS).map(|pin| {
        let mut entry = kvm_irq_routing_entry { gsi: pin, ..Default::default() };
        entry.type_ = KVM_IRQ_ROUTING_IRQCHIP;
        entry.u.irqchip = kvm_irq_routing_irqchip { irqchip: KVM_IRQCHIP_IOAPIC, pin };
        entry
    })
}
