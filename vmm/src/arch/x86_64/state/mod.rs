//! Saves and restores what KVM holds of a guest: the vCPUs, the clocks and the I/O APIC.
#![allow(unsafe_code)]

mod clock;

use std::io;

use kvm_bindings::*;
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};
use ringlet_state::machine::Machine;
use ringlet_state::vcpu::PendingWrite;
use ringlet_state::{malformed, x86_64 as saved};
use serde_bytes::ByteBuf;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::vcpu::{ArchVcpu, HostCpu};
use super::{Irqchip, cpuid, msr};
use crate::arch::Topology;
use crate::error::IoctlContext;

fn to_bytes(value: &(impl IntoBytes + Immutable)) -> ByteBuf {
    value.as_bytes().to_vec().into()
}

fn from_bytes<T: FromBytes>(bytes: &[u8]) -> io::Result<T> {
    T::read_from_bytes(bytes).map_err(|_| malformed("a struct of KVM's has the wrong size"))
}

/// Fails if a vCPU with this CPUID may have more XSAVE state than `kvm_xsave` holds. That takes a
/// process that has asked for AMX, and a guest that release 0.1 booted.
fn check_xsave_size(vm: &VmFd, cpuid: &CpuId) -> io::Result<()> {
    if !cpuid::has_only_allowed_xsave_state(cpuid.as_slice())
        && vm.check_extension_int(Cap::Xsave2) > size_of::<kvm_xsave>() as i32
    {
        return Err(io::Error::other("a guest with AMX can't be in a snapshot"));
    }
    Ok(())
}

/// Reads the state of a paused VM.
pub struct StateReader<'a> {
    vm: &'a VmFd,
    msr_indices: Vec<u32>,
}

impl<'a> StateReader<'a> {
    pub fn new(kvm: &Kvm, vm: &'a VmFd, _: &Irqchip) -> io::Result<Self> {
        Ok(Self { vm, msr_indices: msr::indices_to_save(kvm)? })
    }

    pub fn irqchip(&self, _vcpus: u8) -> io::Result<saved::Irqchip> {
        let mut ioapic = kvm_irqchip { chip_id: KVM_IRQCHIP_IOAPIC, ..Default::default() };
        self.vm.get_irqchip(&mut ioapic).ioctl("KVM_GET_IRQCHIP")?;
        Ok(to_bytes(&ioapic))
    }

    pub fn clock(&self, vcpus: &[&VcpuFd]) -> io::Result<saved::Clock> {
        clock::save_clock(self.vm, vcpus)
    }

    /// The vCPU must be between two instructions.
    pub fn vcpu(
        &self,
        ArchVcpu { fd, cpuid }: &ArchVcpu,
        pending_writes: Vec<PendingWrite>,
    ) -> io::Result<saved::Vcpu> {
        check_xsave_size(self.vm, cpuid)?;
        let mut msr_indices = self.msr_indices.clone();
        // This MSR describes the host's PMU, and another host would refuse its value.
        if !cpuid::has_perf_capabilities(cpuid.as_slice()) {
            msr_indices.retain(|&index| index != msr::PERF_CAPABILITIES);
        }
        Ok(saved::Vcpu {
            cpuid: cpuid.as_slice().iter().map(to_bytes).collect(),
            // First, because this ioctl makes KVM apply a pending INIT or SIPI to the registers.
            mp_state: to_bytes(&fd.get_mp_state().ioctl("KVM_GET_MP_STATE")?),
            regs: to_bytes(&fd.get_regs().ioctl("KVM_GET_REGS")?),
            sregs: to_bytes(&fd.get_sregs().ioctl("KVM_GET_SREGS")?),
            xcrs: to_bytes(&fd.get_xcrs().ioctl("KVM_GET_XCRS")?),
            xsave: to_bytes(&fd.get_xsave().ioctl("KVM_GET_XSAVE")?),
            debug_regs: to_bytes(&fd.get_debug_regs().ioctl("KVM_GET_DEBUGREGS")?),
            // Before the LAPIC. A deadline that expires between the two then fires twice, rather
            // than never.
            msrs: msr::get_all(fd, &msr_indices)?,
            lapic: to_bytes(&fd.get_lapic().ioctl("KVM_GET_LAPIC")?),
            events: to_bytes(&fd.get_vcpu_events().ioctl("KVM_GET_VCPU_EVENTS")?),
            pending_writes,
        })
    }
}

