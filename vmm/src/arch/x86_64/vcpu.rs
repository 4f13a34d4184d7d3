//! Creates vCPUs.

use std::io;

use kvm_bindings::*;
use kvm_ioctls::{Kvm, VcpuFd, VmFd};

use super::boot::{self, Entry};
use super::{cpuid, msr};
use crate::error::IoctlContext;

/// What KVM can offer a guest on this host.
pub struct HostCpu {
    pub(super) supported_cpuid: Vec<kvm_cpuid_entry2>,
}

impl HostCpu {
    pub fn new(kvm: &Kvm) -> io::Result<Self> {
        Ok(Self { supported_cpuid: cpuid::supported(kvm)? })
    }

    /// The first guest physical address that a vCPU can't reach.
    pub fn max_gpa(&self) -> u64 {
        1 << cpuid::address_bits(&self.supported_cpuid).min(63)
    }

    /// Creates vCPUs for a boot. vCPU 0 starts at `entry`, and the others wait for its SIPI.
    pub fn create_vcpus(&self, vm: &VmFd, count: u8, entry: &Entry) -> io::Result<Vec<ArchVcpu>> {
        let mut vcpus = Vec::new();
        for index in 0..count {
            let cpuid = cpuid::for_vcpu(&self.supported_cpuid, index, count);
            let vcpu = ArchVcpu::new(vm, index, cpuid)?;
            msr::set_boot_msrs(&vcpu.fd)?;
            if index == 0 {
                boot::set_boot_regs(&vcpu.fd, entry)?;
            }
            vcpus.push(vcpu);
        }
        Ok(vcpus)
    }
}

/// A KVM vCPU.
pub struct ArchVcpu {
    pub fd: VcpuFd,
    /// The CPUID as it was set. KVM's own copy changes with the guest's control registers.
    pub(super) cpuid: CpuId,
}

impl ArchVcpu {
    pub(super) fn new(vm: &VmFd, index: u8, cpuid: CpuId) -> io::Result<Self> {
        let fd = vm.create_vcpu(index.into()).ioctl("KVM_CREATE_VCPU")?;
        fd.set_cpuid2(&cpuid).ioctl("KVM_SET_CPUID2")?;
        Ok(Self { fd, cpuid })
    }

    /// For error messages. It is 0 if KVM won't say.
    pub fn instruction_pointer(&self) -> u64 {
        self.fd.get_regs().map_or(0, |regs| regs.rip)
    }

    /// Tells the guest that it was paused, so that its watchdogs don't report a lockup.
    pub fn notify_paused(&self) {
        // This fails for a guest that doesn't use kvmclock yet.
        let _ = self.fd.kvmclock_ctrl();
    }
}

/// Has HLT and PAUSE stay in the guest, as far as KVM allows. Call this before creating vCPUs.
pub fn disable_idle_exits(vm: &VmFd) -> io::Result<()> {
    let allowed = vm.check_extension_raw(KVM_CAP_X86_DISABLE_EXITS.into()).max(0) as u32;
    let exits = allowed & (KVM_X86_DISABLE_EXITS_HLT | KVM_X86_DISABLE_EXITS_PAUSE);
    if exits & KVM_X86_DISABLE_EXITS_HLT == 0 {
        tracing::warn!("this host's KVM insists on HLT exits, so idle vCPUs still sleep");
    }
    if exits == 0 {
        return Ok(());
    }
    let args = [exits.into(), 0, 0, 0];
    vm.enable_cap(&kvm_enable_cap { cap: KVM_CAP_X86_DISABLE_EXITS, args, ..Default::default() })
        .ioctl("KVM_ENABLE_CAP")
}
