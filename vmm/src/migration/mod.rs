//! Live migration: the stream between two processes, and both of its ends. `docs/migration.md` describes
//! the stream, and `vm/migrate.rs` leads a running VM through it.

mod address;
mod link;
mod listener;
mod options;
mod precopy;
mod receiver;
mod sender;
mod socket;
mod stream;
#[cfg(feature = "migration-tls")]
mod tls;

pub use listener::MigrationListener;
pub use options::{Migration, MigrationProgress, MigrationTls};
pub use precopy::{Precopy, Round};
pub use receiver::Incoming;
pub use sender::{Contents, HandoverError, Sender, Status};

pub type Offer = ringlet_state::migration::Offer<crate::config::VmConfig>;
