//! The kinds of host client that can connect to the guest.

use std::os::fd::OwnedFd;

use super::endpoints::Endpoint;
use super::pipe::Pipe;

/// A client on the host that wants to connect to the guest.
pub(super) enum Client {
    /// The client has not sent its `CONNECT` line yet.
    NeedsHandshake(OwnedFd),
    Forwarded {
        endpoint: Box<dyn Endpoint>,
        port: u32,
    },
    Local {
        pipe: Pipe,
        port: u32,
    },
}
