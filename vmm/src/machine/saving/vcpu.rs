//! All that KVM knows of a vCPU, in KVM's own structures.
#![allow(unsafe_code)]

use std::io;

use kvm_bindings::*;
use kvm_ioctls::{Cap, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

use super::msrs;
use crate::machine::ioctl::Named;
use crate::machine::vcpu::{Vcpu, Write};

#[derive(Deserialize, Serialize)]
pub struct VcpuState {
    pub cpuid: Vec<kvm_cpuid_entry2>,
    activity: kvm_mp_state,
    general: kvm_regs,
    special: kvm_sregs,
    extended_control: kvm_xcrs,
    floating_point: kvm_xsave,
    debug: kvm_debugregs,
    model_specific: Vec<(u32, u64)>,
    local_apic: kvm_lapic_state,
    events: kvm_vcpu_events,
    pub unfinished_writes: Vec<Write>,
}

/// The area outgrows its structure only in a process that has asked for AMX in guests.
pub fn check_xsave_size(vm: &VmFd) -> io::Result<()> {
    let fits = vm.check_extension_int(Cap::Xsave2) <= size_of::<kvm_xsave>() as i32;
    fits.then_some(()).ok_or_else(|| io::Error::other("a guest with AMX can't be in a snapshot"))
}

impl VcpuState {
    /// The vCPU must be between two instructions.
    pub fn save(vcpu: &Vcpu, msr_indices: &[u32]) -> io::Result<Self> {
        let fd = &vcpu.fd;
        Ok(Self {
            cpuid: vcpu.cpuid.as_slice().into(),
            // This comes first, since KVM takes a pending INIT or SIPI on the occasion.
            activity: fd.get_mp_state().named("KVM_GET_MP_STATE")?,
            general: fd.get_regs().named("KVM_GET_REGS")?,
            special: fd.get_sregs().named("KVM_GET_SREGS")?,
            extended_control: fd.get_xcrs().named("KVM_GET_XCRS")?,
            floating_point: fd.get_xsave().named("KVM_GET_XSAVE")?,
            debug: fd.get_debug_regs().named("KVM_GET_DEBUGREGS")?,
            // Before the APIC. A timer that fires between the two then counts twice, and not never.
            model_specific: msrs::get_all(fd, msr_indices)?,
            local_apic: fd.get_lapic().named("KVM_GET_LAPIC")?,
            events: fd.get_vcpu_events().named("KVM_GET_VCPU_EVENTS")?,
            unfinished_writes: vcpu.unfinished_writes(),
        })
    }

    /// The clock must be right by now, since the timer's deadline is measured against it.
    pub fn restore(&self, vm: &VmFd, fd: &VcpuFd) -> io::Result<()> {
        fd.set_sregs(&self.special).named("KVM_SET_SREGS")?;
        fd.set_regs(&self.general).named("KVM_SET_REGS")?;
        // A host without XSAVE has none of these, and refuses even an empty list.
        if self.extended_control.nr_xcrs > 0 {
            fd.set_xcrs(&self.extended_control).named("KVM_SET_XCRS")?;
        }
        check_xsave_size(vm)?;
        // SAFETY: KVM reads no more than the structure has, as was just checked.
        unsafe { fd.set_xsave(&self.floating_point) }.named("KVM_SET_XSAVE")?;
        fd.set_debug_regs(&self.debug).named("KVM_SET_DEBUGREGS")?;
        // Before the registers, since only an APIC in that mode takes a deadline.
        fd.set_lapic(&self.local_apic).named("KVM_SET_LAPIC")?;
        msrs::set_all(fd, &self.model_specific)?;
        fd.set_mp_state(self.activity).named("KVM_SET_MP_STATE")?;
        fd.set_vcpu_events(&self.events).named("KVM_SET_VCPU_EVENTS")
    }
}
