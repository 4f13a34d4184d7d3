use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::thread;

use ringlet_devices::vsock::Vsock;
use ringlet_devices::vsock::packet::*;
use ringlet_test_driver::{Driver, for_each_ring};
use zerocopy::{FromBytes, IntoBytes};

const CID: u32 = 7;
const WINDOW: usize = 256 << 10;

/// The guest's end of the connection between two ports.
#[derive(Clone, Copy)]
struct Socket {
    guest_port: u32,
    host_port: u32,
    buffer_size: u32,
    consumed: u32,
}

fn socket(guest_port: u32, host_port: u32) -> Socket {
    Socket { guest_port, host_port, buffer_size: WINDOW as u32, consumed: 0 }
}

struct Guest {
    driver: Driver,
    device: Vsock,
    path: PathBuf,
    _directory: tempfile::TempDir,
}

impl Guest {
    fn new(ring: u64) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("vsock");
        let device = Vsock::new(CID, Some(&path)).unwrap();
        Self { driver: Driver::start(&device, ring), device, path, _directory: directory }
    }

    fn send(&mut self, socket: Socket, op: u16, flags: u32, data: &[u8]) {
        let header = Header {
            src_cid: CID.into(),
            dst_cid: HOST_CID,
            src_port: socket.guest_port,
            dst_port: socket.host_port,
            len: data.len() as u32,
            socket_type: TYPE_STREAM,
            op,
            flags,
            buf_alloc: socket.buffer_size,
            fwd_cnt: socket.consumed,
        };
        // Cut inside the header, and again inside the payload.
        let packet = [header.as_bytes(), data].concat();
        let (front, back) = packet.split_at(44 + data.len() / 2);
        self.driver.request(1, &[&front[..9], &front[9..], back], &[]);
    }

    fn receive(&mut self) -> (Header, Vec<u8>) {
        let packet = self.driver.request(0, &[], &[20, 4076]);
        let (header, data) = Header::read_from_prefix(&packet).unwrap();
        assert_eq!(
            (header.src_cid, header.dst_cid, header.len),
            (2, CID.into(), data.len() as u32)
        );
        (header, data.into())
    }

    fn expect(&mut self, op: u16, flags: u32) -> Header {
        let (header, _) = self.receive();
        assert_eq!((header.op, header.flags), (op, flags));
        header
    }

    fn connect(&mut self, socket: Socket) -> UnixStream {
        let path = format!("{}_{}", self.path.display(), socket.host_port);
        let listener = UnixListener::bind(path).unwrap();
        self.send(socket, OP_REQUEST, 0, b"");
        self.expect(OP_RESPONSE, 0);
        listener.accept().unwrap().0
    }
}

