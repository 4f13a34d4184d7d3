//! KVM's VM, its interrupt routing and its statistics. Memslots belong to [`crate::memory`].

mod irq_routing;
mod stats;
pub mod teardown;
mod vm;

use std::io;

pub use irq_routing::IrqRouting;
use kvm_ioctls::Kvm;
pub use stats::{Counters, KvmStats};
pub use vm::KvmVm;

use crate::arch;
use crate::error::KvmError;

/// The variable that overrides the check for hardware virtualization: `always` or `never`.
pub const OVERRIDE_VARIABLE: &str = "RINGLET_KVM";

/// Opens `/dev/kvm`, if it can run Linux guests.
pub fn open() -> Result<Kvm, KvmError> {
    let setting = std::env::var_os(OVERRIDE_VARIABLE).unwrap_or_default();
    match &*setting.to_string_lossy() {
        "" | "auto" if !arch::has_virtualization() => return Err(KvmError::NoVirtualization),
        "" | "auto" | "always" => {}
        other => return Err(KvmError::TurnedOff(other.into())),
    }
    let kvm = Kvm::new().map_err(|error| match io::Error::from(error).kind() {
        io::ErrorKind::NotFound => KvmError::NoDevice,
        io::ErrorKind::PermissionDenied => KvmError::NoPermission,
        _ => KvmError::Broken(error.to_string()),
    })?;
    match arch::REQUIRED_KVM_CAPS.iter().find(|&&cap| !kvm.check_extension(cap)) {
        Some(missing) => Err(KvmError::Broken(format!("it lacks the capability {missing:?}"))),
        None => Ok(kvm),
    }
}
