//! The vsock device, with Unix sockets and library streams on the host's side.

mod local;
mod messages;
mod streams;

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;

use ringlet_devices::vsock::packet::*;
use ringlet_devices::vsock::{Forward, Options, Vsock};
use ringlet_test_driver::vsock::*;
use ringlet_test_driver::{Driver, for_each_ring};

use crate::pattern;

/// A device that listens at the socket `vsock`, and has forwards at `stream`, `seqpacket` and
/// `elsewhere`.
struct Host {
    device: Vsock,
    directory: tempfile::TempDir,
}

impl Host {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let path = |name| directory.path().join(name);
        let to_guest =
            |name, socket_type| Forward::ToGuest { path: path(name), port: 52, socket_type };
        let forwards = vec![
            to_guest("stream", SocketType::Stream),
            to_guest("seqpacket", SocketType::Seqpacket),
            Forward::ToHost { port: 77, path: path("elsewhere") },
        ];
        let options = Options { socket: Some(path("vsock")), forwards, ..Options::default() };
        Self { device: Vsock::new(CID, options).unwrap(), directory }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Listens at `name` just long enough to accept a connection from the guest's `socket`.
    fn accept_at(&self, name: &str, guest: &mut Guest, socket: Socket) -> UnixStream {
        let listener = UnixListener::bind(self.path(name)).unwrap();
        guest.connect(socket);
        std::fs::remove_file(self.path(name)).unwrap();
        listener.accept().unwrap().0
    }

    fn accept(&self, guest: &mut Guest, socket: Socket) -> UnixStream {
        self.accept_at(&format!("vsock_{}", socket.host_port), guest, socket)
    }

    fn client(&self) -> UnixStream {
        UnixStream::connect(self.path("vsock")).unwrap()
    }
}

fn on_each_ring(test: impl Fn(&Host, Guest)) {
    for_each_ring(|ring| {
        let host = Host::new();
        test(&host, Guest(Driver::start(&host.device, ring)));
    });
}

fn read_all(mut stream: &UnixStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn a_restored_device_resets_the_old_connections_and_takes_new_ones() {
    on_each_ring(|host, mut guest| {
        let outgoing = Socket::new(1, 7000);
        let listener = Socket::new(52, 0);
        let old = host.accept(&mut guest, outgoing);
        let _client = UnixStream::connect(host.path("stream")).unwrap();
        let incoming = guest.accept(listener);
        guest.0.save().unwrap();
        guest.send(outgoing, OP_RW, 0, b"the original goes on");

        let state = guest.0.take_device();
        let restored = Host::new();
        assert_eq!(read_all(&old), b"the original goes on");
        let _early = UnixStream::connect(restored.path("stream")).unwrap();
        guest.0.restore(&restored.device, state).unwrap();
        let reset = [(); 2]
            .map(|()| guest.expect(OP_RST, 0))
            .map(|header| (header.src_port, header.dst_port));
        assert_eq!(reset, [(7000, 1), (incoming.host_port, 52)]);
        assert_ne!(guest.accept(listener).host_port, incoming.host_port);
    });
}

#[test]
fn a_too_short_receive_buffer_faults_and_leaves_no_buffer_in_flight() {
    on_each_ring(|host, mut guest| {
        let socket = Socket::new(1, 7000);
        let mut stream = host.accept(&mut guest, socket);
        guest.0.submit(RECEIVE, &[], &[100]);
        guest.0.submit(RECEIVE, &[], &[5, 5]);
        stream.write_all(&[1; 1000]).unwrap();
        guest.0.expect_fault();
        let [next_available, next_used] = guest.0.take_device().positions[RECEIVE].unwrap();
        assert_eq!(next_available, next_used);
    });
}
