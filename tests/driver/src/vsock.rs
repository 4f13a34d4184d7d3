//! A guest's side of the vsock protocol, a packet at a time.

use ringlet_devices::vsock::packet::*;
use zerocopy::{FromBytes, IntoBytes};

use crate::Driver;

/// The guest's context ID.
pub const CID: u32 = 3;
/// The default size of a socket's buffer in Linux.
pub const WINDOW: usize = 256 << 10;
/// The queue of packets for the guest.
pub const RECEIVE: usize = 0;
/// The queue of packets for the host.
pub const TRANSMIT: usize = 1;

/// The guest's end of the connection between two ports.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Socket {
    pub guest_port: u32,
    pub host_port: u32,
    pub socket_type: SocketType,
    pub buffer_size: u32,
    pub consumed: u32,
}

impl Socket {
    /// A stream socket.
    pub fn new(guest_port: u32, host_port: u32) -> Self {
        Self {
            guest_port,
            host_port,
            socket_type: SocketType::Stream,
            buffer_size: WINDOW as u32,
            consumed: 0,
        }
    }

    /// This socket as `SOCK_SEQPACKET`.
    pub fn seqpacket(self) -> Self {
        Self { socket_type: SocketType::Seqpacket, ..self }
    }

    /// The header of a packet from this socket.
    pub fn header(&self, op: u16, flags: u32, len: usize) -> Header {
        Header {
            src_cid: CID.into(),
            dst_cid: HOST_CID,
            src_port: self.guest_port,
            dst_port: self.host_port,
            len: len as u32,
            socket_type: self.socket_type as u16,
            op,
            flags,
            buf_alloc: self.buffer_size,
            fwd_cnt: self.consumed,
        }
    }
}

/// Splits a packet for the guest into its header and payload.
pub fn parse(packet: &[u8]) -> (Header, Vec<u8>) {
    let (header, data) = Header::read_from_prefix(packet).unwrap();
    assert_eq!((header.src_cid, header.dst_cid), (HOST_CID, CID.into()));
    assert_eq!(header.len as usize, data.len());
    (header, data.into())
}

/// The driver of a vsock device.
pub struct Guest(pub Driver);

impl Guest {
    /// Sends a packet without waiting for the device. Both the header and the payload are split
    /// across descriptors.
    pub fn submit(&mut self, socket: Socket, op: u16, flags: u32, data: &[u8]) {
        let packet = [socket.header(op, flags, data.len()).as_bytes(), data].concat();
        let (front, back) = packet.split_at(size_of::<Header>() + data.len() / 2);
        self.0.submit(TRANSMIT, &[&front[..9], &front[9..], back], &[]);
    }

    /// Sends a packet.
    pub fn send(&mut self, socket: Socket, op: u16, flags: u32, data: &[u8]) {
        self.submit(socket, op, flags, data);
        self.0.wait(TRANSMIT);
    }

    /// Sends a packet of data for each item, in bursts.
    pub fn send_all<'a>(&mut self, packets: impl IntoIterator<Item = (Socket, u32, &'a [u8])>) {
        for burst in packets.into_iter().collect::<Vec<_>>().chunks(80) {
            for &(socket, flags, data) in burst {
                self.submit(socket, OP_RW, flags, data);
            }
            for _ in burst {
                self.0.wait(TRANSMIT);
            }
        }
    }

    /// Posts a receive buffer of one page, and waits for a packet.
    pub fn receive(&mut self) -> (Header, Vec<u8>) {
        parse(&self.0.request(RECEIVE, &[], &[20, 4076]))
    }

    /// Receives a packet, which must have this operation and these flags.
    #[track_caller]
    pub fn expect(&mut self, op: u16, flags: u32) -> Header {
        let (header, _) = self.receive();
        assert_eq!((header.op, header.flags), (op, flags));
        header
    }

    /// Connects to a listener on the host, and returns the window that the device gives.
    #[track_caller]
    pub fn connect(&mut self, socket: Socket) -> usize {
        self.send(socket, OP_REQUEST, 0, b"");
        self.expect(OP_RESPONSE, 0).buf_alloc as usize
    }

    /// Accepts the host's next connection, which must match the port and the socket type of
    /// `listener`.
    #[track_caller]
    pub fn accept(&mut self, listener: Socket) -> Socket {
        let Header { src_port, dst_port, socket_type, .. } = self.expect(OP_REQUEST, 0);
        assert_eq!((dst_port, socket_type), (listener.guest_port, listener.socket_type as u16));
        let socket = Socket { host_port: src_port, ..listener };
        self.send(socket, OP_RESPONSE, 0, b"");
        socket
    }
}
