//! Arbitrary requests in well-formed rings, and corrupted saved state.

use std::fs::File;
use std::io::Write;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use arbitrary::{Arbitrary, Result, Unstructured};
use ringlet_devices::image::{Image, ImageOptions};
use ringlet_devices::net::{EgressFilter, Net, Nic, Stream, Wire};
use ringlet_devices::vsock::packet::{HOST_CID, Header};
use ringlet_devices::{GuestDevice, balloon, block, console, mem, pmem, rng, vsock};
use ringlet_state::device::DeviceState;
use ringlet_state::{decode, encode};
use ringlet_test_driver::Driver;
use ringlet_virtqueue::{Layout, features};
use serde_bytes::ByteBuf;
use zerocopy::IntoBytes;

#[derive(Arbitrary)]
enum Step<'a> {
    /// The readable and the writable part each take two descriptors.
    Request {
        queue: u8,
        bytes: &'a [u8],
        cut: u8,
        writable: Option<(u8, u16)>,
    },
    /// Waits until the device has finished its requests.
    Settle,
    /// Something happens on the host's side.
    Host(&'a [u8]),
    Restore(Vec<(u16, u8)>),
}

/// Overwrites some bytes of each worker's saved state.
pub fn damage(state: DeviceState, changes: &[(u16, u8)]) -> DeviceState {
    let mut parts: Vec<ByteBuf> = decode(&state.contents).unwrap();
    for part in parts.iter_mut().filter(|part| !part.is_empty()) {
        let len = part.len();
        for &(at, byte) in changes {
            part[usize::from(at) % len] = byte;
        }
    }
    DeviceState { contents: encode(&parts), ..state }
}

/// Runs the steps in `input`. `shape` adjusts a request's bytes for its queue, so that they are
/// more likely to pass the device's first checks. `host` handles [`Step::Host`].
fn drive(
    device: &dyn GuestDevice,
    input: &mut Unstructured,
    shape: fn(usize, &[u8]) -> Vec<u8>,
    mut host: impl FnMut(&[u8]),
) -> Result<Driver> {
    let offer = device.describe(Layout::Packed);
    let mut driver = Driver::with_features(
        device,
        offer.features & !input.arbitrary::<u64>()? | features::VERSION_1,
    );
    let mut room = offer.queue_sizes;
    for step in input.arbitrary_iter()?.take(64) {
        match step? {
            Step::Request { queue, bytes, cut, writable } => {
                let queue = usize::from(queue) % room.len();
                let bytes = shape(queue, bytes);
                let readable = <[_; 2]>::from(bytes.split_at(bytes.len().min(cut.into())));
                let writable: Vec<_> = writable
                    .iter()
                    .flat_map(|&(first, second)| [first.into(), second.into()])
                    .collect();
                let readable =
                    &readable[..if bytes.is_empty() && !writable.is_empty() { 0 } else { 2 }];
                if let Some(left) = room[queue].checked_sub(4) {
                    room[queue] = left;
                    driver.submit(queue, readable, &writable);
                }
            }
            Step::Settle => drop(driver.save()),
            Step::Host(bytes) => host(bytes),
            Step::Restore(changes) => {
                let state = damage(driver.take_device(), &changes);
                if driver.restore(device, state).is_err() {
                    break;
                }
            }
        }
    }
    Ok(driver)
}

/// Like [`drive`], and then has the driver check each completion.
fn drive_and_check(
    device: &dyn GuestDevice,
    input: &mut Unstructured,
    shape: fn(usize, &[u8]) -> Vec<u8>,
    host: impl FnMut(&[u8]),
) -> Result<()> {
    let mut driver = drive(device, input, shape, host)?;
    driver.stop();
    for queue in 0..device.describe(Layout::Packed).queue_sizes.len() {
        while driver.wait_within(queue, Duration::ZERO).is_some() {}
    }
    Ok(())
}

fn unchanged(_queue: usize, bytes: &[u8]) -> Vec<u8> {
    bytes.into()
}

pub fn rng(input: &mut Unstructured) -> Result<()> {
    drive_and_check(&rng::Rng::open("/dev/zero".as_ref()).unwrap(), input, unchanged, |_| {})
}

pub fn pmem(input: &mut Unstructured) -> Result<()> {
    drive_and_check(&pmem::Pmem::new(1 << 40..2 << 40, || Ok(())), input, unchanged, |_| {})
}

