//! Everything that depends on the CPU architecture. The rest of the crate uses these names alone.

#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "x86_64")]
pub use x86_64::*;
