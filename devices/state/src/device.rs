//! What a snapshot keeps of a device.
//!
//! Every type that is encoded here is a part of the snapshot format, and so are its fields' names.

use std::io;

use ringlet_virtqueue::Position;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// All that a started device knows and its driver can't tell it again.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct DeviceState {
    /// For each queue that has been served, the next available and the next used index.
    pub positions: Vec<Option<[u16; 2]>>,
    /// How many queues a network card's driver has chosen to use.
    pub queues_in_use: Option<usize>,
    /// What the handlers have saved.
    #[serde(with = "serde_bytes")]
    pub contents: Vec<u8>,
}

impl DeviceState {
    /// The state of a device whose queues are at these positions.
    pub fn new(positions: impl IntoIterator<Item = Option<Position>>, contents: Vec<u8>) -> Self {
        let pair = |it: Position| [it.next_available, it.next_used];
        let positions = positions.into_iter().map(|it| it.map(pair)).collect();
        Self { positions, queues_in_use: None, contents }
    }

    pub(crate) fn position(&self, queue: usize) -> Option<Position> {
        let [next_available, next_used] = (*self.positions.get(queue)?)?;
        Some(Position { next_available, next_used })
    }
}

/// Encodes as CBOR, in which a later version can add fields.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    ciborium::into_writer(value, &mut bytes).expect("saved types are plain data");
    bytes
}

/// The reverse of [`encode`].
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    ciborium::from_reader(bytes).map_err(|error| malformed(&error.to_string()))
}

/// The error for a state that no device would have saved.
pub fn malformed(detail: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the saved state is malformed: {detail}"))
}
