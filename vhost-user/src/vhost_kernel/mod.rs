//! vhost-net and vhost-vsock, the backends in the host's kernel, as devices of a VMM.

mod net;
mod vhost;
mod vsock;

pub use net::Net;
pub use vsock::Vsock;
