//! What this host can do.

use std::io;

use kvm_ioctls::{Cap, Kvm};
use ringlet_sandbox::{Access, Rule};

use crate::machine;

/// The variable that overrides the judgement of [`check_kvm`]: `always` or `never`.
pub(crate) const OVERRIDE: &str = "RINGLET_KVM";

const NEEDED: [Cap; 5] =
    [Cap::Irqchip, Cap::IrqRouting, Cap::Irqfd, Cap::Ioeventfd, Cap::TscDeadlineTimer];

/// Why KVM can't be used. Each message gives the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum KvmError {
    /// The processor shows neither VMX nor SVM. A `/dev/kvm` on such a host is a software back end,
    /// which can't boot ordinary kernels.
    #[error(
        "this processor has no VMX or SVM (turn on virtualization in the firmware, or nesting in the outer VM)"
    )]
    NoVirtualization,
    /// There is no `/dev/kvm`.
    #[error(
        "/dev/kvm is missing (load the kvm_intel or kvm_amd module, or pass the device into this container)"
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

/// Whether VMs can start here.
///
/// With `RINGLET_KVM=always` in the environment the processor's flags are ignored, and with
/// `RINGLET_KVM=never` the answer is no.
pub fn check_kvm() -> Result<(), KvmError> {
    open_kvm().map(drop)
}

/// The paths that any VM uses. This is no part of the library's interface.
#[doc(hidden)]
pub fn rules() -> [Rule; 3] {
    [
        ("/dev/kvm", Access::Write),
        ("/proc/self", Access::Read),
        ("/sys/kernel/debug/kvm", Access::Read),
    ]
    .map(|(path, access)| Rule::new(path, access))
}

pub(crate) fn open_kvm() -> Result<Kvm, KvmError> {
    let setting = std::env::var_os(OVERRIDE).unwrap_or_default();
    match &*setting.to_string_lossy() {
        "" | "auto" if !machine::has_virtualization() => return Err(KvmError::NoVirtualization),
        "" | "auto" | "always" => {}
        other => return Err(KvmError::TurnedOff(other.into())),
    }
    let kvm = Kvm::new().map_err(|error| match io::Error::from(error).kind() {
        io::ErrorKind::NotFound => KvmError::NoDevice,
        io::ErrorKind::PermissionDenied => KvmError::NoPermission,
        _ => KvmError::Broken(error.to_string()),
    })?;
    match NEEDED.iter().find(|&&capability| !kvm.check_extension(capability)) {
        Some(missing) => Err(KvmError::Broken(format!("it lacks the capability {missing:?}"))),
        None => Ok(kvm),
    }
}
