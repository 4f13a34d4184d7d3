//! The network device, on wires and stream sockets.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ringlet_devices::GuestDevice;
use ringlet_devices::net::{Counters, Net, Nic, Sink, Stream, Wire};
use ringlet_test_driver::{Driver, for_each_ring};
use ringlet_virtqueue::Layout;
use virtio_bindings::virtio_net::*;

const HEADER: [u8; 12] = [0; 12];
const SHORT_WAIT: Duration = Duration::from_millis(50);

fn echo(pairs: usize, mtu: Option<u16>) -> Net {
    Net::new((0..pairs).map(|_| Wire::echo().unwrap()).collect(), mtu)
}

fn post_buffers(driver: &mut Driver, queue: usize, count: u16, layout: &[u32]) {
    for _ in 0..count {
        driver.submit(queue, &[], layout);
    }
}

/// Receives one frame, and returns it with the number of buffers that it took.
fn receive(driver: &mut Driver, queue: usize) -> (Vec<u8>, u16) {
    let mut frame = driver.wait(queue).data;
    let buffers = u16::from_le_bytes([frame[10], frame[11]]);
    for _ in 1..buffers {
        frame.extend(driver.wait(queue).data);
    }
    (frame.split_off(HEADER.len()), buffers)
}

#[test]
fn a_frame_is_spread_over_mergeable_buffers_even_if_they_come_late() {
    for_each_ring(|ring| {
        let mut driver = Driver::start(&echo(1, None), ring);
        for (len, early, buffers) in [(60, 1, 1), (988, 1, 1), (989, 2, 2), (65_000, 3, 66)] {
            let frame = crate::pattern(len);
            post_buffers(&mut driver, 0, early, &[5, 995]);
            driver.request(1, &[&HEADER[..3], &HEADER[3..], &frame], &[]);
            if early < buffers {
                assert!(driver.wait_within(0, SHORT_WAIT).is_none(), "a part of a frame was shown");
            }
            post_buffers(&mut driver, 0, buffers - early, &[1000]);
            assert!(receive(&mut driver, 0) == (frame, buffers), "{len}");
        }
    });
}

#[test]
fn a_long_frame_is_whole_after_any_run_of_short_ones() {
    for_each_ring(|ring| {
        let mut driver = Driver::start(&echo(1, None), ring);
        post_buffers(&mut driver, 0, 100, &[1000]);
        for len in (0..12).flat_map(|run| [vec![988; run], vec![989 + 5000 * run]]).flatten() {
            let frame = crate::pattern(len);
            driver.request(1, &[&HEADER, &frame], &[]);
            let (received, buffers) = receive(&mut driver, 0);
            assert!(received == frame, "{len}");
            post_buffers(&mut driver, 0, buffers, &[1000]);
        }
    });
}

#[test]
fn a_too_short_receive_buffer_faults_and_leaves_no_buffer_in_flight() {
    for_each_ring(|ring| {
        let mut driver = Driver::start(&echo(1, None), ring);
        driver.submit(0, &[], &[100]);
        driver.submit(0, &[], &[5, 5]);
        driver.submit(1, &[&HEADER, &[1; 60]], &[]);
        driver.expect_fault();
        let [next_available, next_used] = driver.take_device().positions[0].unwrap();
        assert_eq!(next_available, next_used);
    });
}

#[test]
fn a_frame_that_can_never_fit_is_dropped_alone() {
    for_each_ring(|ring| {
        let mergeable = ring | 1 << VIRTIO_NET_F_MRG_RXBUF;
        // The frame is too long for one buffer, for the whole ring, or for the MTU.
        for (features, mtu, buffers, room, len) in [
            (ring, None, 1, 1530, 1519),
            (mergeable, None, 256, 100, 30_000),
            (mergeable, Some(1000), 1, 2000, 1019),
        ] {
            let mut driver = Driver::with_features(&echo(1, mtu), features);
            post_buffers(&mut driver, 0, buffers, &[room]);
            for frame in [&vec![1; len][..], &[], &[2; 70_000], &[3; 60]] {
                driver.request(1, &[&HEADER, frame], &[]);
            }
            assert_eq!(receive(&mut driver, 0), (vec![3; 60], 1));
        }
    });
}

