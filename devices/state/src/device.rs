//! The state that every virtio device has, whatever its type.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// The part of an active device's state that its transport's registers don't hold.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct DeviceState {
    /// The next available index and the next used index of each virtqueue that has been served.
    #[serde(rename = "positions")]
    pub positions: Vec<Option<[u16; 2]>>,
    /// How many virtqueues a network device's driver has enabled.
    #[serde(rename = "queues_in_use")]
    pub queues_in_use: Option<usize>,
    /// Encoded [`HandlerStates`], or the opaque state of another project's vhost-user backend.
    #[serde(rename = "contents", with = "serde_bytes")]
    pub contents: Vec<u8>,
}

impl DeviceState {
    /// The state of a device whose virtqueues are at these positions.
    pub fn new(
        positions: impl IntoIterator<Item = Option<impl Into<[u16; 2]>>>,
        contents: Vec<u8>,
    ) -> Self {
        let positions = positions.into_iter().map(|position| position.map(Into::into)).collect();
        Self { positions, queues_in_use: None, contents }
    }
}

/// One entry for each of a device's workers, in order: the encoded state of the worker's handler,
/// or no bytes if the handler is stateless.
pub type HandlerStates = Vec<ByteBuf>;

/// The state of the console's handler: how many bytes of the oldest transmit request it has written.
pub type ConsoleState = usize;

/// The start and the end of each plugged range of a memory device, in guest physical addresses.
pub type MemState = Vec<[u64; 2]>;
