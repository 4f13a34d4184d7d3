//! Arbitrary messages from either end of a vhost-user socket.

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
    /// A memory table with one region: its guest address, size, frontend address and offset, in
    /// pages.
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
    /// The file descriptor to attach: a memfd if true, and an eventfd if false.
    file: Option<bool>,
}

impl Message<'_> {
    fn bytes(&self, flags: u32) -> Vec<u8> {
        let words = match self.payload {
            Payload::Word(word) => vec![word],
            Payload::Pair(index, number) => vec![u64::from(index) | u64::from(number) << 32],
            Payload::Table(pages) => {
                [1].into_iter().chain(pages.map(|count| u64::from(count) << 12)).collect()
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

/// Sends the messages, and then discards whatever comes back.
fn send(mut socket: UnixStream, messages: &[Message], flags: u32) {
    let memory = memfd_create("guest", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&memory, MEMORY).unwrap();
    for message in messages.iter().take(64) {
        let bytes = message.bytes(flags);
        let event = event::new().unwrap();
        match message
            .file
            .map(|is_memfd| if is_memfd { memory.as_raw_fd() } else { event.as_raw_fd() })
        {
            Some(file) => drop(socket.send_with_fd(&bytes[..], file)),
            None => drop(socket.write_all(&bytes)),
        }
    }
    drop(socket.shutdown(Shutdown::Write));
    drop(io::copy(&mut socket, &mut io::sink()));
}

pub fn requests(input: &mut Unstructured) -> Result<()> {
    let messages: Vec<_> = input.arbitrary()?;
    let (frontend_end, backend_end) = UnixStream::pair().unwrap();
    let device = Arc::new(Vsock::new(3, Default::default()).unwrap());
    let backend = Backend { device, poll: Duration::ZERO, journal: None };
    let never = event::new().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| drop(backend.serve(backend_end, never.as_fd())));
        send(frontend_end, &messages, 0);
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
    let kind = input.choose(&kinds)?.clone();
    let messages: Vec<_> = input.arbitrary()?;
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
