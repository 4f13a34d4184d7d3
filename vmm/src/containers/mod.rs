//! An OCI runtime that gives each container, or each pod, a microVM. `ringlet-oci` is its command line, and
//! `containerd-shim-ringlet-v2` serves it to containerd.
//!
//! [`Runtime::create`] leaves these processes behind:
//!
//! - The *monitor* sets the container's mounts up, has its pod start the init process, and waits for that.
//! - The *proxy* is the process whose PID engines get. It forwards signals to the container's init
//!   process in the guest, and exits with that process's status.
//! - A container that joins no other's network namespace starts a *pod*: a sandboxed process that runs the
//!   VM, and one that keeps the guest's network like the namespace's.
//!
//! All are forked without an exec, so `create`, `run`, `exec` and `proxies` return an error in a process that
//! has more than one thread. Only the forked processes ever exit.

// This module uses the rest of the crate through its public re-exports alone, as another crate would.

mod cgroup;
mod channel;
mod console;
mod devices;
mod error;
mod exec;
mod exit_status;
mod features;
mod fork;
mod hooks;
mod monitor;
mod mounts;
mod namespaces;
mod network;
mod options;
mod pidfd;
mod plan;
mod pod;
mod proxy;
mod runtime;
mod signals;
mod spec;
mod state;
mod stats;
mod store;
mod sys;
mod threads;

pub use error::Error;
pub use features::features;
pub use options::{ExecOptions, ProcessOptions, RuntimeOptions};
pub use plan::check_config;
pub use runtime::Runtime;
pub use state::{GuestProcess, State, Status};
pub use stats::Stats;
pub use store::check_id;
