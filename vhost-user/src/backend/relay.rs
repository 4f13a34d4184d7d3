//! Relays messages between the frontend's socket and a private socket to `vhost-user-backend`.
//!
//! The crate can't be given the frontend's socket directly, for these reasons:
//!
//! - `VhostUserDaemon` only accepts from a listener or connects to a path, so it can't serve a
//!   connected socket that was inherited with `--fd`.
//! - Both it and `vhost`'s `BackendReqHandler` disconnect a frontend that sends SET_VRING_ENABLE
//!   before SET_FEATURES, as QEMU's virtio-net does. The relay sends a SET_FEATURES first, and again
//!   after each RESET_DEVICE.
//! - `BackendReqHandler` reads a message's body with a single `recvmsg`, and fails if it is short.
//!   The relay forwards only whole messages.
//! - The crate keeps the dirty log to itself, so the relay answers SET_LOG_BASE.
//! - It cuts a packed ring's base to 16 bits, so the relay completes the reply to GET_VRING_BASE.
//! - It refuses to add or remove a memory region twice, which QEMU 7.2 does once for each queue pair. The
//!   relay answers the repeats.

use std::collections::HashSet;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};

use parking_lot::Mutex;
use ringlet_virtqueue::DirtyLog;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use vhost::vhost_user::message::{FrontendReq, MAX_ATTACHED_FD_ENTRIES, MAX_MSG_SIZE};

use super::session::Session;
use crate::protocol::PROTOCOL_FEATURES;

/// A header has the request code, the flags and the length of the body.
const HEADER_LEN: usize = 12;
const VERSION: u32 = 1;
const REPLY: u32 = 1 << 2;
const NEED_REPLY: u8 = 1 << 3;
const CONTROL_SPACE: usize = rustix::cmsg_space!(ScmRights(MAX_ATTACHED_FD_ENTRIES));

/// Returns a listener at an autobound abstract address, and a stream that is its only pending
/// connection.
pub(super) fn private_connection() -> io::Result<(UnixListener, UnixStream)> {
    let socket = |flags| net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None);
    let listener = socket(SocketFlags::CLOEXEC)?;
    net::bind(&listener, &SocketAddrUnix::new_unnamed())?;
    // A backlog of 0 holds one connection. If another process connects first, our connect fails, so
    // the crate never serves that process.
    net::listen(&listener, 0)?;
    let stream = UnixStream::from(socket(SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?);
    net::connect(&stream, &net::getsockname(&listener)?)?;
    stream.set_nonblocking(false)?;
    Ok((listener.into(), stream))
}

#[derive(Default)]
struct Message {
    bytes: Vec<u8>,
    fds: Vec<OwnedFd>,
}

impl Message {
    fn new(request: FrontendReq, flags: u32, body: u64) -> Self {
        let header = [request as u32, VERSION | flags, size_of::<u64>() as u32];
        let bytes = [header.map(u32::to_le_bytes).as_flattened(), &body.to_le_bytes()].concat();
        Self { bytes, fds: Vec::new() }
    }

    fn is(&self, request: FrontendReq) -> bool {
        self.bytes.starts_with(&(request as u32).to_le_bytes())
    }

    fn needs_reply(&self) -> bool {
        self.bytes[4] & NEED_REPLY != 0
    }

    /// The guest address, the size and the frontend's address in an ADD_MEM_REG or a REM_MEM_REG.
    fn memory_region(&self) -> Option<[u8; 24]> {
        // The body begins with padding.
        self.bytes.get(HEADER_LEN + 8..)?.first_chunk().copied()
    }

    /// Maps the log of a SET_LOG_BASE.
    fn into_dirty_log(mut self) -> io::Result<DirtyLog> {
        match (self.bytes[HEADER_LEN..].as_chunks(), self.fds.pop()) {
            ((&[size, offset], []), Some(fd)) => {
                DirtyLog::map(fd.into(), u64::from_le_bytes(offset), u64::from_le_bytes(size))
            }
            _ => Err(io::Error::other("its dirty log is not in shared memory")),
        }
    }

    /// Gives the reply to GET_VRING_BASE its used index. That equals the available index, since a
    /// virtqueue stops with no request in flight.
    fn add_used_index(&mut self) {
        if let [_, _, _, _, low, high, used @ ..] = &mut self.bytes[HEADER_LEN..]
            && let Some(used) = used.first_chunk_mut()
        {
            *used = [*low, *high];
        }
    }

    fn missing_len(&self) -> usize {
        let body = self.bytes.get(HEADER_LEN - 4..).and_then(|rest| rest.first_chunk());
        HEADER_LEN + body.map_or(0, |&len| u32::from_le_bytes(len) as usize) - self.bytes.len()
    }

