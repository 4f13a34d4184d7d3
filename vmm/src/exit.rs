//! How a VM ended.

use std::fmt;

/// How a VM ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Exit {
    /// The guest powered off.
    PowerOff,
    /// The guest asked for a reset. Only a VM with its own init boots again instead.
    Reset,
    /// The guest's kernel panicked.
    Panic,
    /// A vCPU faulted while it handled a double fault.
    TripleFault,
    /// The host stopped the VM.
    Stopped,
    /// The guest has [migrated](crate::Vm::migrate), and runs in another process now.
    Migrated,
}

impl fmt::Display for Exit {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::PowerOff => "the guest powered off",
            Self::Reset => "the guest rebooted",
            Self::Panic => "the guest's kernel panicked",
            Self::TripleFault => "the guest crashed with a triple fault",
            Self::Stopped => "the VM was stopped",
            Self::Migrated => "the guest has migrated",
        })
    }
}
