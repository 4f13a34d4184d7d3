//! Any messages from either end of a vhost-user socket.

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use arbitrary::{Arbitrary, Result, Unstructured};
use ringlet_devices::GuestDevice;
use ringlet_devices::vsock::Vsock;
use ringlet_sys::event;
use ringlet_vhost_user::backend::Backend;
use ringlet_vhost_user::frontend::{Kind, Remote};
use ringlet_virtqueue::Layout;
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use vmm_sys_util::sock_ctrl_msg::ScmSocket;
use zerocopy::IntoBytes;

const MEMORY: u64 = 1 << 16;
const REPLY: u32 = 4;

#[derive(Arbitrary)]
enum Payload<'a> {
    Nothing,
    Word(u64),
    Pair(u8, u16),
    /// The guest's address, the size, the front end's address and the offset, in pages.
    Table([u8; 4]),
    /// A queue, and its three areas.
    Addresses(u8, [u16; 3]),
    Bytes(&'a [u8]),
}

#[derive(Arbitrary)]
struct Message<'a> {
    request: u8,
    wants_reply: bool,
    payload: Payload<'a>,
    /// Memory, or an eventfd.
    file: Option<bool>,
}

impl Message<'_> {
    fn bytes(&self, flags: u32) -> Vec<u8> {
        let words = match self.payload {
            Payload::Word(word) => vec![word],
            Payload::Pair(index, number) => vec![u64::from(index) | u64::from(number) << 32],
            Payload::Table(pages) => {
                [1].into_iter().chain(pages.map(|it| u64::from(it) << 12)).collect()
            }
            Payload::Addresses(index, areas) => {
                [index.into()].into_iter().chain(areas.map(u64::from)).chain([0]).collect()
            }
            Payload::Nothing | Payload::Bytes(_) => Vec::new(),
        };
        let body = if let Payload::Bytes(bytes) = self.payload { bytes } else { words.as_bytes() };
        let header =
            [self.request.into(), 1 | flags | u32::from(self.wants_reply) << 3, body.len() as u32];
        [header.as_bytes(), body].concat()
    }
}

/// Says it all, and then ignores whatever comes back.
fn send(mut socket: UnixStream, messages: &[Message], flags: u32) {
    let memory = memfd_create("guest", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&memory, MEMORY).unwrap();
    for message in messages.iter().take(64) {
        let (bytes, event) = (message.bytes(flags), event::new().unwrap());
        match message.file.map(|it| if it { memory.as_raw_fd() } else { event.as_raw_fd() }) {
            Some(file) => drop(socket.send_with_fd(&bytes[..], file)),
            None => drop(socket.write_all(&bytes)),
        }
    }
    drop(socket.shutdown(Shutdown::Write));
    drop(io::copy(&mut socket, &mut io::sink()));
}

pub fn requests(input: &mut Unstructured) -> Result<()> {
    let (messages, (ours, theirs)) = (input.arbitrary::<Vec<_>>()?, UnixStream::pair().unwrap());
    let device = Arc::new(Vsock::new(3, Default::default()).unwrap());
    let (backend, never) =
        (Backend { device, poll: Duration::ZERO, journal: None }, event::new().unwrap());
    thread::scope(|scope| {
        scope.spawn(|| drop(backend.serve(theirs, never.as_fd())));
        send(ours, &messages, 0);
    });
    Ok(())
}

pub fn replies(input: &mut Unstructured) -> Result<()> {
    let kinds = [
        Kind::Block { queues: 2 },
        Kind::Net { pairs: 2 },
        Kind::Fs { tag: "tag".into(), queues: 1 },
        Kind::Vsock,
    ];
    let (kind, messages) = (input.choose(&kinds)?.clone(), input.arbitrary::<Vec<_>>()?);
    let directory = crate::scratch();
    let path = directory.path().join("socket");
    let listener = UnixListener::bind(&path).unwrap();
    thread::scope(|scope| {
        scope.spawn(move || {
            let (socket, _) = listener.accept().unwrap();
            drop(listener);
            send(socket, &messages, REPLY);
        });
        drop(Remote::connect(&path, kind, drop).map(|remote| remote.describe(Layout::Packed)));
    });
    Ok(())
}
