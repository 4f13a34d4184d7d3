//! Proxy processes. Each represents one guest process on the host, so that engines can signal it and
//! wait for it.
//!
//! Engines also use /proc/PID to copy files, list processes and join namespaces. So a proxy has the
//! container's root, namespaces, command line and user, and keeps no host file open.

mod brief;
mod identity;
mod init;

pub use brief::spawn_brief;
pub use identity::Identity;
pub use init::InitProxy;
