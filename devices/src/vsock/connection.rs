//! One connection between a guest's socket and the host's end: opening, data and closing.

use std::io::{self, ErrorKind};
use std::time::Instant;

use ringlet_sys::warn_limited;
use rustix::event::epoll::EventFlags;
use rustix::net::Shutdown;

use super::backlog::Backlog;
use super::credit::{Allowance, Allowances, GuestBuffer, Window};
use super::ends::{End, Received};
use super::inbox::Rooms;
use super::packet::*;
use crate::runtime::Poller;

/// The most that a connection sends the guest in one turn.
const MAX_TURN: usize = 128 << 10;

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// The guest has yet to answer our request.
    Requested {
        client_awaits_reply: bool,
    },
    Open,
    /// The guest's side is gone. The host may have a backlog left to read.
    Closed,
}

pub(super) struct Connection {
    end: Box<dyn End>,
    state: State,
    socket_type: SocketType,
    pub(super) ports: Ports,
    /// An operation to send before anything else.
    owed: Option<u16>,
    /// What the poller reports of the end.
    interest: EventFlags,

    // From the host to the guest.
    readable: bool,
    guest_buffer: GuestBuffer,
    /// How much room to offer the next read. Each buffer costs, even if it stays empty.
    appetite: usize,

    // From the guest to the host.
    window: Window,
    backlog: Backlog,

    // Shutdown flags: the guest's, the host's, and those of the host that the guest has been told.
    guest_shutdown: u32,
    host_shutdown: u32,
    host_shutdown_as_told: u32,
    hung_up: bool,
}

impl Connection {
    /// A client that wants the guest's port.
    pub(super) fn from_host(end: Box<dyn End>, ports: Ports, client_awaits_reply: bool) -> Self {
        let socket_type = end.socket_type();
        Self {
            end,
            state: State::Requested { client_awaits_reply },
            socket_type,
            ports,
            owed: Some(OP_REQUEST),
            interest: EventFlags::empty(),
            readable: false,
            guest_buffer: GuestBuffer::default(),
            appetite: 1,
            window: Window::default(),
            backlog: Backlog::new(socket_type),
            guest_shutdown: 0,
            host_shutdown: 0,
            host_shutdown_as_told: 0,
            hung_up: false,
        }
    }

    /// A guest's `request`, which a listener on the host has taken as `end`.
    pub(super) fn from_guest(end: Box<dyn End>, request: &Packet) -> Self {
        let mut connection = Self::from_host(end, request.ports(), false);
        (connection.state, connection.owed) = (State::Open, Some(OP_RESPONSE));
        connection.guest_buffer.update(&request.header);
        connection
    }

    /// Gives a new connection its window.
    pub(super) fn begin(&mut self, allowances: &Allowances) {
        self.allow(match self.socket_type {
            SocketType::Stream => allowances.spare(),
            // The window limits the size of a message.
            SocketType::Seqpacket => allowances.needed(),
        });
        // No event tells of what a pipe held before it came to the device.
        self.readable = self.end.link().descriptor().is_none();
    }

    fn allow(&mut self, allowance: Allowance) {
        self.end.link().allow(&allowance);
        self.window.allowance = allowance;
    }

    pub(super) fn widen_if_busy(&mut self, allowances: &Allowances) {
        if self.window.is_cramped()
            && let Some(allowance) = Some(allowances.needed()).filter(Allowance::is_wide)
        {
            self.allow(allowance);
            self.window.request_update();
        }
    }

    /// Has `poller` report what the connection waits for. It waits for room only with a backlog,
    /// or each read by the host would wake the worker.
    pub(super) fn watch(&mut self, poller: &Poller, token: u32) {
        let mut interest = EventFlags::IN;
        interest.set(EventFlags::OUT, self.backlog.front().is_some());
        if std::mem::replace(&mut self.interest, interest) != interest
            && let Some(descriptor) = self.end.link().descriptor()
            && let Err(error) = poller.watch(descriptor, token, interest)
        {
            self.backlog.clear();
            self.fail(&error);
        }
    }

    /// Notes that the poller is gone.
    pub(super) fn forget_watch(&mut self) {
        self.interest = EventFlags::empty();
    }

