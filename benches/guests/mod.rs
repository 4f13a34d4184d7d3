//! What the benchmarks with a guest share.
//!
//! Each is one program, which also runs on its hosts and in its guests. Arguments select the rows
//! whose names contain any of them. `--quick` measures once. Where KVM works, `--hardware` uses it
//! instead of counting instructions; that needs root.
#![allow(dead_code, reason = "no benchmark needs all of this")]

pub mod files;
pub mod host;
pub mod hosts;
pub mod meter;
pub mod report;
pub mod vmm;
