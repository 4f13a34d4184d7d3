//! What the host and the guest's init share: their messages, and the relay of a command's streams.
//!
//! The agent is built into the host's binary, so both ends always have the same version.

pub mod confinement;
pub mod protocol;
pub mod relay;