    /// Reads no further than the message's end. Returns false at the end of the stream.
    fn read_more(&mut self, socket: &UnixStream) -> io::Result<bool> {
        let mut buffer = [0; MAX_MSG_SIZE];
        let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
        let too_long = || io::Error::other("it does not speak vhost-user");
        let wanted = buffer.get_mut(..self.missing_len()).ok_or_else(too_long)?;
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC;
        let len = match net::recvmsg(socket, &mut [IoSliceMut::new(wanted)], &mut control, flags) {
            Err(Errno::CONNRESET) => 0,
            received => received?.bytes,
        };
        self.bytes.extend(&buffer[..len]);
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(fds) = message {
                self.fds.extend(fds);
            }
        }
        if self.fds.len() > MAX_ATTACHED_FD_ENTRIES { Err(too_long()) } else { Ok(len > 0) }
    }

    /// Returns false if the other end has closed.
    fn send(self, socket: &UnixStream, flags: SendFlags) -> io::Result<bool> {
        let fds: Vec<_> = self.fds.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&fds));
        let bytes = [IoSlice::new(&self.bytes)];
        let flags = flags | SendFlags::NOSIGNAL;
        // A Unix socket sends a message this small either whole or not at all.
        match retry_on_intr(|| net::sendmsg(socket, &bytes, &mut control, flags)) {
            Err(Errno::PIPE) => Ok(false),
            sent => Ok(sent? > 0),
        }
    }
}

/// The memory regions that the frontend has added one by one.
#[derive(Default)]
struct AddedRegions {
    regions: HashSet<[u8; 24]>,
    /// Whether the frontend has also sent a whole table, whose regions it may remove.
    has_table: bool,
}

impl AddedRegions {
    /// Notes a request, and returns its code if it only repeats a change.
    fn find_repeat(&mut self, message: &Message) -> Option<FrontendReq> {
        let (add, remove) = (FrontendReq::ADD_MEM_REG, FrontendReq::REM_MEM_REG);
        if message.is(add) {
            (!self.regions.insert(message.memory_region()?)).then_some(add)
        } else if message.is(remove) {
            (!self.regions.remove(&message.memory_region()?) && !self.has_table).then_some(remove)
        } else {
            if message.is(FrontendReq::SET_MEM_TABLE) {
                *self = Self { regions: HashSet::new(), has_table: true };
            }
            None
        }
    }
}

/// Relays until either side closes or `stop` becomes readable.
pub(super) fn run(
    frontend: &UnixStream,
    inner: UnixStream,
    stop: BorrowedFd,
    session: &Mutex<Session>,
) -> io::Result<()> {
    let allow_enabling = || {
        Message::new(FrontendReq::SET_FEATURES, 0, PROTOCOL_FEATURES)
            .send(&inner, SendFlags::empty())
    };
    allow_enabling()?;

    // Replies are sent without blocking, so a frontend that doesn't read them is disconnected and
    // can't delay a stop.
    let directions =
        [(&inner, frontend, SendFlags::DONTWAIT), (frontend, &inner, SendFlags::empty())];
    let mut messages = [Message::default(), Message::default()];
    let mut added = AddedRegions::default();
    loop {
        let mut events = [inner.as_fd(), frontend.as_fd(), stop]
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        retry_on_intr(|| poll(&mut events, None))?;
        let [has_reply, _, stopped] = events.map(|event| !event.revents().is_empty());
        if stopped {
            return Ok(());
        }
        // Forward replies first. Otherwise the crate could block sending a reply while this thread
        // blocks sending it a request.
        let index = usize::from(!has_reply);
        let (from, to, flags) = directions[index];
        let message = &mut messages[index];
        if !message.read_more(from)? {
            return Ok(());
        }
        if message.missing_len() > 0 {
            continue;
        }
        let mut message = std::mem::take(message);
        if has_reply && message.is(FrontendReq::GET_VRING_BASE) && session.lock().is_packed() {
            message.add_used_index();
        }
        let is_open = if !has_reply && message.is(FrontendReq::SET_LOG_BASE) {
            session.lock().set_dirty_log(message.into_dirty_log()?);
            Message::new(FrontendReq::SET_LOG_BASE, REPLY, 0).send(frontend, SendFlags::DONTWAIT)?
        } else if !has_reply && message.is(FrontendReq::RESET_DEVICE) {
            message.send(to, flags)? && allow_enabling()?
        } else if !has_reply && let Some(request) = added.find_repeat(&message) {
            !message.needs_reply()
                || Message::new(request, REPLY, 0).send(frontend, SendFlags::DONTWAIT)?
        } else {
            message.send(to, flags)?
        };
        if !is_open {
            return Ok(());
        }
    }
}
