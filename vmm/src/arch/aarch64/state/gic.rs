//! Saves and restores the GIC. The registers are listed in the order in which KVM needs them back.

use std::io;
use std::ops::Range;

use kvm_bindings::*;
use ringlet_state::aarch64::{self as saved, Attributes};

use crate::arch::aarch64::gic::{Device, FIRST_SPI, Irqchip};
use crate::arch::aarch64::layout::SPI_COUNT;
use crate::arch::aarch64::one_reg::encoding;
use crate::arch::aarch64::vcpu::affinity;

const GICD_CTLR: u64 = 0x0;
const GICD_IIDR: u64 = 0x8;
const GICD_STATUSR: u64 = 0x10;

const GICR_CTLR: u64 = 0x0;
const GICR_STATUSR: u64 = 0x10;
/// This and the next have two words each.
const GICR_PROPBASER: u64 = 0x70;
const GICR_PENDBASER: u64 = 0x78;
/// Where a redistributor has the arrays for its own interrupts.
const SGI_FRAME: u64 = 0x1_0000;

/// An array's offset, and its bits for each interrupt.
type Array = (u64, u32);
const IGROUPR: Array = (0x80, 1);
const ISENABLER: Array = (0x100, 1);
const ICENABLER: Array = (0x180, 1);
const ISPENDR: Array = (0x200, 1);
const ISACTIVER: Array = (0x300, 1);
const IPRIORITYR: Array = (0x400, 8);
const ICFGR: Array = (0xc00, 2);
const IROUTER: Array = (0x6000, 64);
/// An interrupt is configured and routed before it can be enabled or pending.
const ARRAYS: [Array; 6] = [IGROUPR, ICFGR, IPRIORITYR, ISENABLER, ISPENDR, ISACTIVER];

const ICC_PMR: u64 = encoding(3, 0, 4, 6, 0);
const ICC_BPR0: u64 = encoding(3, 0, 12, 8, 3);
const ICC_AP0R0: u64 = encoding(3, 0, 12, 8, 4);
const ICC_AP1R0: u64 = encoding(3, 0, 12, 9, 0);
const ICC_BPR1: u64 = encoding(3, 0, 12, 12, 3);
const ICC_CTLR: u64 = encoding(3, 0, 12, 12, 4);
const ICC_SRE: u64 = encoding(3, 0, 12, 12, 5);
const ICC_IGRPEN0: u64 = encoding(3, 0, 12, 12, 6);
const ICC_IGRPEN1: u64 = encoding(3, 0, 12, 12, 7);

const GITS_CTLR: u64 = 0x0;
const GITS_IIDR: u64 = 0x4;
/// A write to this clears `GITS_CREADR`.
const GITS_CBASER: u64 = 0x80;
const GITS_CWRITER: u64 = 0x88;
const GITS_CREADR: u64 = 0x90;
/// KVM has a table of devices and one of collections.
const GITS_BASERS: [u64; 2] = [0x100, 0x108];

/// The offsets of an array's words for these interrupts.
fn words((offset, bits): Array, interrupts: Range<u32>) -> impl Iterator<Item = u64> {
    let byte_of = move |interrupt| offset + u64::from(interrupt * bits / 8);
    (byte_of(interrupts.start)..byte_of(interrupts.end)).step_by(4)
}

/// The part of an attribute that names a vCPU.
fn of_vcpu(index: u8) -> u64 {
    u64::from(affinity(index)) << KVM_DEV_ARM_VGIC_V3_MPIDR_SHIFT
}

fn distributor() -> impl Iterator<Item = u64> {
    let arrays = [IROUTER].into_iter().chain(ARRAYS);
    let arrays = arrays.flat_map(|array| words(array, FIRST_SPI..FIRST_SPI + SPI_COUNT));
    [GICD_IIDR, GICD_CTLR, GICD_STATUSR].into_iter().chain(arrays)
}

fn redistributor(index: u8) -> impl Iterator<Item = u64> {
    // The tables' addresses can't be written once `GICR_CTLR` has enabled LPIs.
    let first = [
        GICR_STATUSR,
        GICR_PROPBASER,
        GICR_PROPBASER + 4,
        GICR_PENDBASER,
        GICR_PENDBASER + 4,
        GICR_CTLR,
    ];
    let arrays = ARRAYS.into_iter().flat_map(|array| words(array, 0..FIRST_SPI));
    first
        .into_iter()
        .chain(arrays.map(|offset| SGI_FRAME + offset))
        .map(move |offset| of_vcpu(index) | offset)
}

