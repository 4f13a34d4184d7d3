//! The wire format of virtio-vsock.
#![allow(missing_docs, reason = "the names are those of the specification")]

use ringlet_virtqueue::{Chain, Readable};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const HOST_CID: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketType {
    Stream = 1,
    Seqpacket = 2,
}

impl SocketType {
    pub(super) fn from_wire(value: u16) -> Option<Self> {
        [Self::Stream, Self::Seqpacket].into_iter().find(|&known| known as u16 == value)
    }
}

pub const OP_REQUEST: u16 = 1;
pub const OP_RESPONSE: u16 = 2;
pub const OP_RST: u16 = 3;
pub const OP_SHUTDOWN: u16 = 4;
pub const OP_RW: u16 = 5;
pub const OP_CREDIT_UPDATE: u16 = 6;
pub const OP_CREDIT_REQUEST: u16 = 7;

pub const SHUTDOWN_RECEIVE: u32 = 1;
pub const SHUTDOWN_SEND: u32 = 2;
pub const SHUTDOWN_BOTH: u32 = SHUTDOWN_RECEIVE | SHUTDOWN_SEND;

pub const END_OF_MESSAGE: u32 = 1;
pub const END_OF_RECORD: u32 = 2;

/// The largest payload that Linux accepts.
pub const MAX_PAYLOAD: usize = 64 << 10;

#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C, packed)]
pub struct Header {
    pub src_cid: u64,
    pub dst_cid: u64,
    pub src_port: u32,
    pub dst_port: u32,
    pub len: u32,
    pub socket_type: u16,
    pub op: u16,
    pub flags: u32,
    pub buf_alloc: u32,
    pub fwd_cnt: u32,
}

impl Header {
    /// The `OP_RST` reply to this packet.
    pub(super) fn reset(&self) -> Self {
        Self {
            src_cid: self.dst_cid,
            dst_cid: self.src_cid,
            src_port: self.dst_port,
            dst_port: self.src_port,
            socket_type: self.socket_type,
            op: OP_RST,
            ..Self::default()
        }
    }
}

/// The pair of ports that identifies a connection.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Ports {
    pub(super) host: u32,
    pub(super) guest: u32,
}

/// A packet from the guest. Its header is copied once, so the guest can't change it after it is
/// checked.
#[derive(Default)]
pub(super) struct Packet {
    pub(super) chain: Chain,
    pub(super) header: Header,
}

impl Packet {
    /// Reads the header from a chain that was just popped. An incomplete header reads as zeroes,
    /// and so has an invalid CID.
    pub(super) fn parse(&mut self) {
        self.header = self.chain.readable().take().unwrap_or_default();
    }

    pub(super) fn ports(&self) -> Ports {
        Ports { host: self.header.dst_port, guest: self.header.src_port }
    }

    /// The payload. It is shorter than `header.len` if the guest's buffers are.
    pub(super) fn payload(&self) -> Readable<'_> {
        self.chain.readable().skip(size_of::<Header>()).limit(self.header.len as usize)
    }

    /// Whether this packet and `next` are both data packets of the same connection.
    pub(super) fn is_continued_by(&self, next: &Self) -> bool {
        let key = |packet: &Self| {
            let Header { src_cid, dst_cid, socket_type, op, .. } = packet.header;
            (src_cid, dst_cid, packet.ports(), socket_type, op)
        };
        self.header.op == OP_RW && key(self) == key(next)
    }
}