/// Returns the host's end of a socket pair, which never blocks, and the device's end.
fn stream() -> (UnixStream, UnixStream) {
    let (host_end, device_end) = UnixStream::pair().unwrap();
    host_end.set_nonblocking(true).unwrap();
    (host_end, device_end)
}

pub fn console(input: &mut Unstructured) -> Result<()> {
    let (mut host_end, device_end) = stream();
    let output = File::options().write(true).open("/dev/null").unwrap();
    let device = console::Console::new(
        Some(Arc::new(std::os::fd::OwnedFd::from(device_end).into())),
        Some(output.into()),
    );
    drive_and_check(&device, input, unchanged, |bytes| drop(host_end.write(bytes)))
}

pub fn block(input: &mut Unstructured) -> Result<()> {
    const SIZE: u64 = (1 << 16) - 7;
    let directory = crate::scratch();
    let read_only = input.arbitrary()?;
    let path = directory.path().join("image");
    File::create(&path).unwrap().set_len(SIZE).unwrap();
    let image = Image::open(&path, ImageOptions { read_only, ..Default::default() });
    drive_and_check(
        &block::Block::new(image.unwrap(), Default::default()).unwrap(),
        input,
        unchanged,
        |_| {},
    )?;
    assert!((SIZE..=SIZE.next_multiple_of(512)).contains(&path.metadata().unwrap().len()));
    Ok(())
}

/// A small valid image, with some bytes overwritten. The header is in cluster 0, the refcount table in
/// 1, its block in 2, the L1 table in 3, an L2 table in 4, and data in 5.
fn damaged_qcow2(changes: &[(u16, u8)]) -> Vec<u8> {
    const CLUSTER: u64 = 512;
    const EXCLUSIVE: u64 = 1 << 63;
    let mut image = vec![0; 6 * CLUSTER as usize];
    for (offset, value) in [
        (0, u64::from_be_bytes(*b"QFI\xfb\0\0\0\x03")),
        (16, CLUSTER.ilog2().into()),
        (24, 1 << 16),
        (32, 2),
        (40, 3 * CLUSTER),
        (48, CLUSTER),
        (56, 1 << 32),
        (96, 4 << 32 | 104),
        (CLUSTER, 2 * CLUSTER),
        (2 * CLUSTER, 0x0001_0001_0001_0001),
        (2 * CLUSTER + 8, 0x0001_0001_0000_0000),
        (3 * CLUSTER, EXCLUSIVE | (4 * CLUSTER)),
        (4 * CLUSTER, EXCLUSIVE | (5 * CLUSTER)),
    ] {
        image[offset as usize..][..8].copy_from_slice(&value.to_be_bytes());
    }
    for &(at, byte) in changes {
        // Only the start of each cluster matters.
        let [cluster, within] = at.to_be_bytes().map(usize::from);
        image[cluster % 6 * CLUSTER as usize + within % 128] = byte;
    }
    image
}

pub fn qcow2(input: &mut Unstructured) -> Result<()> {
    let directory = crate::scratch();
    let path = directory.path().join("image");
    let changes: Vec<_> = input.arbitrary_iter()?.take(6).collect::<Result<_>>()?;
    std::fs::write(&path, damaged_qcow2(&changes)).unwrap();
    let image = Image::open(&path, ImageOptions { raw: true, ..Default::default() }).unwrap();
    let format = block::DiskFormat::qcow2(&path, false);
    let device = match block::Block::new(image, block::Options { format, ..Default::default() }) {
        Ok(device) => device,
        Err(error) if changes.is_empty() => panic!("{error}"),
        Err(_) => return Ok(()),
    };
    // Make a read, a write, a flush, a discard or a zeroing near the disk's start.
    let shape = |_, bytes: &[u8]| match *bytes {
        [kind, sector, count, ..] => {
            let kind = [0, 1, 4, 11, 13][usize::from(kind) % 5];
            let header = ringlet_test_driver::block::header(kind, sector.into());
            let range = u128::from(sector) | u128::from(count) << 64;
            match kind {
                1 => [&header[..], &vec![count; 512 * usize::from(count % 4)]].concat(),
                11 | 13 => [header, range.to_le_bytes()].concat(),
                _ => header.into(),
            }
        }
        _ => bytes.into(),
    };
    drive_and_check(&device, input, shape, |_| {})
}

