//! DPDK's virtio-user driver as the network daemon's frontend.

use std::fs;

use ringlet_test_driver::daemon::eventually;
use ringlet_test_driver::dpdk::Testpmd;
use rustix::process::Signal;

use crate::{Host, NET};

/// Enough for several laps of both rings.
const FRAMES: usize = 3000;
const FILE_HEADER: [u32; 6] = [0xa1b2_c3d4, 0x0004_0002, 0, 0, 65535, 1];

fn write_capture(frames: &[Vec<u8>]) -> Vec<u8> {
    let record = |frame: &Vec<u8>| {
        let len = frame.len() as u32;
        [[0, 0, len, len].map(u32::to_le_bytes).as_flattened(), frame].concat()
    };
    FILE_HEADER
        .into_iter()
        .flat_map(u32::to_le_bytes)
        .chain(frames.iter().flat_map(record))
        .collect()
}

fn read_capture(file: &[u8]) -> Vec<Vec<u8>> {
    let mut rest = &file[size_of_val(&FILE_HEADER)..];
    let mut frames = Vec::new();
    while let Some((record, after)) = rest.split_first_chunk::<16>() {
        let frame;
        (frame, rest) = after.split_at(u32::from_le_bytes(*record.last_chunk().unwrap()) as usize);
        frames.push(frame.into());
    }
    frames
}

/// Replays a capture into the daemon through `ports`, and checks what comes out of it.
fn check_round_trip(host: &Host, ports: &[&str], ring: &str, mergeable: bool) {
    // With mergeable buffers, frames outgrow DPDK's buffers of 2 KiB.
    let (longest, jumbo) = match mergeable {
        true => (9000, "--max-pkt-len=9018"),
        false => (1514, ""),
    };
    let frame =
        |index: usize| (0..60 + index * 37 % (longest - 59)).map(move |at| (index + at) as u8);
    let frames: Vec<Vec<u8>> = (0..FRAMES).map(|index| frame(index).collect()).collect();
    fs::write(host.path("in.pcap"), write_capture(&frames)).unwrap();

    let virtio = |index: usize| {
        let path = ports[index];
        let mergeable = u8::from(mergeable);
        format!("net_virtio_user{index},path={path},{ring},mrg_rxbuf={mergeable}")
    };
    // Ports 0 and 1 forward to each other, as do 2 and 3.
    let devices = match ports.len() {
        1 => vec!["net_pcap0,rx_pcap=in.pcap,tx_pcap=out.pcap".into(), virtio(0)],
        _ => vec![
            "net_pcap0,rx_pcap=in.pcap".into(),
            virtio(0),
            virtio(1),
            "net_pcap1,tx_pcap=out.pcap".into(),
        ],
    };
    let devices: Vec<_> = devices.iter().map(String::as_str).collect();
    // Use a thread for each direction. A single thread wouldn't receive while it waits for room to
    // send.
    let options = format!("--nb-cores=2 --no-flush-rx --disable-device-start {jumbo}");
    let mut testpmd =
        Testpmd::start(host.0.path(), rustix::thread::sched_getcpu(), &devices, &options);
    if mergeable {
        for port in 1..=ports.len() {
            testpmd.run(&format!("port config {port} rx_offload scatter on"));
            testpmd.run(&format!("port config {port} tx_offload multi_segs on"));
        }
    }
    for command in
        ["port start all", "set fwd io retry", "set burst tx delay 100 retry 100000", "start"]
    {
        testpmd.run(command);
    }
    let exit = if ports.len() == 1 { 0 } else { 3 };
    eventually("all frames are back", || testpmd.packets(exit)[1] >= FRAMES as u64);
    testpmd.quit();
    assert!(read_capture(&fs::read(host.path("out.pcap")).unwrap()) == frames);
}

#[test]
fn frames_come_back_whole_in_every_ring_mode() {
    let host = Host::new();
    let mut daemon = host.start(NET, "--echo");
    for mode in 0..8 {
        let ring = format!("packed_vq={},in_order={}", mode & 1, mode >> 1 & 1);
        println!("{ring}, mergeable {}", mode >> 2);
        check_round_trip(&host, &["socket"], &ring, mode >> 2 == 1);
    }
    assert!(daemon.stop(Signal::TERM).success());
}

#[test]
fn a_wire_joins_two_ports() {
    let host = Host::new();
    let _daemon = host.start(NET, "--wire far");
    eventually("both listen", || host.path("far").exists());
    check_round_trip(&host, &["socket", "far"], "packed_vq=1,in_order=1", true);
}
