//! `SOCK_SEQPACKET` connections.

use std::io::Write;
use std::time::Duration;

use ringlet_virtqueue::Layout;
use socket2::{Domain, SockAddr, Type};

use super::*;

const RECORD: u32 = END_OF_MESSAGE | END_OF_RECORD;

fn unix_seqpacket() -> socket2::Socket {
    socket2::Socket::new(Domain::UNIX, Type::SEQPACKET, None).unwrap()
}

fn seqpacket_client(host: &Host) -> socket2::Socket {
    let client = unix_seqpacket();
    client.connect(&SockAddr::unix(host.path("seqpacket")).unwrap()).unwrap();
    client
}

fn frame(message: &[u8], flags: u32) -> Vec<u8> {
    let word = message.len() as u32 | u32::from(flags == RECORD) << 31;
    [&word.to_le_bytes(), message].concat()
}

fn send_message(guest: &mut Guest, socket: Socket, message: &[u8], flags: u32) {
    let (most, last) = message.split_at(message.len() * 2 / 3);
    guest.send_all(
        most.chunks(50_000).map(|chunk| (socket, 0, chunk)).chain([(socket, flags, last)]),
    );
}

/// Returns the next message and the flags of its last packet, and gives credit for it as Linux
/// does.
fn receive_message(guest: &mut Guest, socket: &mut Socket) -> (Vec<u8>, u32) {
    let mut message = Vec::new();
    loop {
        let (header, data) = guest.receive();
        assert!(matches!(header.op, OP_RW | OP_CREDIT_UPDATE), "{header:?}");
        message.extend(data);
        if header.flags != 0 {
            socket.consumed += message.len() as u32;
            guest.send(*socket, OP_CREDIT_UPDATE, 0, b"");
            return (message, header.flags);
        }
    }
}

/// Message sizes around those of a receive buffer and of the largest packet.
const SIZES: [usize; 7] = [1, 4052, 4053, 65_536, 65_537, 2, 180_000];

#[test]
fn a_unix_seqpacket_socket_keeps_boundaries_both_ways() {
    on_each_ring(|host, mut guest| {
        let listener = unix_seqpacket();
        listener.bind(&SockAddr::unix(host.path("vsock_2")).unwrap()).unwrap();
        listener.listen(1).unwrap();
        guest.send(Socket::new(1, 2), OP_REQUEST, 0, b"");
        guest.expect(OP_RST, 0);
        let outward = Socket::new(1, 2).seqpacket();
        guest.connect(outward);
        let (server, _) = listener.accept().unwrap();
        let client = seqpacket_client(host);
        let inward = guest.accept(Socket::new(52, 0).seqpacket());

        for (mut socket, mut end) in [(outward, server), (inward, client)] {
            let mut buffer = vec![0; 2 * WINDOW];
            end.set_send_buffer_size(WINDOW).unwrap();
            for message in SIZES.into_iter().chain([WINDOW]).map(pattern) {
                send_message(&mut guest, socket, &message, END_OF_MESSAGE);
                let len = end.read(&mut buffer).unwrap();
                assert!(buffer[..len] == message);
                end.send(b"").unwrap();
                end.send(&message).unwrap();
                assert!(receive_message(&mut guest, &mut socket) == (message, END_OF_MESSAGE));
            }
            // The host's last message arrives even if the host closes its socket with data unread.
            guest.send(socket, OP_RW, END_OF_MESSAGE, b"unread");
            end.send(b"").unwrap();
            end.send(b"last").unwrap();
            drop(end);
            assert_eq!(receive_message(&mut guest, &mut socket).0, b"last");
            guest.expect(OP_SHUTDOWN, SHUTDOWN_BOTH);
        }
    });
}

