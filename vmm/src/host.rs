//! What this host can do.

use ringlet_sandbox::{Access, Rule};

pub use crate::error::KvmError;
use crate::kvm;

/// Whether VMs can start here.
///
/// With `RINGLET_KVM=always` in the environment the CPU's flags are ignored, and with
/// `RINGLET_KVM=never` the answer is no.
pub fn check_kvm() -> Result<(), KvmError> {
    kvm::open().map(drop)
}

/// The paths that any VM uses.
pub(crate) fn rules() -> [Rule; 3] {
    [
        ("/dev/kvm", Access::Write),
        ("/proc/self", Access::Read),
        ("/sys/kernel/debug/kvm", Access::Read),
    ]
    .map(|(path, access)| Rule::new(path, access))
}
