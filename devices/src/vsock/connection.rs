//! One stream between a guest's socket and a Unix socket: handshake, credit and closing.

use std::collections::VecDeque;
use std::io;
use std::net::Shutdown;
use std::num::Wrapping;
use std::os::unix::net::UnixStream;
use std::time::Instant;

use ringlet_virtqueue::{Readable, Writable};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::packet::*;

/// The most that a guest may send ahead of the host's reader.
const BUFFER_SIZE: u32 = 256 << 10;
/// Room for `CONNECT 4294967295\r\n`, with some to spare.
const MAX_GREETING: usize = 32;

/// What names a connection.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Ports {
    pub(super) host: u32,
    pub(super) guest: u32,
}

#[derive(PartialEq)]
enum State {
    /// A host client has sent this much of its `CONNECT` line.
    Greeting(Vec<u8>),
    /// The guest has yet to answer our request.
    Requested,
    Open,
    /// The guest's side is gone. The host may have a backlog left to read.
    Closed,
}

pub(super) struct Connection {
    stream: UnixStream,
    state: State,
    pub(super) ports: Ports,
    /// Whether the muxer's list of connections with packets for the guest has this one.
    pub(super) scheduled: bool,
    /// An operation to send before anything else.
    owed: Option<u16>,

    // From the host to the guest.
    readable: bool,
    sent: Wrapping<u32>,
    guest_consumed: Wrapping<u32>,
    guest_buffer_size: u32,

    // From the guest to the host.
    backlog: VecDeque<u8>,
    forwarded: Wrapping<u32>,
    forwarded_as_told: Wrapping<u32>,
    credit_requested: bool,

    // Shutdown flags: the guest's, the host's, and those of the host that the guest has been told.
    guest_shutdown: u32,
    host_shutdown: u32,
    host_shutdown_as_told: u32,
    hung_up: bool,
}

impl Connection {
    /// A host client, which is yet to say which port it wants.
    pub(super) fn from_host(stream: UnixStream) -> Self {
        Self {
            stream,
            state: State::Greeting(Vec::new()),
            ports: Ports::default(),
            scheduled: false,
            owed: None,
            readable: false,
            sent: Wrapping(0),
            guest_consumed: Wrapping(0),
            guest_buffer_size: 0,
            backlog: VecDeque::new(),
            forwarded: Wrapping(0),
            forwarded_as_told: Wrapping(0),
            credit_requested: false,
            guest_shutdown: 0,
            host_shutdown: 0,
            host_shutdown_as_told: 0,
            hung_up: false,
        }
    }

    /// A guest's `request`, which the host's listener has taken as `stream`.
    pub(super) fn from_guest(stream: UnixStream, request: &Header) -> Self {
        Self {
            state: State::Open,
            ports: Ports { host: request.dst_port, guest: request.src_port },
            owed: Some(OP_RESPONSE),
            guest_buffer_size: request.buf_alloc,
            ..Self::from_host(stream)
        }
    }

    pub(super) fn stream(&self) -> &UnixStream {
        &self.stream
    }

    /// Whether the guest has nothing more to do with this connection, so its ports are free.
    pub(super) fn is_closed(&self) -> bool {
        self.state == State::Closed && self.owed.is_none()
    }

    /// Whether the host has nothing more to read either.
    pub(super) fn is_finished(&self) -> bool {
        self.is_closed() && self.backlog.is_empty()
    }

    /// Reads on in a host client's `CONNECT` line, and returns the port once it is complete.
    pub(super) fn read_greeting(&mut self) -> Option<u32> {
        let State::Greeting(line) = &mut self.state else { return None };
        while line.len() < MAX_GREETING {
            // Peek first: what follows the line is the client's data.
            let mut peeked = [0; MAX_GREETING];
            let len = match recv(&self.stream, &mut peeked, RecvFlags::PEEK) {
                Err(Errno::AGAIN) => return None,
                Ok((0, _)) | Err(_) => break,
                Ok((len, _)) => len,
            };
            let newline = peeked[..len].iter().position(|&byte| byte == b'\n');
            let piece = &mut peeked[..newline.map_or(len, |at| at + 1)];
            if recv(&self.stream, &mut *piece, RecvFlags::empty()).is_err() {
                break;
            }
            line.extend_from_slice(piece);
            if newline.is_some() {
                match parse_greeting(line) {
                    Some(port) => return Some(port),
                    None => break,
                }
            }
        }
        self.state = State::Closed;
        None
    }