    /// Whether the guest has nothing more to do with this connection, so its ports are free.
    pub(super) fn is_closed(&self) -> bool {
        self.state == State::Closed && self.owed.is_none()
    }

    /// The packet that would end the connection, without its CIDs.
    pub(super) fn reset(&self) -> Header {
        let (Ports { host, guest }, socket_type) = (self.ports, self.socket_type as u16);
        Header { src_port: host, dst_port: guest, socket_type, op: OP_RST, ..Header::default() }
    }

    /// Whether the host has nothing more to read either.
    pub(super) fn is_finished(&self) -> bool {
        self.is_closed() && self.backlog.front().is_none()
    }

    pub(super) fn on_host_event(&mut self, events: EventFlags) {
        self.readable |= events.intersects(EventFlags::IN | EventFlags::HUP | EventFlags::ERR);
        self.hung_up |= events.contains(EventFlags::HUP);
        self.flush_backlog();
    }

    /// Like [`on_host_event`](Self::on_host_event), when it isn't known what happened.
    pub(super) fn look_at_host(&mut self) {
        self.hung_up |= self.end.link().has_hung_up();
        self.on_host_event(EventFlags::IN);
    }

    /// Takes one packet, or several of data.
    pub(super) fn on_guest_packets(&mut self, packets: &[Packet]) {
        let Some(Packet { header, .. }) = packets.last() else { return };
        self.guest_buffer.update(header);
        match (self.state, header.op) {
            (_, OP_RST) => self.close(None),
            _ if header.socket_type != self.socket_type as u16 => self.close(Some(OP_RST)),
            (State::Requested { client_awaits_reply }, OP_RESPONSE) => {
                self.state = State::Open;
                // The end is empty, so this can only fail as the next send will.
                if client_awaits_reply {
                    let _ = self.end.confirm(format!("OK {}\n", self.ports.host).as_bytes());
                }
            }
            (State::Open, OP_RW) if self.may_accept(packets) => self.forward(packets),
            (State::Open, OP_SHUTDOWN) => self.on_guest_shutdown(header.flags),
            (State::Open, OP_CREDIT_REQUEST) => self.window.request_update(),
            (State::Open, OP_CREDIT_UPDATE) => {}
            _ => self.close(Some(OP_RST)),
        }
    }

    pub(super) fn request_credit_update(&mut self) {
        self.window.request_update();
    }

    fn close(&mut self, last_word: Option<u16>) {
        (self.state, self.owed) = (State::Closed, last_word);
        // A host that is stuck writing would never get to read the backlog.
        self.end.link().shutdown(Shutdown::Read);
    }

    fn fail(&mut self, cause: &dyn std::fmt::Display) {
        let Ports { host, guest } = self.ports;
        warn_limited!(
            "reset the vsock connection of host port {host}, guest port {guest}: {cause}"
        );
        self.close(Some(OP_RST));
    }

    fn may_accept(&self, packets: &[Packet]) -> bool {
        let mut total = self.backlog.len();
        let is_whole = |packet: &Packet| {
            let len = packet.header.len as usize;
            total += len;
            packet.chain.readable().len() >= size_of::<Header>() + len
        };
        packets.iter().all(is_whole)
            && total <= self.window.allowance.bytes()
            && self.guest_shutdown & SHUTDOWN_SEND == 0
    }

    fn on_guest_shutdown(&mut self, flags: u32) {
        self.guest_shutdown |= flags & SHUTDOWN_BOTH;
        match self.guest_shutdown {
            SHUTDOWN_BOTH => self.close(Some(OP_RST)),
            SHUTDOWN_RECEIVE => self.end.link().shutdown(Shutdown::Read),
            _ => self.flush_backlog(),
        }
    }

    /// Sends straight from guest memory, and keeps only what the end has no room for.
    fn forward(&mut self, packets: &[Packet]) {
        let was_blocked = self.backlog.front().is_some();
        let sent = if was_blocked { Ok(0) } else { self.end.send_in_place(packets) };
        let mut sent = self.count_sent(sent).unwrap_or(0);
        if self.host_shutdown & SHUTDOWN_RECEIVE != 0 {
            return;
        }
        for packet in packets {
            match sent.checked_sub(packet.header.len as usize) {
                Some(rest) if sent > 0 => sent = rest,
                _ => {
                    let rest = packet.payload().skip(std::mem::take(&mut sent));
                    self.backlog.push(rest, packet.header.flags, self.window.allowance.bytes());
                }
            }
        }
        if !was_blocked {
            self.flush_backlog();
        }
    }

