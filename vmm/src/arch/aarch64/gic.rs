//! KVM's in-kernel GICv3, and its ITS, which turns MSIs into interrupts.
#![allow(unsafe_code)]

use std::io;

use kvm_bindings::*;
use kvm_ioctls::{DeviceFd, VmFd};

use super::layout::{GIC_DISTRIBUTOR, GIC_ITS, SPI_COUNT, gic_redistributors};
use crate::error::IoctlContext;

/// The GSIs below this are the SPIs.
pub const FIRST_MSI_GSI: u32 = SPI_COUNT;
/// Where the pins are routed.
pub const PIN_IRQCHIP: u32 = 0;
/// The interrupts below this belong to each vCPU.
pub const FIRST_SPI: u32 = 32;

/// A device of KVM's whose attributes all have at most 64 bits.
pub struct Device(DeviceFd);

impl Device {
    fn new(vm: &VmFd, kind: u32) -> io::Result<Self> {
        let device = vm.create_device(&mut kvm_create_device { type_: kind, fd: 0, flags: 0 });
        if device.as_ref().is_err_and(|error| error.errno() == libc::ENODEV) {
            return Err(io::Error::other(
                "this host has no GICv3; set RINGLET_KVM=never to emulate one",
            ));
        }
        device.ioctl("KVM_CREATE_DEVICE").map(Self)
    }

    /// KVM takes the low half of `value` for an attribute of 32 bits.
    pub fn set(&self, group: u32, attr: u64, value: u64) -> io::Result<()> {
        let addr = (&raw const value).expose_provenance() as u64;
        self.0
            .set_device_attr(&kvm_device_attr { group, attr, addr, flags: 0 })
            .ioctl("KVM_SET_DEVICE_ATTR")
    }

    pub fn get(&self, group: u32, attr: u64) -> io::Result<u64> {
        let mut value = 0u64;
        let addr = (&raw mut value).expose_provenance() as u64;
        // SAFETY: KVM writes at most 64 bits to `addr`, which points to that many.
        unsafe { self.0.get_device_attr(&mut kvm_device_attr { group, attr, addr, flags: 0 }) }
            .ioctl("KVM_GET_DEVICE_ATTR")?;
        Ok(value)
    }

    pub fn command(&self, command: u32) -> io::Result<()> {
        self.set(KVM_DEV_ARM_VGIC_GRP_CTRL, command.into(), 0)
    }

    fn set_address(&self, part: u32, address: u64) -> io::Result<()> {
        self.set(KVM_DEV_ARM_VGIC_GRP_ADDR, part.into(), address)
    }
}

pub struct Irqchip {
    pub(super) gic: Device,
    pub(super) its: Device,
}

/// Call this before creating vCPUs, and [`Irqchip::init`] afterwards.
pub fn create_irqchip(vm: &VmFd) -> io::Result<Irqchip> {
    let gic = Device::new(vm, kvm_device_type_KVM_DEV_TYPE_ARM_VGIC_V3)?;
    gic.set_address(KVM_VGIC_V3_ADDR_TYPE_DIST, GIC_DISTRIBUTOR.start)?;
    gic.set_address(KVM_VGIC_V3_ADDR_TYPE_REDIST, gic_redistributors(0).start)?;
    gic.set(KVM_DEV_ARM_VGIC_GRP_NR_IRQS, 0, (FIRST_SPI + SPI_COUNT).into())?;
    let its = Device::new(vm, kvm_device_type_KVM_DEV_TYPE_ARM_VGIC_ITS)?;
    its.set_address(KVM_VGIC_ITS_ADDR_TYPE, GIC_ITS.start)?;
    Ok(Irqchip { gic, its })
}

impl Irqchip {
    /// No vCPU can be created after this.
    pub(super) fn init(&self) -> io::Result<()> {
        self.gic.command(KVM_DEV_ARM_VGIC_CTRL_INIT)?;
        self.its.command(KVM_DEV_ARM_VGIC_CTRL_INIT)
    }
}

/// A pin's number for `KVM_IRQ_LINE`.
pub fn irq_line(gsi: u32) -> u32 {
    KVM_ARM_IRQ_TYPE_SPI << KVM_ARM_IRQ_TYPE_SHIFT | (FIRST_SPI + gsi)
}
