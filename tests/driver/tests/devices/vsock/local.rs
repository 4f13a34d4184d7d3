//! Connections whose host end is an in-process pipe, as in the library.

use std::io::ErrorKind;
use std::thread;

use ringlet_devices::vsock::MAX_CONNECTIONS;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

use super::*;

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future)
}

fn read_to_end(pipe: &mut (impl AsyncRead + Unpin)) -> Vec<u8> {
    let mut bytes = Vec::new();
    block_on(pipe.read_to_end(&mut bytes)).unwrap();
    bytes
}

#[test]
fn a_pipe_carries_more_than_it_holds_and_closes_in_two_steps() {
    on_each_ring(|host, mut guest| {
        let connector = host.device.connector();
        let bytes = pattern(3 * WINDOW + 5);
        thread::scope(|scope| {
            let task = scope.spawn(|| {
                block_on(async {
                    let mut pipe = connector.connect(52).await.unwrap();
                    pipe.write_all(&bytes).await.unwrap();
                    pipe.shutdown().await.unwrap();
                    assert_eq!(pipe.write(b"x").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
                    pipe
                })
            });
            let mut socket = guest.accept(Socket::new(52, 0));
            let mut received = Vec::new();
            while received.len() < bytes.len() {
                received.extend(guest.receive().1);
                socket.consumed = received.len() as u32;
                guest.send(socket, OP_CREDIT_UPDATE, 0, b"");
            }
            assert!(received == bytes);
            guest.expect(OP_SHUTDOWN, SHUTDOWN_SEND);

            let mut pipe = task.join().unwrap();
            // The pipe and the backlog take a window each.
            guest.send_all(bytes[..2 * WINDOW].chunks(1024).map(|chunk| (socket, 0, chunk)));
            block_on(pipe.read_exact(&mut received[..2 * WINDOW])).unwrap();
            assert!(received == bytes);
            guest.expect(OP_CREDIT_UPDATE, 0);
            drop(pipe);
            while guest.receive().0.flags != SHUTDOWN_BOTH {}
        });
    });
}

#[test]
fn a_listener_has_its_port_until_it_is_dropped() {
    on_each_ring(|host, mut guest| {
        let connector = host.device.connector();
        let mut listener = connector.listen(2).unwrap();
        assert_eq!(connector.listen(2).err().unwrap().kind(), ErrorKind::AddrInUse);
        guest.connect(Socket::new(1, 2));
        guest.send(Socket::new(1, 2), OP_RW, 0, b"before the accept");
        guest.send(Socket::new(1, 2), OP_SHUTDOWN, SHUTDOWN_BOTH, b"");
        guest.expect(OP_RST, 0);
        let mut pipe = block_on(listener.accept()).unwrap();
        assert_eq!(read_to_end(&mut pipe), b"before the accept");
        assert_eq!(block_on(pipe.write(b"x")).unwrap_err().kind(), ErrorKind::BrokenPipe);

        guest.connect(Socket::new(3, 2));
        drop(listener);
        guest.expect(OP_SHUTDOWN, SHUTDOWN_BOTH);
        guest.send(Socket::new(4, 2), OP_REQUEST, 0, b"");
        guest.expect(OP_RST, 0);
        connector.listen(2).unwrap();

        let client = thread::spawn(move || block_on(connector.connect(52)).err().unwrap());
        let request = guest.expect(OP_REQUEST, 0);
        guest.send(Socket::new(52, request.src_port), OP_RST, 0, b"");
        assert_eq!(client.join().unwrap().kind(), ErrorKind::ConnectionRefused);
    });
}

#[test]
fn pipes_outlive_the_device_with_all_that_the_guest_sent() {
    for_each_ring(|ring| {
        let host = Host::new();
        let mut guest = Guest(Driver::start(&host.device, ring));
        let socket = Socket::new(1, 2);
        let connector = host.device.connector();
        let bytes = pattern(2 * WINDOW);
        let mut listener = connector.listen(2).unwrap();
        let expected = connector.expect(9).unwrap();
        guest.connect(socket);
        guest.send_all(bytes.chunks(1024).map(|chunk| (socket, 0, chunk)));
        drop((guest, host));

        assert!(read_to_end(&mut block_on(listener.accept()).unwrap()) == bytes);
        assert_eq!(block_on(listener.accept()).err().unwrap().kind(), ErrorKind::NotConnected);
        assert_eq!(block_on(connector.connect(1)).err().unwrap().kind(), ErrorKind::NotConnected);
        assert_eq!(read_all(&expected), b"");
    });
}

#[test]
fn past_the_limit_new_connections_are_refused_and_old_ones_live() {
    on_each_ring(|host, mut guest| {
        let mut listener = host.device.connector().listen(2).unwrap();
        let socket = |index: usize| Socket::new(index as u32, 2);
        let promised: usize = (0..MAX_CONNECTIONS).map(|index| guest.connect(socket(index))).sum();
        let accept = |_| block_on(listener.accept()).unwrap();
        let mut pipes: Vec<_> = (0..MAX_CONNECTIONS).map(accept).collect();
        guest.send(socket(MAX_CONNECTIONS), OP_REQUEST, 0, b"");
        guest.expect(OP_RST, 0);
        assert_eq!(read_all(&host.client()), b"");

        // The later connections start with small windows. A busy one gets a large window, as long
        // as the device's memory budget allows.
        let mut widened = 0;
        let mut narrow = vec![0; 16 << 10];
        for index in (MAX_CONNECTIONS - 1000..MAX_CONNECTIONS).rev() {
            guest.send(socket(index), OP_RW, 0, &narrow);
            block_on(pipes[index].read_exact(&mut narrow)).unwrap();
            widened += guest.expect(OP_CREDIT_UPDATE, 0).buf_alloc as usize - narrow.len();
        }
        assert!(widened > 0 && promised + widened <= 256 << 20, "{promised} and {widened}");

        drop(pipes.swap_remove(0));
        guest.expect(OP_SHUTDOWN, SHUTDOWN_BOTH);
        guest.connect(socket(MAX_CONNECTIONS));
    });
}
