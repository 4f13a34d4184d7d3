//! Why a host can't run guests.

/// Why KVM can't be used. Each message gives the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum KvmError {
    /// The processor shows neither VMX nor SVM. A `/dev/kvm` on such a host is a software backend,
    /// which can't boot ordinary kernels.
    #[error(
        "this processor has no VMX or SVM (turn on virtualization in the firmware, or nesting in the outer VM)"
    )]
    NoVirtualization,
    /// There is no `/dev/kvm`.
    #[error(
        "/dev/kvm is missing (load the kvm_intel or kvm_amd module, on Arm boot the host at EL2, or pass the device into this container)"
    )]
    NoDevice,
    /// This user may not open `/dev/kvm`.
    #[error("this user may not open /dev/kvm (join the group kvm, and log in again)")]
    NoPermission,
    /// `/dev/kvm` doesn't work, for the reason given.
    #[error("/dev/kvm doesn't work ({0})")]
    Broken(String),
    /// `RINGLET_KVM` has this value, which is neither `auto` nor `always`.
    #[error("RINGLET_KVM is `{0}` (unset it to use KVM)")]
    TurnedOff(String),
}
