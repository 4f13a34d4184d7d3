//! Creates vCPUs.

use std::io;

use kvm_bindings::*;
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};
use ringlet_state::aarch64::Features;

use super::layout::DEVICE_TREE;
use super::{Entry, Irqchip, MAX_VCPUS, one_reg};
use crate::arch::Topology;
use crate::error::IoctlContext;

/// What a KVM gives its guests that doesn't report a limit.
const DEFAULT_ADDRESS_BITS: u8 = 40;
const POINTER_AUTHENTICATION: u32 =
    1 << KVM_ARM_VCPU_PTRAUTH_ADDRESS | 1 << KVM_ARM_VCPU_PTRAUTH_GENERIC;
const SVE: u32 = 1 << KVM_ARM_VCPU_SVE;

/// The affinity fields of a vCPU's `MPIDR_EL1`, as KVM assigns them.
pub fn affinity(index: u8) -> u32 {
    u32::from(index >> 4) << 8 | u32::from(index & 0xf)
}

impl Topology {
    /// The device tree gives the topology, and no id has to.
    pub fn fits(&self) -> bool {
        (1..=MAX_VCPUS).contains(&self.count())
    }
}

/// What KVM can offer a guest on this host.
pub struct HostCpu {
    feature_flags: u32,
    address_bits: u8,
}

impl HostCpu {
    pub fn new(kvm: &Kvm, max_address_bits: Option<u8>) -> io::Result<Self> {
        let mut feature_flags = 1 << KVM_ARM_VCPU_PSCI_0_2;
        for (cap, flags) in [(Cap::ArmPtrAuthAddress, POINTER_AUTHENTICATION), (Cap::ArmSve, SVE)] {
            if kvm.check_extension(cap) {
                feature_flags |= flags;
            }
        }
        let address_bits = match kvm.get_host_ipa_limit() {
            bits @ 1.. => bits as u8,
            _ => DEFAULT_ADDRESS_BITS,
        };
        Ok(Self {
            feature_flags,
            address_bits: address_bits.min(max_address_bits.unwrap_or(u8::MAX)),
        })
    }

    /// The first guest physical address that a vCPU can't reach.
    pub fn max_gpa(&self) -> u64 {
        1 << self.address_bits
    }

    pub(super) fn has(&self, features: &Features) -> bool {
        features.flags & !self.feature_flags == 0
    }

    /// Creates vCPUs for a boot. vCPU 0 starts at `entry`, and the others wait for PSCI's `CPU_ON`.
    pub fn create_vcpus(
        &self,
        vm: &VmFd,
        gic: &Irqchip,
        topology: Topology,
        entry: &Entry,
    ) -> io::Result<Vec<ArchVcpu>> {
        let features = Features { flags: self.feature_flags, sve_lengths: None };
        let vcpus = (0..topology.count() as u8).map(|index| ArchVcpu::new(vm, index, &features));
        let vcpus = vcpus.collect::<io::Result<Vec<_>>>()?;
        // A new vCPU is at EL1 already, with its interrupts masked and its MMU off.
        one_reg::set(&vcpus[0].fd, one_reg::PC, entry.0)?;
        one_reg::set(&vcpus[0].fd, one_reg::X0, DEVICE_TREE)?;
        gic.init()?;
        Ok(vcpus)
    }
}

/// A KVM vCPU.
pub struct ArchVcpu {
    pub fd: VcpuFd,
    feature_flags: u32,
}

impl ArchVcpu {
    /// Without `sve_lengths`, a vCPU with SVE has all that the host has.
    pub(super) fn new(vm: &VmFd, index: u8, features: &Features) -> io::Result<Self> {
        let fd = vm.create_vcpu(index.into()).ioctl("KVM_CREATE_VCPU")?;
        let mut init = kvm_vcpu_init::default();
        vm.get_preferred_target(&mut init).ioctl("KVM_ARM_PREFERRED_TARGET")?;
        init.features[0] = features.flags | u32::from(index > 0) << KVM_ARM_VCPU_POWER_OFF;
        fd.vcpu_init(&init).ioctl("KVM_ARM_VCPU_INIT")?;
        if features.flags & SVE != 0 {
            if let Some(lengths) = &features.sve_lengths {
                one_reg::set_bytes(&fd, one_reg::SVE_LENGTHS, lengths)?;
            }
            fd.vcpu_finalize(&(KVM_ARM_VCPU_SVE as i32)).ioctl("KVM_ARM_VCPU_FINALIZE")?;
        }
        Ok(Self { fd, feature_flags: features.flags })
    }

    pub(super) fn features(&self) -> io::Result<Features> {
        let has_sve = self.feature_flags & SVE != 0;
        let sve_lengths = has_sve.then(|| one_reg::get_bytes(&self.fd, one_reg::SVE_LENGTHS));
        Ok(Features { flags: self.feature_flags, sve_lengths: sve_lengths.transpose()? })
    }

    /// For error messages. It is 0 if KVM won't say.
    pub fn instruction_pointer(&self) -> u64 {
        one_reg::get(&self.fd, one_reg::PC).unwrap_or(0)
    }

    /// Whether the guest is known to be on its way to an orderly reboot. Arm leaves no trace of that.
    pub fn has_shut_down(&self) -> bool {
        false
    }

    /// Arm has no vCPU hotplug.
    pub fn await_init(&self) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// KVM has no way to tell an Arm guest that it was paused, so its command line quiets its watchdogs.
    pub fn notify_paused(&self) {}
}

/// KVM decides by itself whether `WFI` and `WFE` trap.
pub fn disable_idle_exits(_: &VmFd) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
