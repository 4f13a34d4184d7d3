//! Which frames the egress filter of a user network lets out. They go to a socket pair, and never
//! to a real address.

use std::io::Read;
use std::net::IpAddr;
use std::os::unix::net::UnixStream;

use ringlet_devices::net::{EgressFilter, Net, Stream};
use ringlet_test_driver::Driver;
use ringlet_virtqueue::Layout;

const ICMP: u8 = 1;
const TCP: u8 = 6;
const UDP: u8 = 17;

fn frame(destination: &str, protocol: u8, port: u16) -> Vec<u8> {
    let header = match destination.parse().unwrap() {
        IpAddr::V4(address) => {
            let fields = [8, 0, 0x45, 0, 0, 40, 0, 0, 0x40, 0, 64, protocol, 0, 0, 10, 0, 2, 15];
            [&fields[..], &address.octets()].concat()
        }
        IpAddr::V6(address) => {
            [&[0x86, 0xdd, 0x60, 0, 0, 0, 0, 20, protocol, 64][..], &[2; 16], &address.octets()]
                .concat()
        }
    };
    [&[2; 12][..], &header, &[4, 0], &port.to_be_bytes(), &[0; 16]].concat()
}

fn spliced(mut frame: Vec<u8>, at: std::ops::Range<usize>, bytes: &[u8]) -> Vec<u8> {
    frame.splice(at, bytes.iter().copied());
    frame
}

/// Makes a NIC with the filter. Returns a function that sends a frame, and tells whether it came
/// out.
fn filtered_nic(resolv_conf: &str) -> impl FnMut(&[u8]) -> bool + use<> {
    let (mut host, device_end) = UnixStream::pair().unwrap();
    let stream =
        Stream::new(device_end.into()).unwrap().with_filter(EgressFilter::for_host(resolv_conf));
    let mut driver =
        Driver::start(&Net::new(vec![stream], None), Layout::Packed.offered_features());
    host.set_nonblocking(true).unwrap();
    move |frame| {
        // Split the frame across descriptors in the middle of the destination address.
        let (front, back) = frame.split_at(31);
        driver.request(1, &[&[0; 12], front, back], &[]);
        let mut received = Vec::new();
        host.read_to_end(&mut received).unwrap_err();
        assert!(received.is_empty() || received[4..] == *frame);
        !received.is_empty()
    }
}

#[test]
fn private_addresses_get_nothing_and_their_neighbours_everything() {
    let mut leaves = filtered_nic("");
    let private = "169.254.169.254 169.254.0.0 169.254.255.255 169.254.170.2 127.0.0.53 0.0.0.0
        100.100.100.200 168.63.129.16 192.0.0.192 fe80::a9fe:a9fe febf::1 ::1 :: fd00:ec2::254
        fd00:ec2::23 fd20:ce::254 fd00:c1::a9fe:a9fe fd00:a9fe:a9fe::1 fd00:42::42
        ::ffff:169.254.169.254 ::169.254.169.254 64:ff9b::169.254.169.254 ::ffff:127.0.0.1";
    let public = "169.253.255.255 169.255.0.0 100.100.100.201 168.63.129.17 10.0.2.3 192.0.2.1
        255.255.255.255 fec0::1 2001:db8::1 fd00:ec3::254 ::ffff:192.0.2.1";
    for (addresses, is_allowed) in [(private, false), (public, true)] {
        for address in addresses.split_whitespace() {
            for (protocol, port) in [(TCP, 80), (UDP, 53), (ICMP, 0)] {
                assert_eq!(leaves(&frame(address, protocol, port)), is_allowed, "{address}");
            }
        }
    }
}

#[test]
fn no_form_of_a_frame_hides_its_address() {
    let mut leaves = filtered_nic("");
    for (form, at, bytes) in [
        ("broadcast", 0..6, &[0xff; 6][..]),
        ("a VLAN", 12..12, &[0x81, 0, 0, 1]),
        ("two VLANs", 12..12, &[0x88, 0xa8, 0, 1, 0x81, 0, 0, 2]),
        ("another version", 14..15, &[0x65]),
        ("options", 14..15, &[0x47]),
        ("a fragment", 20..22, &[0x20, 1]),
        ("padding", 54..54, &[0; 9000]),
    ] {
        for (address, is_allowed) in [("169.254.169.254", false), ("192.0.2.1", true)] {
            let frame = spliced(frame(address, TCP, 80), at.clone(), bytes);
            assert_eq!(leaves(&frame), is_allowed, "{form}");
        }
    }
    // An overlong frame is dropped. The socket might split it, and passt would take the rest for a
    // new frame.
    let with_len = |len: usize| spliced(frame("192.0.2.1", UDP, 7), 54..54, &vec![0; len - 54]);
    assert_eq!([32_014, 33_000].map(|len| leaves(&with_len(len))), [true, false]);
}

#[test]
fn a_link_local_name_server_gets_dns_and_nothing_else() {
    let mut leaves = filtered_nic(
        "# nameserver 169.254.0.2\nnameserver\t169.254.169.254\nnameserver 127.0.0.53",
    );
    let server = |protocol, port| frame("169.254.169.254", protocol, port);
    assert!(leaves(&server(UDP, 53)) && leaves(&server(TCP, 53)));
    let mut behind_options = spliced(server(TCP, 80), 34..34, &[0, 0, 0, 53]);
    behind_options[14] = 0x46;
    for refused in [
        server(TCP, 80),
        server(ICMP, 53),
        behind_options,
        spliced(server(UDP, 53), 20..22, &[0x20, 0]),
        frame("169.254.0.2", UDP, 53),
        frame("127.0.0.53", UDP, 53),
    ] {
        assert!(!leaves(&refused), "{refused:?}");
    }
}
