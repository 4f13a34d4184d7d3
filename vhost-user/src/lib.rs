//! Both sides of vhost-user, the protocol that lets a device run in a process of its own.
//!
//! The [`frontend`] makes a daemon look like any other device to a VMM, and [`vhost_kernel`] does
//! the same for vhost-net and vhost-vsock. The `backend` serves any device to a VMM, and `daemon`
//! has the four programs that are built on it.

#[cfg(feature = "daemon")]
pub mod backend;
#[cfg(feature = "daemon")]
pub mod daemon;
pub mod frontend;
mod protocol;
pub mod vhost_kernel;
