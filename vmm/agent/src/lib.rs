//! Code that the host shares with the agent, which is the guest's init: their messages, and the relay
//! of a command's standard streams.
//!
//! The host's binary embeds the agent, so their versions differ only in a VM restored from a snapshot.

pub mod archive;
pub mod confinement;
pub mod protocol;
pub mod relay;
