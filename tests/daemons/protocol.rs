//! Parts of vhost-user that Ringlet's own frontend doesn't depend on.

use std::time::Duration;

use ringlet_test_driver::{Driver, for_each_ring};
use ringlet_vhost_user::frontend::Kind;
use ringlet_virtqueue::Layout;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use crate::{BLK, Host, NET};

#[test]
fn a_packed_rings_base_has_both_of_its_indices() {
    const SET_FEATURES: u32 = 2;
    const SET_VRING_BASE: u32 = 10;
    const GET_VRING_BASE: u32 = 11;
    let host = Host::new();
    let _daemon = host.start(BLK, "--blk-file disk");
    for (layout, base) in [(Layout::Packed, 0x8005_8005), (Layout::Split, 0x8005)] {
        let mut socket = UnixStream::connect(host.path("socket")).unwrap();
        let requests: [(u32, u64); _] = [
            (SET_FEATURES, layout.offered_features()),
            (SET_VRING_BASE, base << 32),
            (GET_VRING_BASE, 0),
        ];
        for (request, body) in requests {
            socket.write_all([request, 1, 8].map(u32::to_le_bytes).as_flattened()).unwrap();
            socket.write_all(&body.to_le_bytes()).unwrap();
        }
        let mut reply = [0; 20];
        socket.read_exact(&mut reply).unwrap();
        assert_eq!(reply[12..], (base << 32).to_le_bytes());
    }
}

#[test]
fn a_disabled_network_ring_drops_what_is_sent() {
    const RECEIVE: usize = 0;
    const TRANSMIT: usize = 1;
    let host = Host::new();
    let _daemon = host.start(NET, "--echo");
    let (device, _) = host.connect(Kind::Net { pairs: 1 });
    for_each_ring(|ring| {
        let mut driver = Driver::start(&device, ring);
        driver.submit(RECEIVE, &[], &[2048]);
        driver.use_queues(0);
        driver.request(TRANSMIT, &[&[0; 12], &[1; 60]], &[]);
        driver.use_queues(2);
        assert!(driver.wait_within(RECEIVE, Duration::from_millis(50)).is_none());
        driver.request(TRANSMIT, &[&[0; 12], &[2; 60]], &[]);
        assert_eq!(driver.wait(RECEIVE).data[12..], [2; 60]);
    });
}
