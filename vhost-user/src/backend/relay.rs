//! Carries messages between a front end and `vhost-user-backend`.
//!
//! The crate serves only connections that it accepts itself, which rules out an inherited one. It
//! also drops a front end that enables a ring before it sets features, as QEMU's network card does.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use vhost::vhost_user::message::{FrontendReq, MAX_ATTACHED_FD_ENTRIES, MAX_MSG_SIZE};

use crate::PROTOCOL_FEATURES;

/// The request, the flags and the length of the body.
const HEADER: usize = 12;
const VERSION: u32 = 1;
const CONTROL_SPACE: usize = rustix::cmsg_space!(ScmRights(MAX_ATTACHED_FD_ENTRIES));

/// A listener whose one waiting connection is with the stream.
pub(super) fn private_connection() -> io::Result<(UnixListener, UnixStream)> {
    let socket = |flags| net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None);
    let listener = socket(SocketFlags::CLOEXEC)?;
    net::bind(&listener, &SocketAddrUnix::new_unnamed())?;
    // There is room for one, so if a stranger came first, the connect fails.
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
    fn missing(&self) -> usize {
        let body = self.bytes.get(HEADER - 4..).and_then(|it| it.first_chunk());
        HEADER + body.map_or(0, |&len| u32::from_le_bytes(len) as usize) - self.bytes.len()
    }

    /// Reads no further than the message's end. Returns false at the end of the stream.
    fn read_more(&mut self, socket: &UnixStream) -> io::Result<bool> {
        let (mut buffer, mut space) = ([0; MAX_MSG_SIZE], [MaybeUninit::uninit(); CONTROL_SPACE]);
        let too_long = || io::Error::other("it does not speak vhost-user");
        let room = buffer.get_mut(..self.missing()).ok_or_else(too_long)?;
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC;
        let len = match net::recvmsg(socket, &mut [IoSliceMut::new(room)], &mut control, flags) {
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
        let (bytes, flags) = ([IoSlice::new(&self.bytes)], flags | SendFlags::NOSIGNAL);
        // A Unix socket takes a message this small whole or not at all.
        match retry_on_intr(|| net::sendmsg(socket, &bytes, &mut control, flags)) {
            Err(Errno::PIPE) => Ok(false),
            sent => Ok(sent? > 0),
        }
    }
}

/// Relays until either side closes or `stop` becomes readable.
pub(super) fn run(frontend: &UnixStream, inner: UnixStream, stop: BorrowedFd) -> io::Result<()> {
    let header = [FrontendReq::SET_FEATURES as u32, VERSION, 8].map(u32::to_le_bytes);
    let bytes = [header.as_flattened(), &PROTOCOL_FEATURES.to_le_bytes()].concat();
    Message { bytes, fds: Vec::new() }.send(&inner, SendFlags::empty())?;

    // A front end that leaves its replies unread gets an error, and can't hold up a stop.
    let directions =
        [(&inner, frontend, SendFlags::DONTWAIT), (frontend, &inner, SendFlags::empty())];
    let mut messages = [Message::default(), Message::default()];
    loop {
        let mut events = [inner.as_fd(), frontend.as_fd(), stop]
            .map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN));
        retry_on_intr(|| poll(&mut events, None))?;
        let [has_reply, _, stopped] = events.map(|it| !it.revents().is_empty());
        if stopped {
            return Ok(());
        }
        // Replies go first, so that the crate never waits for us while we wait for it.
        let index = usize::from(!has_reply);
        let ((from, to, flags), message) = (directions[index], &mut messages[index]);
        if !message.read_more(from)?
            || message.missing() == 0 && !std::mem::take(message).send(to, flags)?
        {
            return Ok(());
        }
    }
}
