//! The encoding of saved state: CBOR, whose maps let a later version add keys.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Encodes one of this crate's types.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    ciborium::into_writer(value, &mut bytes).expect("saved types are plain data");
    bytes
}

/// The reverse of [`encode`]. The bytes may come from an untrusted source.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    ciborium::from_reader(bytes).map_err(|error| malformed(&error.to_string()))
}

/// The error for state that Ringlet can't have saved.
pub fn malformed(detail: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the saved state is malformed: {detail}"))
}
