//! What this host can do.

use ringlet_sandbox::{Access, Rule};
use rustix::process::{getegid, geteuid};

pub use crate::error::KvmError;
use crate::kvm;

/// Whether VMs can start here.
///
/// With `RINGLET_KVM=always` in the environment the CPU's flags are ignored, and with
/// `RINGLET_KVM=never` the answer is no.
pub fn check_kvm() -> Result<(), KvmError> {
    kvm::open().map(drop)
}

/// On an emulated host, the `UID:GID` of the user who started it, and who is root there.
pub(crate) const OUTER_IDS_VARIABLE: &str = "RINGLET_OUTER_IDS";

/// The user and group that the person who runs this process knows as their own.
pub(crate) fn user_ids() -> (u32, u32) {
    let outer = || {
        let text = std::env::var(OUTER_IDS_VARIABLE).ok().filter(|_| geteuid().is_root())?;
        let (uid, gid) = text.split_once(':')?;
        uid.parse().ok().zip(gid.parse().ok())
    };
    outer().unwrap_or((geteuid().as_raw(), getegid().as_raw()))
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

/// The name that Linux gives the serial port of this host's guests: `ttyS0`, or on Arm `ttyAMA0`.
pub const SERIAL_PORT: &str = crate::arch::SERIAL_PORT;