#[test]
fn frames_keep_boundaries_and_records_both_ways() {
    on_each_ring(|host, mut guest| {
        let outward = Socket::new(1, 2).seqpacket();
        let server = host.accept_at("vsock_2.framed", &mut guest, outward);
        let mut client = host.client();
        client.write_all(b"CONNECT 52 FRAMED\n").unwrap();
        let inward = guest.accept(Socket::new(52, 0).seqpacket());
        let mut reply = format!("OK {}\n", inward.host_port).into_bytes();
        client.read_exact(&mut reply).unwrap();
        assert!(reply.starts_with(b"OK ") && reply.ends_with(b"\n"));

        for (mut socket, mut end) in [(outward, server), (inward, client)] {
            let messages = SIZES.map(|len| (pattern(len), [END_OF_MESSAGE, RECORD][len % 2]));
            for (message, flags) in &messages {
                let bytes = [frame(b"", RECORD), frame(message, *flags)].concat();
                for piece in [&bytes[..5], &bytes[5..7], &bytes[7..]] {
                    end.write_all(piece).unwrap();
                }
                assert!(receive_message(&mut guest, &mut socket) == (message.clone(), *flags));
            }
            // More than the socket takes at once, and then a message that is never finished.
            let messages = [&messages[..], &messages[4..]].concat();
            for (message, flags) in &messages {
                send_message(&mut guest, socket, message, *flags);
            }
            guest.send(socket, OP_RW, 0, b"unfinished");
            guest.send(socket, OP_RST, 0, b"");
            let expected: Vec<_> =
                messages.iter().flat_map(|(message, flags)| frame(message, *flags)).collect();
            assert!(read_all(&end) == expected);
        }
    });
}

#[test]
fn tiny_messages_wait_for_a_stalled_host_and_arrive_before_the_close() {
    on_each_ring(|host, mut guest| {
        let mut client = seqpacket_client(host);
        let socket = guest.accept(Socket { buffer_size: 0, ..Socket::new(52, 0).seqpacket() });
        client.send(b"never read").unwrap();
        let bytes = pattern(5000);
        guest.send_all(bytes.chunks(1).map(|byte| (socket, END_OF_MESSAGE, byte)));
        guest.send(socket, OP_RST, 0, b"");
        let mut buffer = [0; 9];
        for byte in bytes {
            assert_eq!((client.read(&mut buffer).unwrap(), buffer[0]), (1, byte));
        }
        assert_eq!(client.read(&mut buffer).unwrap(), 0);
    });
}

#[test]
fn the_guest_is_never_sent_more_messages_than_linux_would_queue() {
    on_each_ring(|host, mut guest| {
        let mut socket = Socket { buffer_size: 4096, ..Socket::new(1, 2).seqpacket() };
        let mut end = host.accept_at("vsock_2.framed", &mut guest, socket);
        end.write_all(&frame(b"x", END_OF_MESSAGE).repeat(9)).unwrap();
        for _ in 0..5 {
            guest.expect(OP_RW, END_OF_MESSAGE);
        }
        guest.0.submit(RECEIVE, &[], &[99]);
        assert!(guest.0.wait_within(RECEIVE, Duration::from_millis(50)).is_none());
        socket.consumed = 1;
        guest.send(socket, OP_CREDIT_UPDATE, 0, b"");
        assert_eq!(parse(&guest.0.wait(RECEIVE).data).1, b"x");
    });
}

#[test]
fn a_message_that_the_guest_could_never_read_resets_its_connection() {
    on_each_ring(|host, mut guest| {
        let client = seqpacket_client(host);
        guest.accept(Socket { buffer_size: 1000, ..Socket::new(52, 0).seqpacket() });
        client.send(&[0; 1001]).unwrap();
        guest.expect(OP_RW, 0);
        guest.expect(OP_RST, 0);
    });
}

#[test]
fn a_driver_without_the_feature_has_only_streams() {
    let host = Host::new();
    let mut guest = Guest(Driver::with_features(&host.device, Layout::Packed.offered_features()));
    assert_eq!(seqpacket_client(&host).read(&mut [0]).unwrap(), 0);
    let _listener = UnixListener::bind(host.path("vsock_2.framed")).unwrap();
    guest.send(Socket::new(1, 2).seqpacket(), OP_REQUEST, 0, b"");
    guest.expect(OP_RST, 0);
}
