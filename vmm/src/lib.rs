//! Runs commands in microVMs on KVM.
//!
//! ```no_run
//! use ringlet::{Command, Share, Vm};
//!
//! let vm = Vm::builder().cpus(2).share(Share::new("/srv/job", "/job")).start()?;
//! let output = Command::new("ls").arg("/job").output(&vm)?;
//! assert!(output.status.success());
//! vm.shutdown()?;
//! # Ok::<(), ringlet::Error>(())
//! ```
//!
//! A process may run many VMs, and dropping one frees its threads, file descriptors and memory.
//! The library never exits, prints or installs a signal handler. It logs through `tracing`.

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("Ringlet runs on Linux, on x86-64 and 64-bit Arm");

#[cfg(doctest)]
#[doc = include_str!("../../docs/embedding.md")]
mod embedding_guide {}

#[cfg(feature = "api")]
pub mod api;
mod arch;
mod config;
#[cfg(feature = "containers")]
pub mod containers;
mod cpu;
mod device_manager;
mod emulator;
mod error;
mod exit;
mod guest;
pub mod host;
#[cfg(feature = "images")]
pub mod image;
pub mod kernel;
mod kvm;
pub mod machines;
mod memory;
mod migration;
#[cfg(feature = "api")]
pub mod options;
mod outcome;
mod passt;
mod platform;
mod random;
mod roles;
mod snapshot;
pub mod vfio;
mod vm;

pub use config::{
    AllowRule, Balloon, Cache, Console, CoreScheduling, Device, Disk, HugePages, Latency, Network,
    Owners, Passthrough, Platform, Pmem, RateLimit, Reclaim, Ring, Root, Share, TokenBucket,
    Transport, Vsock,
};
pub use emulator::{EmulatedHost, Emulator};
pub use error::{Error, Result};
pub use exit::Exit;
pub use guest::{Capabilities, Child, Command, Container, Process, Remote, Stdio};
pub use kvm::Counters;
pub use kvm::teardown::defer_teardown;
pub use memory::{OnWrite, PageProtection, ProtectedWrite};
pub use migration::{Migration, MigrationListener, MigrationProgress, MigrationTls};
pub use ringlet_agent::confinement::Namespace;
pub use ringlet_agent::protocol::{Endpoint, ProcFiles};
pub use vm::{
    AsyncChild, AsyncVm, Cgroup, Event, Events, MemoryStatistics, Plugged, PreparedVm, Vm,
    VmBuilder, VsockConnector, VsockListener, VsockStream,
};
