//! Creates vCPUs.

use std::io;

use kvm_bindings::*;
use kvm_ioctls::{Kvm, VcpuFd, VmFd};

use super::boot::{self, Entry};
use super::{Irqchip, cpuid, msr};
use crate::arch::Topology;
use crate::error::IoctlContext;

/// What KVM can offer a guest on this host.
pub struct HostCpu {
    pub(super) supported_cpuid: Vec<kvm_cpuid_entry2>,
}

impl HostCpu {
    pub fn new(kvm: &Kvm, max_address_bits: Option<u8>) -> io::Result<Self> {
        let mut supported_cpuid = cpuid::supported(kvm)?;
        if let Some(bits) = max_address_bits {
            cpuid::limit_address_bits(&mut supported_cpuid, bits);
        }
        Ok(Self { supported_cpuid })
    }

    /// The first guest physical address that a vCPU can't reach.
    pub fn max_gpa(&self) -> u64 {
        1 << cpuid::address_bits(&self.supported_cpuid).min(63)
    }

    /// Creates vCPUs for a boot. vCPU 0 starts at `entry`, and the others wait for its SIPI.
    pub fn create_vcpus(
        &self,
        vm: &VmFd,
        _: &Irqchip,
        topology: Topology,
        entry: &Entry,
    ) -> io::Result<Vec<ArchVcpu>> {
        let mut vcpus = Vec::new();
        for index in 0..topology.count() as u8 {
            let cpuid = cpuid::for_vcpu(&self.supported_cpuid, index, topology);
            let vcpu = ArchVcpu::new(vm, topology.apic_id(index), cpuid)?;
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
    pub(super) fn new(vm: &VmFd, apic_id: u8, cpuid: CpuId) -> io::Result<Self> {
        let fd = vm.create_vcpu(apic_id.into()).ioctl("KVM_CREATE_VCPU")?;
        fd.set_cpuid2(&cpuid).ioctl("KVM_SET_CPUID2")?;
        Ok(Self { fd, cpuid })
    }

    /// For error messages. It is 0 if KVM won't say.
    pub fn instruction_pointer(&self) -> u64 {
        self.fd.get_regs().map_or(0, |regs| regs.rip)
    }

    /// Whether the guest has used kvmclock and then stopped it. Linux does that on its way to an
    /// orderly reboot, and not after a panic. After a triple fault this says nothing, since KVM may have reset
    /// the vCPU.
    pub fn has_shut_down(&self) -> bool {
        let values = msr::get_all(&self.fd, &[msr::KVM_WALL_CLOCK, msr::KVM_SYSTEM_TIME]);
        matches!(values.as_deref(), Ok([(_, 1..), (_, 0)]))
    }

    /// Makes a vCPU that is being plugged wait for an INIT, whatever was sent to it while it was absent.
    pub fn await_init(&self) -> io::Result<()> {
        // This makes KVM use up a pending INIT or SIPI.
        self.fd.get_mp_state().ioctl("KVM_GET_MP_STATE")?;
        let state = kvm_mp_state { mp_state: KVM_MP_STATE_UNINITIALIZED };
        self.fd.set_mp_state(state).ioctl("KVM_SET_MP_STATE")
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
