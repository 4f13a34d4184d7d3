//! Sound rings with any requests in them, and any saved state.

use std::fs::File;
use std::io::Write;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use arbitrary::{Arbitrary, Result, Unstructured};
use ringlet_devices::image::{Image, ImageOptions};
use ringlet_devices::net::{EgressFilter, Net, Nic, Stream, Wire};
use ringlet_devices::vsock::packet::{HOST_CID, Header};
use ringlet_devices::{GuestDevice, balloon, block, console, pmem, rng, vsock};
use ringlet_state::device::DeviceState;
use ringlet_state::{decode, encode};
use ringlet_test_driver::Driver;
use ringlet_virtqueue::{Layout, features};
use serde_bytes::ByteBuf;
use zerocopy::IntoBytes;

#[derive(Arbitrary)]
enum Step<'a> {
    /// The bytes are cut in two, and the writable part too.
    Request {
        queue: u8,
        bytes: &'a [u8],
        cut: u8,
        writable: Option<(u8, u16)>,
    },
    /// The device does all that it has been asked.
    Settle,
    /// Something happens on the host's side.
    Host(&'a [u8]),
    Restore(Vec<(u16, u8)>),
}

/// Changes some bytes of what each worker has saved.
pub fn damage(state: DeviceState, changes: &[(u16, u8)]) -> DeviceState {
    let mut parts: Vec<ByteBuf> = decode(&state.contents).unwrap();
    for part in parts.iter_mut().filter(|it| !it.is_empty()) {
        let len = part.len();
        changes.iter().for_each(|&(at, byte)| part[usize::from(at) % len] = byte);
    }
    DeviceState { contents: encode(&parts), ..state }
}

/// `shape` makes a queue's bytes more likely to be taken seriously.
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
                let writable: Vec<_> =
                    writable.iter().flat_map(|it| [it.0.into(), it.1.into()]).collect();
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

/// Also has the driver check each completion.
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

fn as_it_is(_queue: usize, bytes: &[u8]) -> Vec<u8> {
    bytes.into()
}

pub fn rng(input: &mut Unstructured) -> Result<()> {
    drive_and_check(&rng::Rng::open("/dev/zero".as_ref()).unwrap(), input, as_it_is, |_| {})
}

pub fn pmem(input: &mut Unstructured) -> Result<()> {
    drive_and_check(&pmem::Pmem::new(1 << 40..2 << 40, || Ok(())), input, as_it_is, |_| {})
}

/// The host's end of a stream, which never blocks, and the device's.
fn stream() -> (UnixStream, UnixStream) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    ours.set_nonblocking(true).unwrap();
    (ours, theirs)
}

pub fn console(input: &mut Unstructured) -> Result<()> {
    let (mut ours, theirs) = stream();
    let output = File::options().write(true).open("/dev/null").unwrap();
    let device = console::Console::new(
        Some(Arc::new(std::os::fd::OwnedFd::from(theirs).into())),
        Some(output.into()),
    );
    drive_and_check(&device, input, as_it_is, |bytes| drop(ours.write(bytes)))
}

pub fn block(input: &mut Unstructured) -> Result<()> {
    const SIZE: u64 = (1 << 16) - 7;
    let (directory, read_only) = (crate::scratch(), input.arbitrary()?);
    let path = directory.path().join("image");
    File::create(&path).unwrap().set_len(SIZE).unwrap();
    let image = Image::open(&path, ImageOptions { read_only, ..Default::default() });
    drive_and_check(
        &block::Block::new(image.unwrap(), Default::default()).unwrap(),
        input,
        as_it_is,
        |_| {},
    )?;
    assert!((SIZE..=SIZE.next_multiple_of(512)).contains(&path.metadata().unwrap().len()));
    Ok(())
}

/// It may give away the pages of its own rings, so nothing in those can be checked.
pub fn balloon(input: &mut Unstructured) -> Result<()> {
    let options =
        balloon::Options { deflate_on_oom: true, free_page_reporting: true, ..Default::default() };
    let device = balloon::Balloon::new(options).unwrap();
    // Whole numbers of pages that lie beyond the rings, or any bytes as statistics.
    let shape = |queue, bytes: &[u8]| {
        let mark = |(index, &byte)| if queue < 2 && index % 4 == 1 { byte | 2 } else { byte };
        bytes.iter().enumerate().map(mark).collect()
    };
    drive(&device, input, shape, |_| _ = device.statistics(Duration::ZERO)).map(drop)
}

pub fn net(input: &mut Unstructured) -> Result<()> {
    let ((mut ours, theirs), mtu) = (stream(), input.arbitrary::<bool>()?.then_some(100));
    let data_path: Box<dyn GuestDevice> = match input.arbitrary()? {
        true => Box::new(Net::new(vec![Stream::new(theirs.into()).unwrap()], mtu)),
        false => Box::new(Net::new(Wire::pair().unwrap().into(), mtu)),
    };
    let card = Nic { data_path, mac: [2; 6], mtu, withheld: 0 };
    drive_and_check(&card, input, as_it_is, |bytes| drop(ours.write(bytes)))
}

pub fn vsock(input: &mut Unstructured) -> Result<()> {
    let directory = crate::scratch();
    let path = |name| directory.path().join(name);
    let _listeners =
        ["socket_0", "socket_1.framed"].map(|name| UnixListener::bind(path(name)).unwrap());
    let options = vsock::Options { socket: Some(path("socket")), ..Default::default() };
    let device = vsock::Vsock::new(3, options).unwrap();
    // Ten bytes choose among a few sockets.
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
        clients.extend(bytes.first().is_some_and(|it| it % 2 == 0).then_some(client));
    })
}

/// Whatever else a frame holds, only DNS leaves for the metadata address.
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
