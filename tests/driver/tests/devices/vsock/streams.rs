//! `SOCK_STREAM` connections to Unix sockets.

use std::io::Write;
use std::net::Shutdown;
use std::thread;

use zerocopy::IntoBytes;

use super::*;

#[test]
fn a_host_client_may_send_its_handshake_in_pieces_with_data_behind_it() {
    on_each_ring(|host, mut guest| {
        let mut client = host.client();
        client.write_all(b"connect 5").unwrap();
        // Once this is answered, the device has seen the first piece.
        let _other = host.accept(&mut guest, Socket::new(1, 2));
        client.write_all(b"2\r\nquestion").unwrap();
        client.shutdown(Shutdown::Write).unwrap();

        let socket = guest.accept(Socket::new(52, 0));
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
fn forwarded_ports_need_no_handshake() {
    on_each_ring(|host, mut guest| {
        let mut client = UnixStream::connect(host.path("stream")).unwrap();
        client.write_all(b"CONNECT 1\n").unwrap();
        let inward = guest.accept(Socket::new(52, 0));
        let outward = Socket::new(1, 77);
        assert_eq!(guest.receive().1, b"CONNECT 1\n");
        let server = host.accept_at("elsewhere", &mut guest, outward);
        for (socket, stream) in [(inward, client), (outward, server)] {
            guest.send(socket, OP_RW, 0, b"only this");
            guest.send(socket, OP_SHUTDOWN, SHUTDOWN_SEND, b"");
            assert_eq!(read_all(&stream), b"only this");
            (&stream).write_all(b"reply").unwrap();
            drop(stream);
            assert_eq!(guest.receive().1, b"reply");
            guest.expect(OP_SHUTDOWN, SHUTDOWN_BOTH);
        }
    });
}

#[test]
fn nobody_listening_is_a_prompt_refusal_both_ways() {
    on_each_ring(|host, mut guest| {
        guest.send(Socket::new(1, 2), OP_RST, 0, b"");
        for op in [OP_REQUEST, OP_RW, 99] {
            guest.send(Socket::new(3, 4), op, 0, b"");
            assert_eq!({ guest.expect(OP_RST, 0).dst_port }, 3);
        }

        let mut client = host.client();
        client.write_all(b"CONNECT 52\n").unwrap();
        let request = guest.expect(OP_REQUEST, 0);
        guest.send(Socket::new(52, request.src_port), OP_RST, 0, b"");
        assert_eq!(read_all(&client), b"");
    });
}

#[test]
fn a_guest_that_receives_no_resets_is_throttled_until_it_does() {
    on_each_ring(|_, mut guest| {
        for port in 0..1024 {
            guest.send(Socket::new(port, 2), OP_REQUEST, 0, b"");
        }
        guest.submit(Socket::new(1024, 2), OP_REQUEST, 0, b"");
        for port in 0..=1024 {
            assert_eq!({ guest.expect(OP_RST, 0).dst_port }, port);
        }
    });
}

#[test]
fn a_bad_handshake_or_an_early_close_affects_no_other_client() {
    on_each_ring(|host, mut guest| {
        let long = "x".repeat(99);
        for handshake in [
            "",
            "CONN",
            "HELLO 1\n",
            "CONNECT -1\n",
            "CONNECT 4294967296\n",
            "CONNECT 1 2\n",
            &long,
        ] {
            let mut client = host.client();
            client.write_all(handshake.as_bytes()).unwrap();
            client.shutdown(Shutdown::Write).unwrap();
            assert_eq!(client.read(&mut [0]).unwrap_or(0), 0, "{handshake:?}");
        }
        host.client().write_all(b"CONNECT 52\n").unwrap();
        guest.accept(Socket::new(52, 0));
        guest.expect(OP_SHUTDOWN, SHUTDOWN_BOTH);
        host.accept(&mut guest, Socket::new(1, 2));
    });
}

#[test]
fn each_side_learns_that_the_other_reads_no_more() {
    on_each_ring(|host, mut guest| {
        let one = Socket::new(1, 2);
        let other = Socket::new(3, 4);
        let not_reading = host.accept(&mut guest, one);
        let mut ignored = host.accept(&mut guest, other);
        not_reading.shutdown(Shutdown::Read).unwrap();
        guest.send(one, OP_RW, 0, b"unheard");
        guest.expect(OP_SHUTDOWN, SHUTDOWN_RECEIVE);
        (&not_reading).write_all(b"still speaking").unwrap();
        assert_eq!(guest.receive().1, b"still speaking");

        guest.send(other, OP_SHUTDOWN, SHUTDOWN_RECEIVE, b"");
        assert_eq!(ignored.write(b"x").unwrap_err().kind(), std::io::ErrorKind::BrokenPipe);
        guest.send(other, OP_RW, 0, b"!");
        assert_eq!(ignored.read(&mut [0; 9]).unwrap(), 1);
    });
}

#[test]
fn the_host_keeps_to_the_guests_credit_and_closes_after_its_data() {
    on_each_ring(|host, mut guest| {
        let mut socket = Socket { buffer_size: 1000, ..Socket::new(1, 2) };
        let bytes = pattern(9500);
        host.accept(&mut guest, socket).write_all(&bytes).unwrap();
        for expected in bytes.chunks(1000) {
            assert_eq!(guest.receive().1, expected);
            socket.consumed += expected.len() as u32;
            guest.send(socket, OP_CREDIT_UPDATE, 0, b"");
        }
        guest.expect(OP_SHUTDOWN, SHUTDOWN_BOTH);
    });
}

#[test]
fn credit_comes_once_for_each_half_of_the_window_that_the_guest_really_uses() {
    on_each_ring(|host, mut guest| {
        for (port, buffer_size, half) in [(1, 4096, 2048), (2, u32::MAX, WINDOW / 2)] {
            let socket = Socket { buffer_size, ..Socket::new(port, port) };
            let mut stream = host.accept(&mut guest, socket);
            for round in 1..=3 {
                guest.0.submit(RECEIVE, &[], &[99]);
                guest.send_all(pattern(half).chunks(512).map(|chunk| (socket, 0, chunk)));
                stream.read_exact(&mut vec![0; half]).unwrap();
                let update = parse(&guest.0.wait(RECEIVE).data).0;
                assert_eq!((update.op, update.fwd_cnt as usize), (OP_CREDIT_UPDATE, round * half));
            }
            guest.send(socket, OP_CREDIT_REQUEST, 0, b"");
            guest.expect(OP_CREDIT_UPDATE, 0);
            guest.send(socket, OP_RST, 0, b"");
        }
    });
}

#[test]
fn packets_of_64_kib_take_any_descriptor_layout() {
    on_each_ring(|host, mut guest| {
        let socket = Socket::new(1, 2);
        let mut stream = host.accept(&mut guest, socket);
        let bytes = pattern(WINDOW);
        let layouts: [&[u32]; 4] = [&[100_000], &[44, 1 << 16], &[1, 42, 2, 9], &[4096; 17]];
        let room = |layout: &[u32]| (layout.iter().sum::<u32>() as usize - 44).min(MAX_PAYLOAD);
        let expected = &bytes[..layouts.map(room).iter().sum()];
        rustix::net::sockopt::set_socket_send_buffer_size(&stream, WINDOW).unwrap();
        stream.write_all(expected).unwrap();
        for layout in layouts {
            guest.0.submit(RECEIVE, &[], layout);
        }
        let received = layouts.map(|_| parse(&guest.0.wait(RECEIVE).data).1);
        assert!(received.concat() == expected);

        let payload = &bytes[..MAX_PAYLOAD];
        // The descriptors may hold more than the header says.
        let packet = [socket.header(OP_RW, 0, MAX_PAYLOAD).as_bytes(), payload, b"more"].concat();
        for piece in [packet.len(), 4096, 333] {
            guest.0.request(TRANSMIT, &packet.chunks(piece).collect::<Vec<_>>(), &[]);
        }
        guest.send(socket, OP_SHUTDOWN, SHUTDOWN_SEND, b"");
        assert!(read_all(&stream) == payload.repeat(3));
    });
}

#[test]
fn gathered_writes_keep_their_order_and_their_connections_while_the_host_is_slow() {
    on_each_ring(|host, mut guest| {
        let sockets = [Socket::new(1, 2), Socket::new(3, 2)];
        let bytes = pattern(WINDOW);
        let streams = sockets.map(|socket| host.accept(&mut guest, socket));
        let mut rests = [&bytes[..]; 2];
        let mut packets = Vec::new();
        for step in 0..3000 {
            let which = step / 7 % 2;
            let len = step * step % 397;
            let data = rests[which].split_off(..len.min(rests[which].len())).unwrap();
            packets.push((sockets[which], 0, data));
        }
        assert!(rests.iter().all(|rest| rest.is_empty()));
        // Fill the host's socket buffers, so that only a part of the following packets fits.
        for socket in sockets {
            guest.send_all(bytes.chunks(MAX_PAYLOAD).map(|chunk| (socket, 0, chunk)));
        }
        guest.send_all(packets);
        for (socket, stream) in sockets.into_iter().zip(streams) {
            guest.send(socket, OP_SHUTDOWN, SHUTDOWN_SEND, b"");
            assert!(read_all(&stream) == bytes.repeat(2));
        }
    });
}

#[test]
fn a_stalled_connection_delays_no_other_and_its_close_does_not_overtake_its_data() {
    on_each_ring(|host, mut guest| {
        let stalled = Socket { buffer_size: 0, ..Socket::new(1, 2) };
        let active = Socket::new(3, 4);
        let [mut stalled_host, mut active_host] =
            [stalled, active].map(|socket| host.accept(&mut guest, socket));
        stalled_host.write_all(b"no room for this").unwrap();
        active_host.write_all(b"not delayed").unwrap();
        assert_eq!(guest.receive().1, b"not delayed");

        let bytes = pattern(WINDOW);
        for chunk in bytes.chunks(64) {
            guest.send(stalled, OP_RW, 0, chunk);
        }
        guest.send(stalled, OP_SHUTDOWN, SHUTDOWN_BOTH, b"");
        guest.send(active, OP_RW, 0, b"not delayed");
        guest.send(active, OP_SHUTDOWN, SHUTDOWN_SEND, b"");
        assert_eq!(read_all(&active_host), b"not delayed");
        assert!(read_all(&stalled_host) == bytes);
    });
}

#[test]
fn a_guest_that_breaks_the_rules_is_reset() {
    on_each_ring(|host, mut guest| {
        let sockets = [1, 2, 3].map(|port| Socket::new(port, 2));
        let _stalled_hosts = sockets.map(|socket| host.accept(&mut guest, socket));
        guest.0.request(TRANSMIT, &[sockets[0].header(OP_RW, 0, 2).as_bytes(), b"x"], &[]);
        assert_eq!({ guest.expect(OP_RST, 0).dst_port }, 1);
        guest.send(sockets[1].seqpacket(), OP_RW, 0, b"x");
        assert_eq!({ guest.expect(OP_RST, 0).dst_port }, 2);
        for _ in 0..32 {
            guest.send(sockets[2], OP_RW, 0, &[0; MAX_PAYLOAD]);
        }
        assert_eq!({ guest.expect(OP_RST, 0).dst_port }, 3);
    });
}

#[test]
fn a_stopping_device_waits_for_its_readers_and_removes_its_sockets() {
    for_each_ring(|ring| {
        let host = Host::new();
        let mut guest = Guest(Driver::start(&host.device, ring));
        let socket = Socket::new(1, 2);
        let stream = host.accept(&mut guest, socket);
        let bytes = pattern(9000);
        for byte in bytes.chunks(1) {
            guest.send(socket, OP_RW, 0, byte);
        }
        thread::scope(|scope| {
            scope.spawn(|| drop((guest, host.device)));
            assert!(read_all(&stream) == bytes);
        });
        assert_eq!(std::fs::read_dir(&host.directory).unwrap().count(), 0);
    });
}
