//! The state of the vsock device's handler.

use serde::{Deserialize, Serialize};

/// Host sockets can't be saved, so the restored device resets every connection that was open.
#[derive(Deserialize, Serialize)]
pub struct VsockState {
    /// The host port to try first for the next connection to the guest.
    #[serde(rename = "next_port")]
    pub next_port: u32,
    /// The `OP_RST` packets to send to the guest, as concatenated `virtio_vsock_hdr`s.
    #[serde(rename = "resets", with = "serde_bytes")]
    pub resets: Vec<u8>,
}