#[test]
fn a_wire_blocks_its_sender_and_loses_nothing() {
    for_each_ring(|ring| {
        let [near, far] = Wire::pair().unwrap().map(|end| Net::new(vec![end], None));
        let mut sender = Driver::start(&near, ring);
        sender.request(1, &[&HEADER, b"nobody is there"], &[]);
        let mut receiver = Driver::start(&far, ring);
        // A completed request shows that the receiver's worker is running, which connects its end
        // of the wire.
        receiver.request(1, &[&HEADER, b"hello"], &[]);
        for index in 0..120 {
            sender.submit(1, &[&HEADER, &[index; 9000]], &[]);
        }
        let sent = std::iter::from_fn(|| sender.wait_within(1, SHORT_WAIT)).count();
        assert!(sent < 100, "{sent}");
        for index in 0..120 {
            assert!(receiver.request(0, &[], &[9012])[12..] == [index; 9000]);
        }
    });
}

#[test]
fn kicks_work_again_after_a_run_of_unanswered_frames() {
    for_each_ring(|ring| {
        let counters = Arc::new(Counters::default());
        let net = Net::new(vec![Sink::new(counters.clone())], None);
        let mut driver = Driver::start(&net, ring);
        for run in 1..=30 {
            for _ in 0..run {
                driver.request(1, &[&[0; 76]], &[]);
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        driver.stop();
        assert_eq!(counters.frames.load(Relaxed), (1..=30).sum::<u64>());
    });
}

#[test]
fn a_stream_may_be_split_anywhere_and_may_end() {
    for_each_ring(|ring| {
        let (mut host, device_end) = UnixStream::pair().unwrap();
        let device = Net::new(vec![Stream::new(device_end.into()).unwrap()], None);
        let mut driver = Driver::start(&device, ring);
        post_buffers(&mut driver, 0, 2, &[100]);
        for &byte in b"\0\0\0\x03one\0\0\0\x04four" {
            host.write_all(&[byte]).unwrap();
        }
        assert_eq!([0, 1].map(|_| receive(&mut driver, 0).0), [&b"one"[..], b"four"]);

        let to_loopback = [&[0; 12][..], &[8, 0], &[0; 16], &[127, 0, 0, 1]].concat();
        driver.request(1, &[&HEADER, &to_loopback], &[]);
        // More than the socket holds.
        let frame = crate::pattern(30_000);
        for _ in 0..50 {
            driver.submit(1, &[&HEADER, &frame], &[]);
        }
        for _ in 0..50 {
            let mut framed = vec![0; 30_004];
            host.read_exact(&mut framed).unwrap();
            assert!(framed[..4] == 30_000u32.to_be_bytes() && framed[4..] == frame);
            driver.wait(1);
        }
        drop(host);
        for _ in 0..3 {
            driver.request(1, &[&HEADER, &frame], &[]);
        }
    });
}

#[test]
fn the_control_queue_turns_pairs_on_and_off() {
    for_each_ring(|ring| {
        let data_path = Box::new(echo(2, None));
        let nic = Nic {
            announcement: None,
            data_path,
            mac: [2, 3, 4, 5, 6, 7],
            mtu: Some(0x1234),
            withheld: 0,
            queue_size: 256,
        };
        assert_eq!(nic.describe(Layout::Packed).config, [2, 3, 4, 5, 6, 7, 0, 0, 2, 0, 0x34, 0x12]);
        let mut driver = Driver::start(&nic, ring);
        let set_pairs =
            |driver: &mut Driver, pairs| driver.request(4, &[&[4, 0], &[pairs, 0]], &[1]);
        post_buffers(&mut driver, 2, 3, &[100]);
        for round in 0..2 {
            driver.submit(3, &[&HEADER, &[round; 60]], &[]);
            assert!(driver.wait_within(3, SHORT_WAIT).is_none(), "the pair is off");
            assert_eq!(set_pairs(&mut driver, 2), [VIRTIO_NET_OK as u8]);
            driver.wait(3);
            assert_eq!(receive(&mut driver, 2).0, [round; 60]);
            assert_eq!(set_pairs(&mut driver, 1), [VIRTIO_NET_OK as u8]);
        }
        assert_eq!([0, 3].map(|pairs| set_pairs(&mut driver, pairs)), [[VIRTIO_NET_ERR as u8]; 2]);
        assert_eq!(driver.request(4, &[&[0, 0, 1]], &[1]), [VIRTIO_NET_ERR as u8]);
    });
}
