//! Machines: VMs that have a name, and that keep their files from one start to the next.
//!
//! ```no_run
//! use ringlet::machines::{Spec, Store};
//! use ringlet::{Command, Vm};
//!
//! let store = Store::for_user()?;
//! let spec = Spec::new(Vm::builder(), Command::new("sh")).hold_stdin(true);
//! let monitor = store.create("dev", &spec)?.prepare()?.start()?;
//!
//! // This works in any process of the same user.
//! let machine = store.open("dev")?;
//! machine.output(machine.command("touch")?.arg("/kept"))?;
//!
//! monitor.stopper().stop(ringlet::machines::DEFAULT_GRACE);
//! monitor.wait()?;
//! # Ok::<(), ringlet::Error>(())
//! ```
//!
//! There is no daemon. A running machine belongs to the process that has its [`Monitor`], and other
//! processes reach that through a socket in the machine's directory.

mod changes;
mod claim;
mod directory;
mod log;
mod machine;
mod monitor;
mod record;
mod server;
mod store;
#[cfg(test)]
mod tests;
mod tunnel;

use std::time::Duration;

pub use changes::{Change, ChangeKind, Changes, Version};
pub use claim::Claim;
pub use log::{LogEntry, Logs};
pub use machine::{Info, Machine, State};
pub use monitor::{EmulatedMachine, Monitor, PreparedMachine};
pub use record::Spec;
pub use server::Stopper;
pub use store::Store;

/// How long a stopping machine's command gets to exit before it is killed, as in Docker.
pub const DEFAULT_GRACE: Duration = Duration::from_secs(10);
