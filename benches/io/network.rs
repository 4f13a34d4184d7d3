//! TCP and small packets between a guest and its host, through a tap.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use ringlet_bench_support::machine::Machine;
use ringlet_bench_support::network::{Endpoint, GUEST_ADDRESS, HOST_ADDRESS, PACKETS, create_tap};

use crate::Timer;

pub const WORK: [&str; 5] = [
    "TCP to the host, MiB/s",
    "TCP to the guest, MiB/s",
    "64-byte frames to the host, thousands/s",
    "64-byte frames to the guest, thousands/s",
    "TCP round trips of 64 B, thousands/s",
];
const PORT: u16 = 7002;
/// iperf3's default.
const WRITE_SIZE: usize = 128 << 10;
const STREAM_MIB: usize = 64;
const ROUND_TRIPS: usize = 1000;

/// Sends a stream, and waits until the other side has all of it.
fn send(stream: &mut TcpStream, buffer: &[u8]) {
    for _ in 0..(STREAM_MIB << 20) / WRITE_SIZE {
        stream.write_all(buffer).unwrap();
    }
    stream.read_exact(&mut [0]).unwrap();
}

fn receive(stream: &mut TcpStream, buffer: &mut [u8]) {
    let mut left = STREAM_MIB << 20;
    while left > 0 {
        let len = stream.read(buffer).unwrap();
        assert!(len > 0, "the connection closed");
        left -= len;
    }
    stream.write_all(&[0]).unwrap();
}

pub fn guest() {
    let endpoint = Endpoint::new(GUEST_ADDRESS, HOST_ADDRESS);
    let mut stream = TcpStream::connect((HOST_ADDRESS, PORT)).unwrap();
    stream.set_nodelay(true).unwrap();
    let mut buffer = vec![1; WRITE_SIZE];
    println!("ready");
    loop {
        match &*endpoint.receive_command() {
            "send" => send(&mut stream, &buffer),
            "receive" => receive(&mut stream, &mut buffer),
            "packets" => {
                endpoint.send_packets();
                endpoint.send_command("done");
            }
            _ => {
                for _ in 0..ROUND_TRIPS {
                    stream.read_exact(&mut buffer[..64]).unwrap();
                    stream.write_all(&buffer[..64]).unwrap();
                }
            }
        }
    }
}

pub fn measure(machine: Machine) {
    create_tap();
    let endpoint = Endpoint::new(HOST_ADDRESS, GUEST_ADDRESS);
    let listener = TcpListener::bind((HOST_ADDRESS, PORT)).unwrap();
    let guest = machine.boot();
    let (mut stream, _) = listener.accept().unwrap();
    stream.set_nodelay(true).unwrap();
    let mut buffer = vec![1; WRITE_SIZE];
    let mut timer = Timer::new(&guest);
    timer.measure(STREAM_MIB as f64, || {
        endpoint.send_command("send");
        receive(&mut stream, &mut buffer);
    });
    timer.measure(STREAM_MIB as f64, || {
        endpoint.send_command("receive");
        send(&mut stream, &buffer);
    });
    timer.measure(PACKETS as f64 / 1e3, || {
        endpoint.send_command("packets");
        assert_eq!(endpoint.receive_command(), "done");
    });
    timer.measure(PACKETS as f64 / 1e3, || endpoint.send_packets());
    timer.measure(ROUND_TRIPS as f64 / 1e3, || {
        endpoint.send_command("echo");
        for _ in 0..ROUND_TRIPS {
            stream.write_all(&buffer[..64]).unwrap();
            stream.read_exact(&mut buffer[..64]).unwrap();
        }
    });
    timer.report();
}