/// `control` is `ICC_CTLR_EL1`, whose number of priority bits says how many registers of active
/// priorities there are.
fn cpu_interface(index: u8, control: u64) -> impl Iterator<Item = u64> {
    let priority_bits = (control >> 8 & 7) + 1;
    let count = 1 << (priority_bits.clamp(5, 7) - 5);
    let first = [ICC_SRE, ICC_CTLR, ICC_IGRPEN0, ICC_IGRPEN1, ICC_PMR, ICC_BPR0, ICC_BPR1];
    let active = (0..count).flat_map(|number| [ICC_AP0R0 + number, ICC_AP1R0 + number]);
    first.into_iter().chain(active).map(move |register| of_vcpu(index) | register)
}

fn read(
    device: &Device,
    group: u32,
    attributes: impl IntoIterator<Item = u64>,
) -> io::Result<Attributes> {
    attributes.into_iter().map(|attribute| Ok((attribute, device.get(group, attribute)?))).collect()
}

fn write(device: &Device, group: u32, values: &Attributes) -> io::Result<()> {
    values.iter().try_for_each(|&(attribute, value)| device.set(group, attribute, value))
}

/// This writes to guest memory, so call it before saving that. No vCPU may run.
pub fn save(Irqchip { gic, its }: &Irqchip, vcpus: u8) -> io::Result<saved::Irqchip> {
    gic.command(KVM_DEV_ARM_VGIC_SAVE_PENDING_TABLES)?;
    its.command(KVM_DEV_ARM_ITS_SAVE_TABLES)?;
    let control = gic.get(KVM_DEV_ARM_VGIC_GRP_CPU_SYSREGS, ICC_CTLR)?;
    let cpu_interfaces = (0..vcpus).flat_map(|index| cpu_interface(index, control));
    let its_registers =
        [GITS_IIDR, GITS_CBASER, GITS_CREADR, GITS_CWRITER].into_iter().chain(GITS_BASERS);
    Ok(saved::Irqchip {
        distributor: read(gic, KVM_DEV_ARM_VGIC_GRP_DIST_REGS, distributor())?,
        redistributors: read(
            gic,
            KVM_DEV_ARM_VGIC_GRP_REDIST_REGS,
            (0..vcpus).flat_map(redistributor),
        )?,
        cpu_interfaces: read(gic, KVM_DEV_ARM_VGIC_GRP_CPU_SYSREGS, cpu_interfaces)?,
        its: read(its, KVM_DEV_ARM_VGIC_GRP_ITS_REGS, its_registers)?,
        its_control: its.get(KVM_DEV_ARM_VGIC_GRP_ITS_REGS, GITS_CTLR)?,
    })
}

/// This reads guest memory.
pub fn restore(
    Irqchip { gic, its }: &Irqchip,
    vcpus: u8,
    saved: &saved::Irqchip,
) -> io::Result<()> {
    write(gic, KVM_DEV_ARM_VGIC_GRP_DIST_REGS, &saved.distributor)?;
    // KVM starts with the SGIs enabled, and `ISENABLER` can't disable.
    for index in 0..vcpus {
        gic.set(
            KVM_DEV_ARM_VGIC_GRP_REDIST_REGS,
            of_vcpu(index) | (SGI_FRAME + ICENABLER.0),
            u32::MAX.into(),
        )?;
    }
    write(gic, KVM_DEV_ARM_VGIC_GRP_REDIST_REGS, &saved.redistributors)?;
    write(gic, KVM_DEV_ARM_VGIC_GRP_CPU_SYSREGS, &saved.cpu_interfaces)?;
    write(its, KVM_DEV_ARM_VGIC_GRP_ITS_REGS, &saved.its)?;
    its.command(KVM_DEV_ARM_ITS_RESTORE_TABLES)?;
    its.set(KVM_DEV_ARM_VGIC_GRP_ITS_REGS, GITS_CTLR, saved.its_control)
}
