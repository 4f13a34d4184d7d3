//! The life of a VM, and the library's handles for it.
//!
//! A [`VmBuilder`] becomes a [`PreparedVm`], which has its files open but has not touched KVM.
//! Starting that creates a supervisor thread, which owns the machine, and a [`Vm`], which sends
//! requests to the supervisor.

mod asynchronous;
mod builder;
mod cgroup;
mod commands;
mod events;
mod handle;
mod hotplug;
mod machine;
mod migrate;
mod payload;
mod prepare;
mod resize;
mod share_locks;
mod start;
mod statistics;
mod supervisor;
mod thread_scope;
mod vsock;
mod warm;

pub use asynchronous::{AsyncChild, AsyncVm};
pub use builder::VmBuilder;
pub use cgroup::Cgroup;
pub use events::{Event, Events};
pub use handle::Vm;
pub use hotplug::Plugged;
pub use prepare::PreparedVm;
pub use statistics::MemoryStatistics;
pub use vsock::{VsockConnector, VsockListener, VsockStream};