    /// Asks the guest for the connection that the greeting named.
    pub(super) fn request(&mut self, ports: Ports) {
        (self.ports, self.state, self.owed) = (ports, State::Requested, Some(OP_REQUEST));
    }

    pub(super) fn on_host_event(&mut self, events: EventFlags) {
        self.readable |= events.intersects(EventFlags::IN | EventFlags::HUP | EventFlags::ERR);
        self.hung_up |= events.contains(EventFlags::HUP);
        self.flush_backlog();
    }

    pub(super) fn on_guest_packet(&mut self, header: &Header, payload: Readable) {
        self.guest_buffer_size = header.buf_alloc;
        self.guest_consumed = Wrapping(header.fwd_cnt);
        match (&self.state, header.op) {
            (_, OP_RST) => self.close(None),
            (State::Requested, OP_RESPONSE) => {
                self.state = State::Open;
                self.backlog.extend(format!("OK {}\n", self.ports.host).as_bytes());
                // The reply travels with the guest's bytes, but earns it no credit.
                self.forwarded -= self.backlog.len() as u32;
                self.flush_backlog();
            }
            (State::Open, OP_RW) if self.may_accept(header, payload) => {
                self.forward(payload.limit(header.len as usize));
            }
            (State::Open, OP_SHUTDOWN) => self.on_guest_shutdown(header.flags),
            (State::Open, OP_CREDIT_REQUEST) => self.credit_requested = true,
            (State::Open, OP_CREDIT_UPDATE) => {}
            _ => self.close(Some(OP_RST)),
        }
    }

    fn close(&mut self, last_word: Option<u16>) {
        (self.state, self.owed) = (State::Closed, last_word);
        // A host that is stuck writing would never get to read the backlog.
        let _ = self.stream.shutdown(Shutdown::Read);
    }

    fn may_accept(&self, header: &Header, payload: Readable) -> bool {
        let len = header.len as usize;
        len <= payload.len()
            && self.backlog.len() + len <= BUFFER_SIZE as usize
            && self.guest_shutdown & SHUTDOWN_SEND == 0
    }

    fn on_guest_shutdown(&mut self, flags: u32) {
        self.guest_shutdown |= flags & SHUTDOWN_BOTH;
        if self.guest_shutdown & SHUTDOWN_RECEIVE != 0 {
            let _ = self.stream.shutdown(Shutdown::Read);
        }
        if self.guest_shutdown == SHUTDOWN_BOTH {
            self.close(Some(OP_RST));
        }
        self.flush_backlog();
    }

    /// Sends straight from guest memory, and keeps only what the socket has no room for.
    fn forward(&mut self, mut data: Readable) {
        if self.backlog.is_empty() && !data.is_empty() {
            let taken = match data.send_to(&self.stream) {
                Ok(len) => len,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
                Err(_) => return self.host_stopped_reading(),
            };
            self.forwarded += taken as u32;
            data = data.skip(taken);
        }
        let mut piece = [0; 4096];
        while !data.is_empty() {
            let len = data.copy_to(&mut piece);
            self.backlog.extend(&piece[..len]);
            data = data.skip(len);
        }
    }

    fn flush_backlog(&mut self) {
        while !self.backlog.is_empty() {
            match send(&self.stream, self.backlog.as_slices().0, SendFlags::NOSIGNAL) {
                Ok(len) => {
                    self.backlog.drain(..len);
                    self.forwarded += len as u32;
                }
                Err(Errno::AGAIN) => return,
                Err(_) => self.host_stopped_reading(),
            }
        }
        self.backlog.shrink_to_fit();
        if self.guest_shutdown & SHUTDOWN_SEND != 0 {
            let _ = self.stream.shutdown(Shutdown::Write);
        }
    }

