//! An OCI runtime that gives each container a microVM. `ringlet-oci` is its command line.
//!
//! [`Runtime::create`] leaves two processes behind:
//!
//! - The *monitor* boots the VM at [`Runtime::start`], and serves the other operations on a Unix socket.
//! - The *proxy* is the process whose PID engines get. It forwards signals to the container's init
//!   process in the guest, and exits with that process's status.
//!
//! Both are forked without an exec, so `create`, `run` and `exec` return an error in a process that
//! has more than one thread. Only the forked processes ever exit.

// This module uses the rest of the crate through its public re-exports alone, as another crate would.

mod cgroup;
mod channel;
mod console;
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
mod proxy;
mod runtime;
mod signals;
mod spec;
mod state;
mod store;
mod sys;
mod threads;

pub use error::Error;
pub use features::features;
pub use options::{ExecOptions, ProcessOptions, RuntimeOptions};
pub use plan::check_config;
pub use runtime::Runtime;
pub use state::{GuestProcess, State, Status};
pub use store::check_id;