fn read_all(mut stream: &UnixStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn a_host_client_may_send_its_greeting_in_pieces_with_data_behind_it() {
    for_each_ring(|ring| {
        let mut guest = Guest::new(ring);
        let mut client = UnixStream::connect(&guest.path).unwrap();
        client.write_all(b"connect 5").unwrap();
        client.write_all(b"2\r\nquestion").unwrap();
        client.shutdown(Shutdown::Write).unwrap();

        let request = guest.expect(OP_REQUEST, 0);
        let socket = socket(request.dst_port, request.src_port);
        assert_eq!(socket.guest_port, 52);
        guest.send(socket, OP_RESPONSE, 0, b"");
        let (header, data) = guest.receive();
        assert_eq!((header.fwd_cnt, &data[..]), (0, &b"question"[..]));
        guest.expect(OP_SHUTDOWN, SHUTDOWN_SEND);

        // The half-close must not drop the reply.
        guest.send(socket, OP_RW, 0, b"answer");
        guest.send(socket, OP_SHUTDOWN, SHUTDOWN_BOTH, b"");
        guest.expect(OP_RST, 0);
        assert_eq!(read_all(&client), format!("OK {}\nanswer", socket.host_port).as_bytes());
    });
}

#[test]
fn nobody_listening_is_a_prompt_refusal_both_ways() {
    for_each_ring(|ring| {
        let mut guest = Guest::new(ring);
        guest.send(socket(1, 2), OP_RST, 0, b"");
        for op in [OP_REQUEST, OP_RW, 99] {
            guest.send(socket(3, 4), op, 0, b"");
            assert_eq!({ guest.expect(OP_RST, 0).dst_port }, 3);
        }

        let connector = guest.device.connector();
        let client = thread::spawn(move || connector.connect(52));
        let request = guest.expect(OP_REQUEST, 0);
        guest.send(socket(52, request.src_port), OP_RST, 0, b"");
        assert_eq!(client.join().unwrap().unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
    });
}

#[test]
fn clients_that_babble_or_leave_disturb_nobody() {
    for_each_ring(|ring| {
        let mut guest = Guest::new(ring);
        for greeting in
            ["", "CONN", "HELLO 1\n", "CONNECT -1\n", "CONNECT 4294967296\n", &"x".repeat(99)]
        {
            let mut client = UnixStream::connect(&guest.path).unwrap();
            client.write_all(greeting.as_bytes()).unwrap();
            client.shutdown(Shutdown::Write).unwrap();
            assert_eq!(client.read(&mut [0]).unwrap_or(0), 0, "{greeting:?}");
        }
        UnixStream::connect(&guest.path).unwrap().write_all(b"CONNECT 52\n").unwrap();
        let request = guest.expect(OP_REQUEST, 0);
        guest.send(socket(52, request.src_port), OP_RESPONSE, 0, b"");
        guest.expect(OP_SHUTDOWN, SHUTDOWN_BOTH);
        guest.connect(socket(1, 2));
    });
}

#[test]
fn the_host_keeps_to_the_guests_credit_and_closes_after_its_data() {
    for_each_ring(|ring| {
        let mut guest = Guest::new(ring);
        let mut socket = Socket { buffer_size: 1000, ..socket(1, 2) };
        let bytes = crate::pattern(9500);
        guest.connect(socket).write_all(&bytes).unwrap();
        for expected in bytes.chunks(1000) {
            assert_eq!(guest.receive().1, expected);
            socket.consumed += expected.len() as u32;
            guest.send(socket, OP_CREDIT_UPDATE, 0, b"");
        }
        guest.expect(OP_SHUTDOWN, SHUTDOWN_BOTH);
    });
}

#[test]
fn a_guest_with_a_small_buffer_gets_credit_before_it_stalls() {
    for_each_ring(|ring| {
        let mut guest = Guest::new(ring);
        let socket = Socket { buffer_size: 4096, ..socket(1, 2) };
        let _host = guest.connect(socket);
        guest.send(socket, OP_RW, 0, &[0; 4096]);
        assert_eq!({ guest.expect(OP_CREDIT_UPDATE, 0).fwd_cnt }, 4096);
    });
}

#[test]
fn a_close_does_not_overtake_data_that_a_stalled_host_has_yet_to_read() {
    for_each_ring(|ring| {
        let mut guest = Guest::new(ring);
        let (stalled, lively) = (socket(1, 2), socket(3, 4));
        let (stalled_host, lively_host) = (guest.connect(stalled), guest.connect(lively));
        let bytes = crate::pattern(WINDOW);
        bytes.chunks(1024).for_each(|chunk| guest.send(stalled, OP_RW, 0, chunk));
        guest.send(stalled, OP_SHUTDOWN, SHUTDOWN_BOTH, b"");

        guest.send(lively, OP_RW, 0, b"not delayed");
        guest.send(lively, OP_SHUTDOWN, SHUTDOWN_SEND, b"");
        assert_eq!(read_all(&lively_host), b"not delayed");
        assert!(read_all(&stalled_host) == bytes);
    });
}

#[test]
fn a_guest_that_exceeds_its_credit_is_reset() {
    for_each_ring(|ring| {
        let mut guest = Guest::new(ring);
        let _stalled_host = guest.connect(socket(1, 2));
        (0..32).for_each(|_| guest.send(socket(1, 2), OP_RW, 0, &[0; MAX_PAYLOAD]));
        guest.expect(OP_RST, 0);
    });
}

#[test]
fn dropping_the_device_ends_its_streams() {
    for_each_ring(|ring| {
        let guest = Guest::new(ring);
        let (connector, path) = (guest.device.connector(), guest.path.clone());
        let expected = connector.expect(9).unwrap();
        drop((guest.driver, guest.device));
        assert_eq!(read_all(&expected), b"");
        assert!(connector.connect(9).is_err() && !path.exists());
    });
}
