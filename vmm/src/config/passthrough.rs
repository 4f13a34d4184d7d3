//! The description of a device of the host.

use std::path::PathBuf;

use super::VmConfig;
use crate::Result;
use crate::error::invalid;

/// A PCI device of the host, which the guest drives itself. It must be bound to `vfio-pci`.
///
/// While a VM has any, all of its memory is locked, and it can't be saved.
#[derive(Clone, Debug)]
#[must_use]
pub struct Passthrough {
    pub(crate) id: String,
    pub(crate) path: PathBuf,
}

impl Passthrough {
    /// The device with this path in sysfs, or with this address, such as `0000:01:00.0`.
    pub fn new(device: impl Into<PathBuf>) -> Self {
        Self { id: String::new(), path: device.into() }
    }
}

impl VmConfig {
    pub(super) fn check_passthrough(&self) -> Result<()> {
        self.check_balloon_can_take(self.balloon.map_or(0, |it| it.size))
    }

    pub(crate) fn check_balloon_can_take(&self, size: u64) -> Result<()> {
        if !self.passthrough.is_empty() && size > 0 {
            invalid!(
                "a device that is passed through pins all memory, so the balloon could free none; \
                 keep the balloon's size at 0 while the VM has one"
            );
        }
        Ok(())
    }
}