/// The region lies outside the driver's memory, so that no request can release the rings.
pub fn mem(input: &mut Unstructured) -> Result<()> {
    const START: u64 = 1 << 32;
    let device = mem::Mem::new(START..2 * START);
    // Make a request for a few blocks near the region's start.
    let shape = |_, bytes: &[u8]| match *bytes {
        [kind, block, count] => {
            let address = START + u64::from(block) * mem::BLOCK_SIZE;
            [kind.into(), address, count.into()].map(u64::to_le_bytes).concat()
        }
        _ => bytes.into(),
    };
    let resize =
        |bytes: &[u8]| device.request(bytes.len() as u64 * mem::BLOCK_SIZE, START + (1 << 28));
    drive_and_check(&device, input, shape, resize)
}

/// The balloon may release the pages that hold its own rings, so completions can't be checked.
pub fn balloon(input: &mut Unstructured) -> Result<()> {
    let options =
        balloon::Options { deflate_on_oom: true, free_page_reporting: true, ..Default::default() };
    let device = balloon::Balloon::new(options).unwrap();
    // Keep the page numbers of inflate and deflate requests beyond the rings. Statistics may be any
    // bytes.
    let shape = |queue, bytes: &[u8]| {
        let mark = |(index, &byte)| if queue < 2 && index % 4 == 1 { byte | 2 } else { byte };
        bytes.iter().enumerate().map(mark).collect()
    };
    drive(&device, input, shape, |_| _ = device.statistics(Duration::ZERO)).map(drop)
}

pub fn net(input: &mut Unstructured) -> Result<()> {
    let (mut host_end, device_end) = stream();
    let mtu = input.arbitrary::<bool>()?.then_some(100);
    let data_path: Box<dyn GuestDevice> = match input.arbitrary()? {
        true => Box::new(Net::new(vec![Stream::new(device_end.into()).unwrap()], mtu)),
        false => Box::new(Net::new(Wire::pair().unwrap().into(), mtu)),
    };
    let nic = Nic {
        data_path,
        mac: [2; 6],
        mtu,
        withheld: 0,
        queue_size: 256,
        announcement: Some(Default::default()),
    };
    drive_and_check(&nic, input, unchanged, |bytes| drop(host_end.write(bytes)))
}

pub fn vsock(input: &mut Unstructured) -> Result<()> {
    let directory = crate::scratch();
    let path = |name| directory.path().join(name);
    let _listeners =
        ["socket_0", "socket_1.framed"].map(|name| UnixListener::bind(path(name)).unwrap());
    let options = vsock::Options { socket: Some(path("socket")), ..Default::default() };
    let device = vsock::Vsock::new(3, options).unwrap();
    // Make a valid header from the first ten bytes, for one of a few connections.
    let shape = |queue, bytes: &[u8]| match bytes.split_first_chunk() {
        Some((&[guest, host, kind, op, flags, alloc, count, shift, extra, _], data))
            if queue == 1 =>
        {
            let header = Header {
                src_cid: 3,
                dst_cid: HOST_CID,
                src_port: u32::from(guest % 4),
                dst_port: u32::from(host % 4) | u32::from(host >> 7) << 30,
                len: data.len() as u32 + u32::from(extra == 0xff),
                socket_type: kind.into(),
                op: op.into(),
                flags: flags.into(),
                buf_alloc: u32::from(alloc).rotate_left(shift.into()),
                fwd_cnt: u32::from(count).rotate_left((shift >> 5).into()),
            };
            [header.as_bytes(), data].concat()
        }
        _ => bytes.into(),
    };
    let mut clients = Vec::new();
    drive_and_check(&device, input, shape, |bytes| {
        let mut client = UnixStream::connect(path("socket")).unwrap();
        let greeting = ["", "CONNECT 0\n", "CONNECT 1 FRAMED\n"][bytes.len() % 3];
        drop(client.write(&[greeting.as_bytes(), bytes].concat()));
        if bytes.first().is_some_and(|byte| byte % 2 == 0) {
            clients.push(client);
        }
    })
}

/// Whatever else a frame holds, the filter lets only DNS through to the metadata address.
pub fn egress(input: &mut Unstructured) -> Result<()> {
    let filter = EgressFilter::for_host(&format!(
        "nameserver 169.254.169.254\n{}",
        input.arbitrary::<&str>()?
    ));
    let mut frame = crate::rest(input)?.to_vec();
    filter.allows(&frame);
    frame.resize(frame.len().max(34), 0);
    frame[12..14].copy_from_slice(&[8, 0]);
    frame[30..34].copy_from_slice(&[169, 254, 169, 254]);
    let port = 14 + 4 * usize::from(frame[14] & 0xf) + 2;
    assert!(!filter.allows(&frame) || frame[port..port + 2] == [0, 53]);
    Ok(())
}