    fn flush_backlog(&mut self) {
        while let Some((bytes, ends_record)) = self.backlog.front() {
            let sent = self.end.send(bytes, ends_record);
            match self.count_sent(sent) {
                Some(len) => self.backlog.consume(len),
                None => return,
            }
        }
        if self.guest_shutdown & SHUTDOWN_SEND != 0 {
            self.end.link().shutdown(Shutdown::Write);
        }
    }

    fn count_sent(&mut self, sent: io::Result<usize>) -> Option<usize> {
        match sent {
            Ok(len) => {
                self.window.on_forwarded(len);
                return Some(len);
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
            Err(error) if has_left(&error) => {}
            Err(error) => self.fail(&error),
        }
        self.backlog.clear();
        self.host_shutdown |= SHUTDOWN_RECEIVE;
        None
    }

    /// Gives the host's reader until `deadline` to take the backlog.
    pub(super) fn linger(&mut self, deadline: Instant) {
        while self.backlog.front().is_some() {
            let left = deadline.saturating_duration_since(Instant::now());
            self.end.link().await_room(left);
            self.flush_backlog();
            if left.is_zero() {
                break;
            }
        }
    }

    fn may_read(&self) -> bool {
        self.readable
            && self.host_shutdown & SHUTDOWN_SEND == 0
            && self.guest_shutdown & SHUTDOWN_RECEIVE == 0
            && self.guest_buffer.room() > 0
    }

    fn owes_credit(&self) -> bool {
        self.window.owes_update(self.backlog.len(), &self.guest_buffer)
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

    /// How much room the next packet could use; at least a byte.
    pub(super) fn appetite(&self) -> usize {
        if self.may_read() { self.appetite.min(self.guest_buffer.room()) } else { 1 }
    }

    /// The next packet for the guest, less the CIDs. Its payload goes to `rooms`.
    pub(super) fn next_packet(&mut self, rooms: Rooms) -> Option<Header> {
        let mut header = Header {
            src_port: self.ports.host,
            dst_port: self.ports.guest,
            socket_type: self.socket_type as u16,
            ..Header::default()
        };
        if let Some(op) = self.owed.take() {
            header.op = op;
        } else if self.state != State::Open {
            return None;
        } else if let Some(Received { len, flags }) = self.read_host(rooms) {
            (header.op, header.len, header.flags) = (OP_RW, len as u32, flags);
        } else if self.host_shutdown() != self.host_shutdown_as_told {
            self.host_shutdown_as_told = self.host_shutdown();
            (header.op, header.flags) = (OP_SHUTDOWN, self.host_shutdown_as_told);
            if self.host_shutdown_as_told == SHUTDOWN_BOTH {
                self.state = State::Closed;
            }
        } else if self.owes_credit() {
            header.op = OP_CREDIT_UPDATE;
        } else {
            return None;
        }
        self.window.tell(&mut header);
        Some(header)
    }

    fn read_host(&mut self, rooms: Rooms) -> Option<Received> {
        if !self.may_read() {
            return None;
        }
        match self.end.receive(rooms.limit(self.guest_buffer.room())) {
            Ok(received) if received.len > 0 => {
                self.count_received(&received);
                return Some(received);
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.readable = false,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if !has_left(&error) => self.fail(&error),
            Ok(_) | Err(_) => {
                self.host_shutdown |= SHUTDOWN_SEND;
                // The event may not have come yet, and a close must not look like a half-close.
                self.hung_up = self.hung_up || self.end.link().has_hung_up();
            }
        }
        None
    }

    fn count_received(&mut self, &Received { len, flags }: &Received) {
        self.appetite = (4 * len).min(MAX_TURN);
        if self.socket_type == SocketType::Stream {
            self.guest_buffer.on_bytes_sent(len);
        } else if !self.guest_buffer.on_message_part_sent(len, flags & END_OF_MESSAGE != 0) {
            self.fail(&"a message is longer than the guest's socket buffer");
        }
    }
}

fn has_left(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset)
}
