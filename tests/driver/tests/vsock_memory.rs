//! The vsock device's heap usage. This is a separate program, so that no other test's allocations
//! count.
#![cfg(not(loom))]

use std::os::unix::net::UnixListener;

use ringlet_devices::vsock::packet::*;
use ringlet_devices::vsock::{Options, Vsock};
use ringlet_test_driver::Driver;
use ringlet_test_driver::vsock::*;
use ringlet_virtqueue::Layout;

/// Allows for the buffers that the device keeps for its next request.
const SLACK: usize = 96 << 10;

#[allow(unsafe_code)]
fn heap() -> usize {
    // SAFETY: this only reads the allocator's counters.
    let counters = unsafe { libc::mallinfo2() };
    counters.uordblks + counters.hblkhd
}

#[test]
fn a_flood_of_single_bytes_takes_no_more_than_the_window_and_a_close_frees_it() {
    let directory = tempfile::tempdir().unwrap();
    let options = Options { socket: Some(directory.path().join("s")), ..Options::default() };
    let device = Vsock::new(CID, options).unwrap();
    let mut guest = Guest(Driver::start(&device, Layout::Packed.offered_features()));
    let stream = Socket::new(1, 2);

    // A message takes one more byte for its boundary.
    for (socket, name, limit) in
        [(stream, "s_2", WINDOW), (stream.seqpacket(), "s_2.framed", 2 * WINDOW)]
    {
        let listener = UnixListener::bind(directory.path().join(name)).unwrap();
        guest.connect(socket);
        let (stalled, _) = listener.accept().unwrap();
        let before = heap();
        // Single-byte writes fill the host's socket buffer early, so the device must buffer the
        // rest.
        for _ in 0..2000 {
            guest.send(socket, OP_RW, END_OF_MESSAGE, b"x");
        }
        guest.send_all((2000..WINDOW).map(|_| (socket, END_OF_MESSAGE, &b"x"[..])));
        let used = heap() - before;
        assert!((limit / 2..limit + SLACK).contains(&used), "{used}");

        drop(stalled);
        guest.expect(OP_SHUTDOWN, SHUTDOWN_BOTH);
        assert!(heap() < before + SLACK, "{before} became {}", heap());
    }
}