    fn host_stopped_reading(&mut self) {
        self.backlog.clear();
        self.host_shutdown |= SHUTDOWN_RECEIVE;
    }

    /// Gives the host's reader until `deadline` to take the backlog.
    pub(super) fn linger(&mut self, deadline: Instant) {
        while !self.backlog.is_empty()
            && let Some(left) = deadline.checked_duration_since(Instant::now())
            && let Ok(left) = left.try_into()
        {
            let room = rustix::event::PollFd::new(&self.stream, rustix::event::PollFlags::OUT);
            let _ = rustix::event::poll(&mut [room], Some(&left));
            self.flush_backlog();
        }
    }

    /// How many bytes the guest has room for.
    fn credit(&self) -> usize {
        self.guest_buffer_size.saturating_sub((self.sent - self.guest_consumed).0) as usize
    }

    fn may_read(&self) -> bool {
        self.readable
            && self.host_shutdown & SHUTDOWN_SEND == 0
            && self.guest_shutdown & SHUTDOWN_RECEIVE == 0
            && self.credit() > 0
    }

    /// The guest needs news once half of its window looks used to it. Linux narrows the window to
    /// its own buffer size, whatever we advertise.
    fn owes_credit(&self) -> bool {
        let freed = (self.forwarded - self.forwarded_as_told).0;
        let window = BUFFER_SIZE.min(self.guest_buffer_size);
        self.credit_requested
            || freed > 0 && freed as usize + self.backlog.len() >= window as usize / 2
    }

    /// The host's shutdown flags. A hang-up counts only after its data has been read.
    fn host_shutdown(&self) -> u32 {
        let drained =
            self.host_shutdown & SHUTDOWN_SEND != 0 || self.guest_shutdown & SHUTDOWN_RECEIVE != 0;
        if self.hung_up && drained { SHUTDOWN_BOTH } else { self.host_shutdown }
    }

    /// Whether [`next_packet`](Self::next_packet) is worth a receive buffer.
    pub(super) fn has_packet(&self) -> bool {
        self.owed.is_some()
            || self.state == State::Open
                && (self.may_read()
                    || self.host_shutdown() != self.host_shutdown_as_told
                    || self.owes_credit())
    }

    /// The next packet for the guest, less the CIDs. Its payload goes to `room`, which isn't empty.
    pub(super) fn next_packet(&mut self, room: Writable) -> Option<Header> {
        let (mut len, mut flags) = (0, 0);
        let op = if let Some(op) = self.owed.take() {
            op
        } else if self.state != State::Open {
            return None;
        } else if let Some(read) = self.read_host(room) {
            len = read;
            OP_RW
        } else if self.host_shutdown() != self.host_shutdown_as_told {
            flags = self.host_shutdown();
            self.host_shutdown_as_told = flags;
            if flags == SHUTDOWN_BOTH {
                self.state = State::Closed;
            }
            OP_SHUTDOWN
        } else if self.owes_credit() {
            OP_CREDIT_UPDATE
        } else {
            return None;
        };
        (self.forwarded_as_told, self.credit_requested) = (self.forwarded, false);
        Some(Header {
            src_port: self.ports.host,
            dst_port: self.ports.guest,
            len,
            socket_type: TYPE_STREAM,
            op,
            flags,
            buf_alloc: BUFFER_SIZE,
            fwd_cnt: self.forwarded.0,
            ..Header::default()
        })
    }

    fn read_host(&mut self, room: Writable) -> Option<u32> {
        if !self.may_read() {
            return None;
        }
        match room.limit(self.credit().min(MAX_PAYLOAD)).read_from(&self.stream) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.readable = false,
            Ok(0) | Err(_) => self.host_shutdown |= SHUTDOWN_SEND,
            Ok(len) => {
                self.sent += len as u32;
                return Some(len as u32);
            }
        }
        None
    }
}

fn parse_greeting(line: &[u8]) -> Option<u32> {
    let (verb, port) = str::from_utf8(line).ok()?.trim().split_once(' ')?;
    port.trim().parse().ok().filter(|_| verb.eq_ignore_ascii_case("CONNECT"))
}
