//! The messages on a link.

use std::io::{self, Read};
use std::os::fd::{BorrowedFd, OwnedFd};

use ringlet_state::migration::VERSION;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::link::Link;
use crate::outcome::printable;

const MAGIC: [u8; 16] = *b"ringlet migrates";
/// The longest body of a message with memory or with a part of an image.
pub const MAX_DATA_LEN: u64 = 4 << 20;
const MAX_FAILURE_LEN: u64 = 16 << 10;

/// The types of messages.
pub mod kind {
    pub const OFFER: u32 = 1;
    pub const FD: u32 = 2;
    pub const ACCEPT: u32 = 3;
    pub const MEMORY: u32 = 4;
    pub const IMAGE: u32 = 5;
    /// The receiver answers with the same, once it has taken all that came before.
    pub const SYNC: u32 = 6;
    pub const STATE: u32 = 7;
    pub const READY: u32 = 8;
    pub const COMMIT: u32 = 9;
    pub const DONE: u32 = 10;
    /// The receiver has given up, and will never run the guest.
    pub const FAILURE: u32 = 11;
}

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct WireHeader {
    kind: U32,
    image: U32,
    offset: U64,
    len: U64,
}

#[derive(Clone, Copy, Default)]
pub struct Header {
    pub kind: u32,
    /// An index into the offer's images.
    pub image: u32,
    /// A guest physical address, or an offset in that image.
    pub offset: u64,
    /// The length of the body.
    pub len: u64,
}

impl Header {
    fn to_wire(self) -> WireHeader {
        let Self { kind, image, offset, len } = self;
        WireHeader {
            kind: kind.into(),
            image: image.into(),
            offset: offset.into(),
            len: len.into(),
        }
    }
}

/// The receiver's reason for giving up.
#[derive(Debug, thiserror::Error)]
#[error("the receiver says: {0}")]
pub struct Refusal(String);

pub fn is_refusal(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|cause| cause.is::<Refusal>())
}

pub fn malformed(detail: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the stream is malformed: {detail}"))
}

/// Puts the system's errors for a closed connection in a user's words.
pub fn explain(error: io::Error) -> io::Error {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    match error.kind() {
        kind @ (BrokenPipe | ConnectionReset | UnexpectedEof) => {
            io::Error::new(kind, "the other side has closed the connection; its log may say why")
        }
        _ => error,
    }
}

impl Link {
    pub fn send_greeting(&mut self) -> io::Result<()> {
        self.write(&[&MAGIC[..], &VERSION.to_le_bytes()].concat())
    }

    pub fn expect_greeting(&mut self) -> io::Result<()> {
        let mut magic = [0; MAGIC.len()];
        self.read_exact(&mut magic)?;
        if magic != MAGIC {
            return Err(io::Error::other("the sender is not Ringlet, or only one side uses TLS"));
        }
        let mut version = U32::ZERO;
        self.read_exact(version.as_mut_bytes())?;
        if version > VERSION {
            return Err(io::Error::other(format!(
                "the stream has version {version}, and this Ringlet knows up to {VERSION}; use a newer one"
            )));
        }
        Ok(())
    }

    /// Begins a message, whose body must follow.
    pub fn send_header(&mut self, header: Header) -> io::Result<()> {
        self.write(header.to_wire().as_bytes())
    }

    /// Sends a whole message, and all that was waiting before it.
    pub fn send(&mut self, kind: u32, body: &[u8]) -> io::Result<()> {
        self.send_header(Header { kind, len: body.len() as u64, ..Default::default() })?;
        self.write(body)?;
        self.flush()
    }

    pub fn send_fd(&mut self, fd: BorrowedFd) -> io::Result<()> {
        self.write_with_fd(Header { kind: kind::FD, ..Default::default() }.to_wire().as_bytes(), fd)
    }

    pub fn send_failure(&mut self, reason: &str) -> io::Result<()> {
        self.send(kind::FAILURE, &reason.as_bytes()[..reason.len().min(MAX_FAILURE_LEN as usize)])
    }

    /// Reads the next header. A failure message is an error.
    pub fn receive_header(&mut self) -> io::Result<Header> {
        let mut wire = WireHeader::new_zeroed();
        self.read_exact(wire.as_mut_bytes())?;
        let WireHeader { kind, image, offset, len } = wire;
        let header =
            Header { kind: kind.get(), image: image.get(), offset: offset.get(), len: len.get() };
        if header.kind == kind::FAILURE {
            let reason = self.receive_body(header, MAX_FAILURE_LEN)?;
            return Err(io::Error::other(Refusal(printable(&String::from_utf8_lossy(&reason)))));
        }
        Ok(header)
    }

    /// Memory is allocated as the bytes arrive, and not as the header claims.
    pub fn receive_body(&mut self, header: Header, max_len: u64) -> io::Result<Vec<u8>> {
        if header.len > max_len {
            return Err(malformed("a message is too long"));
        }
        let mut body = Vec::new();
        if self.take(header.len).read_to_end(&mut body)? as u64 != header.len {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(body)
    }

    /// Returns the body of the next message, which must be of this kind.
    pub fn expect(&mut self, kind: u32, max_len: u64) -> io::Result<Vec<u8>> {
        match self.receive_header()? {
            header if header.kind == kind => self.receive_body(header, max_len),
            _ => Err(malformed("a message is out of place")),
        }
    }

    pub fn expect_fd(&mut self) -> io::Result<OwnedFd> {
        self.expect(kind::FD, 0)?;
        self.take_fd().ok_or_else(|| {
            io::Error::other(
                "a file descriptor has not arrived; the receiver's `ulimit -n` must have room, and \
                 a proxy carries neither a local migration nor, without allow_lock_gap=on, a write lock",
            )
        })
    }
}
