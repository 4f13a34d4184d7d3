//! What Ringlet's benchmarks share.
//!
//! A benchmark with a guest is one program in three roles: it is the runner, it measures on each
//! host that the runner starts, and it is the workload in the guests.
//!
//! Arguments select the rows whose names contain any of them. `--quick` measures one round. Where
//! KVM works, `--hardware` uses it instead of counting instructions, which needs root.
//! `--on-emulated-host` says that the runner itself is on a host that counts instructions, as it is
//! when it was built for another architecture.

pub mod build_paths;
pub mod files;
pub mod host;
pub mod hosts;
pub mod machine;
pub mod meter;
pub mod network;
pub mod report;
pub mod vmm;
