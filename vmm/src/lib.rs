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
//! A process may run many VMs, and dropping one frees its threads, descriptors and memory. The
//! library never exits, prints or installs a signal handler. It logs through `tracing`.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("Ringlet runs on x86-64 Linux");

#[cfg(doctest)]
#[doc = include_str!("../../docs/embedding.md")]
mod embedding_guide {}

mod asynchronous;
mod config;
mod devices;
mod emulator;
mod ending;
mod error;
mod events;
mod guest;
pub mod host;
mod hotplug;
mod keeper;
pub mod kernel;
mod machine;
mod passt;
mod payload;
mod pci;
mod prepare;
mod process;
mod protection;
mod random;
mod roles;
mod snapshot;
mod statistics;
mod supervisor;
mod thread_scope;
pub mod vfio;
mod vm;
mod vsock;
mod warm;

pub use asynchronous::{AsyncChild, AsyncVm};
pub use config::{
    Balloon, Cache, Console, Device, Disk, HugePages, Latency, Network, Owners, Passthrough, Pmem,
    Reclaim, Ring, Root, Share, VmBuilder, Vsock,
};
pub use emulator::{EmulatedHost, Emulator};
pub use ending::Exit;
pub use error::{Error, Result};
pub use events::{Event, Events};
pub use hotplug::Plugged;
#[cfg(feature = "cli")]
pub use machine::teardown::defer_teardown;
pub use prepare::PreparedVm;
pub use process::{Capabilities, Child, Command, Container, Process, Remote, Stdio};
pub use protection::{OnWrite, PageProtection, ProtectedWrite};
pub use statistics::{Counters, MemoryStatistics};
pub use vm::Vm;
pub use vsock::{VsockConnector, VsockListener, VsockStream};
