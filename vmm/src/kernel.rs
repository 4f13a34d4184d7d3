//! Kernels for guests and emulated hosts: Ringlet's own, and a distribution's.

use std::path::PathBuf;

pub use ringlet_kernel::{
    Architecture, Error, Progress, build, build_for, build_host, build_host_for, built, built_for,
    built_host, built_host_for,
};

use crate::guest::DRIVERS;

/// The path of a distribution's kernel that can run commands. If none is installed and readable,
/// one is downloaded into Ringlet's cache, through apt.
pub fn distribution() -> Result<PathBuf, Error> {
    ringlet_kernel::distribution(DRIVERS)
}

/// The packages that [`distribution`] would download first, which are none if a kernel is at hand.
pub fn packages_to_download() -> Result<Vec<String>, Error> {
    match ringlet_kernel::distribution_at_hand(DRIVERS) {
        Some(_) => Ok(Vec::new()),
        None => ringlet_kernel::distribution_packages(),
    }
}

/// The kernel that a VM gets by default, if that needs no download.
pub fn at_hand() -> Option<PathBuf> {
    built().or_else(|| ringlet_kernel::distribution_at_hand(DRIVERS))
}