fn saved_cpuid(entries: &[ByteBuf]) -> io::Result<Vec<kvm_cpuid_entry2>> {
    entries.iter().map(|entry| from_bytes(entry)).collect()
}

/// What the guest whose first vCPU this is needs of another host.
pub fn processor_of(ArchVcpu { fd, cpuid }: &ArchVcpu) -> io::Result<saved::Processor> {
    let cpuid = cpuid.as_slice().iter().map(to_bytes).collect();
    Ok(saved::Processor { cpuid, tsc_khz: clock::tsc_khz(fd)? })
}

/// Fails if [`restore_vcpus`] would refuse such a guest.
pub fn check_processor(kvm: &Kvm, needed: &saved::Processor) -> io::Result<()> {
    cpuid::check_compatible(&cpuid::supported(kvm)?, &saved_cpuid(&needed.cpuid)?)?;
    // Only a vCPU tells the TSC's frequency.
    let vm = kvm.create_vm().ioctl("KVM_CREATE_VM")?;
    let vcpu = vm.create_vcpu(0).ioctl("KVM_CREATE_VCPU")?;
    clock::set_tsc_frequency(&vm, &[&vcpu], needed.tsc_khz)
}

/// Creates all vCPUs in their saved state, and restores the clocks and the I/O APIC.
pub fn restore_vcpus(
    vm: &VmFd,
    _: &Irqchip,
    host: &HostCpu,
    topology: Topology,
    state: &Machine,
) -> io::Result<Vec<ArchVcpu>> {
    let count = topology.count() as u8;
    if state.vcpus.len() != usize::from(count) {
        return Err(malformed("vCPUs are missing"));
    }
    cpuid::check_compatible(&host.supported_cpuid, &saved_cpuid(&state.vcpus[0].cpuid)?)?;
    let mut vcpus = Vec::new();
    for (index, saved) in (0..count).zip(&state.vcpus) {
        let cpuid = CpuId::from_entries(&saved_cpuid(&saved.cpuid)?).map_err(io::Error::other)?;
        vcpus.push(ArchVcpu::new(vm, topology.apic_id(index), cpuid)?);
    }
    // The clocks come first, since the LAPIC timer's deadline is a TSC value.
    let fds: Vec<_> = vcpus.iter().map(|vcpu| &vcpu.fd).collect();
    clock::restore_clock(vm, &fds, &state.clock)?;
    for (vcpu, saved) in vcpus.iter().zip(&state.vcpus) {
        restore_vcpu(vm, vcpu, saved)?;
    }
    vm.set_irqchip(&from_bytes(&state.irqchip)?).ioctl("KVM_SET_IRQCHIP")?;
    Ok(vcpus)
}

fn restore_vcpu(
    vm: &VmFd,
    ArchVcpu { fd, cpuid }: &ArchVcpu,
    saved: &saved::Vcpu,
) -> io::Result<()> {
    fd.set_sregs(&from_bytes(&saved.sregs)?).ioctl("KVM_SET_SREGS")?;
    fd.set_regs(&from_bytes(&saved.regs)?).ioctl("KVM_SET_REGS")?;
    let xcrs: kvm_xcrs = from_bytes(&saved.xcrs)?;
    // A host without XSAVE has no XCRs, and refuses even an empty list.
    if xcrs.nr_xcrs > 0 {
        fd.set_xcrs(&xcrs).ioctl("KVM_SET_XCRS")?;
    }
    let xsave: kvm_xsave = from_bytes(&saved.xsave)?;
    check_xsave_size(vm, cpuid)?;
    // SAFETY: KVM reads no more than `kvm_xsave` holds, as was just checked.
    unsafe { fd.set_xsave(&xsave) }.ioctl("KVM_SET_XSAVE")?;
    fd.set_debug_regs(&from_bytes(&saved.debug_regs)?).ioctl("KVM_SET_DEBUGREGS")?;
    // Before the MSRs, since KVM ignores a TSC deadline unless the LAPIC timer is in that mode.
    fd.set_lapic(&from_bytes(&saved.lapic)?).ioctl("KVM_SET_LAPIC")?;
    msr::set_all(fd, &saved.msrs)?;
    fd.set_mp_state(from_bytes(&saved.mp_state)?).ioctl("KVM_SET_MP_STATE")?;
    fd.set_vcpu_events(&from_bytes(&saved.events)?).ioctl("KVM_SET_VCPU_EVENTS")
}
