//! A pod: one VM, and the containers in it. Containers are in one pod if they share a network namespace,
//! so most pods have a single container.
//!
//! The pod's process runs the VM, from the first container's `create` until the last container has left.
//! That process is sandboxed, and the others treat its replies as untrusted.

mod commands;
mod directory;
mod members;
mod process;
mod requests;
mod server;
mod size;
mod small_pages;

pub use directory::{Pod, Search};
pub use process::{Settings, spawn};
pub use requests::{CannotExecute, DNS_PORTS, Launch, Nic, Request, SharedDisk};
pub use size::{CPUS_ANNOTATION, Demand, MEMORY_ANNOTATION, Size, parse_cpu_list};
