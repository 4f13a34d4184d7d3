//! The schema of everything that Ringlet saves: snapshots, migrations, and the state that a daemon hands over.
//!
//! The types here are plain data. Every field and variant names its key with `#[serde(rename)]`, so
//! renaming a Rust item changes no file. A key must keep its name and meaning once it is released.

pub mod aarch64;
mod cbor;
pub mod device;
pub mod format1;
pub mod fs;
pub mod image;
pub mod machine;
pub mod migration;
pub mod pci;
pub mod snapshot;
pub mod vcpu;
pub mod virtio;
pub mod vsock;
pub mod x86_64;

#[cfg(target_arch = "aarch64")]
pub use aarch64 as arch;
pub use cbor::{decode, encode, malformed};
#[cfg(target_arch = "x86_64")]
pub use x86_64 as arch;
