//! The REST API of `ringlet vm`, with Cloud Hypervisor's routes and bodies.
//!
//! A [`Vmm`] holds at most one VM, a [`Server`] lets HTTP requests on a Unix socket control it, and a
//! [`Client`] makes such requests. `docs/openapi.json` describes the routes.
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use ringlet::api::{Server, Vmm};
//!
//! let vmm = Arc::new(Vmm::default());
//! Server::bind("vm.sock")?.serve(vmm.clone())?;
//! println!("{}", vmm.wait()?);
//! # Ok::<(), ringlet::Error>(())
//! ```

mod bodies;
mod client;
mod event_monitor;
mod handlers;
mod metrics;
mod migration;
#[cfg(test)]
mod openapi;
mod routes;
mod server;
mod socket;
mod vmm;

pub use bodies::{Restore, SnapshotUrl};
pub use client::{Client, ClientError};
pub use event_monitor::EventMonitor;
pub use migration::{MigrationProgress, ReceiveMigration, SendMigration};
pub use routes::Route;
pub use server::Server;
pub use vmm::{Hooks, Vmm};
