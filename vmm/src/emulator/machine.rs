//! The machines that QEMU emulates as KVM hosts.

use ringlet_kernel::Architecture;

pub struct Machine {
    pub qemu: &'static str,
    /// Debian's package with that program.
    pub package: &'static str,
    pub board: &'static str,
    pub cpu: &'static str,
    /// The device, if Ringlet can pass others through on such a host.
    pub iommu: Option<&'static str>,
    pub kvm_driver: &'static str,
    pub kernel_parameters: &'static str,
    /// More of those, for when QEMU often leaves its CPU loop: when parallel CPUs kick each other, and when
    /// an instruction budget runs out.
    pub interrupted_parameters: &'static str,
}

/// An AMD CPU with SVM, on a Q35 chipset.
const X86_64: Machine = Machine {
    qemu: "qemu-system-x86_64",
    package: "qemu-system-x86",
    board: "q35,sata=off,smbus=off",
    // Copies without ERMS or FSRM, and page tables without a fifth level, are cheaper to emulate. QEMU's
    // versions differ in the default model, from which KVM derives features that a restore compares.
    cpu: "max,family=15,model=107,stepping=1,-erms,-fsrm,-la57",
    iommu: Some("intel-iommu,intremap=on,caching-mode=on"),
    kvm_driver: "kvm_amd",
    kernel_parameters: "console=ttyS0 quiet pci=noearly no_timer_check intel_iommu=on",
    // Only Ringlet's host kernel has this workaround.
    interrupted_parameters: "kvm_amd.exit_after_irq=1",
};

/// A Neoverse N1 that starts at EL2. Later models have pointer authentication, which is slow to emulate.
const AARCH64: Machine = Machine {
    qemu: "qemu-system-aarch64",
    package: "qemu-system-arm",
    board: "virt,virtualization=on,gic-version=3",
    cpu: "neoverse-n1",
    iommu: None,
    kvm_driver: "kvm",
    kernel_parameters: "console=ttyAMA0 quiet",
    interrupted_parameters: "",
};

impl Machine {
    pub fn of(architecture: Architecture) -> &'static Self {
        if architecture == Architecture::Aarch64 { &AARCH64 } else { &X86_64 }
    }
}
