//! Parts of vhost-user that Ringlet's own frontend doesn't depend on.

use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use ringlet_test_driver::{Driver, for_each_ring};
use ringlet_vhost_user::frontend::Kind;
use ringlet_virtqueue::Layout;
use vhost::vhost_user::message::{VhostUserHeaderFlag, VhostUserProtocolFeatures as Protocol};
use vhost::vhost_user::{Frontend, VhostUserFrontend};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo};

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

#[test]
fn a_memory_region_may_be_added_and_removed_once_for_each_queue_pair() {
    let host = Host::new();
    let _daemon = host.start(NET, "--echo");
    let mut frontend = Frontend::connect(host.path("socket"), 2).unwrap();
    frontend.get_features().unwrap();
    frontend.set_protocol_features(Protocol::REPLY_ACK | Protocol::CONFIGURE_MEM_SLOTS).unwrap();
    frontend.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
    let ram = tempfile::tempfile().unwrap();
    ram.set_len(3 << 20).unwrap();
    let [small, large, overlapping] = [1, 2, 3].map(|mib| VhostUserMemoryRegionInfo {
        memory_size: mib << 20,
        userspace_addr: 1 << 30,
        mmap_handle: ram.as_raw_fd(),
        ..Default::default()
    });
    for _pair in 0..2 {
        frontend.add_mem_region(&small).unwrap();
    }
    for _pair in 0..2 {
        frontend.remove_mem_region(&small).unwrap();
        frontend.add_mem_region(&large).unwrap();
    }
    assert!(frontend.add_mem_region(&overlapping).is_err());
}
