//! The state machine of one connection between a guest's socket and a host endpoint.

use std::io::{self, ErrorKind};
use std::time::Instant;

use ringlet_sys::warn_limited;
use rustix::event::epoll::EventFlags;
use rustix::net::Shutdown;

use super::backlog::Backlog;
use super::credit::{GuestBuffer, Window, WindowGrant, WindowPool};
use super::endpoints::{Endpoint, Received};
use super::packet::*;
use super::receive_buffers::PayloadBuffers;
use crate::runtime::Poller;

/// The most bytes that a connection sends to the guest before the next connection's turn.
const MAX_BYTES_PER_TURN: usize = 128 << 10;

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// The guest has not answered the device's `OP_REQUEST` yet.
    Requested {
        client_awaits_reply: bool,
    },
    Open,
    /// The guest's side is closed. The host may still have a backlog to read.
    Closed,
}

pub(super) struct Connection {
    endpoint: Box<dyn Endpoint>,
    state: State,
    socket_type: SocketType,
    pub(super) ports: Ports,
    /// A control packet to send to the guest before anything else.
    pending_op: Option<u16>,
    /// The events that the poller watches on the endpoint.
    interest: EventFlags,

    // From the host to the guest.
    readable: bool,
    guest_buffer: GuestBuffer,
    /// How many bytes of buffers to give the next read. Each buffer takes time, even if it stays
    /// empty.
    read_size: usize,

    // From the guest to the host.
    window: Window,
    backlog: Backlog,

    // `SHUTDOWN_*` flags: the guest's, the host's, and the host's as last sent to the guest.
    guest_shutdown: u32,
    host_shutdown: u32,
    host_shutdown_sent: u32,
    hung_up: bool,
}

impl Connection {
    /// A connection that a client on the host opens to a port of the guest.
    pub(super) fn from_host(
        endpoint: Box<dyn Endpoint>,
        ports: Ports,
        client_awaits_reply: bool,
    ) -> Self {
        let socket_type = endpoint.socket_type();
        Self {
            endpoint,
            state: State::Requested { client_awaits_reply },
            socket_type,
            ports,
            pending_op: Some(OP_REQUEST),
            interest: EventFlags::empty(),
            readable: false,
            guest_buffer: GuestBuffer::default(),
            read_size: 1,
            window: Window::default(),
            backlog: Backlog::new(socket_type),
            guest_shutdown: 0,
            host_shutdown: 0,
            host_shutdown_sent: 0,
            hung_up: false,
        }
    }

    /// A connection that the guest opens with `request`, and that a host listener has accepted as
    /// `endpoint`.
    pub(super) fn from_guest(endpoint: Box<dyn Endpoint>, request: &Packet) -> Self {
        let mut connection = Self::from_host(endpoint, request.ports(), false);
        connection.state = State::Open;
        connection.pending_op = Some(OP_RESPONSE);
        connection.guest_buffer.update(&request.header);
        connection
    }

    /// Gives a new connection its credit window.
    pub(super) fn begin(&mut self, window_pool: &WindowPool) {
        self.apply_grant(match self.socket_type {
            SocketType::Stream => window_pool.grant_speculative(),
            // The window limits the size of a message.
            SocketType::Seqpacket => window_pool.grant_needed(),
        });
        // A pipe may already hold data, for which no notification will come.
        self.readable = self.endpoint.link().fd().is_none();
    }

    fn apply_grant(&mut self, grant: WindowGrant) {
        self.endpoint.link().apply_grant(&grant);
        self.window.grant = grant;
    }

    pub(super) fn grow_window_if_busy(&mut self, window_pool: &WindowPool) {
        if !self.window.should_grow() {
            return;
        }
        let grant = window_pool.grant_needed();
        if grant.is_large() {
            self.apply_grant(grant);
            self.window.request_update();
        }
    }

    /// Updates the events that `poller` watches. Writability is watched only while there is a
    /// backlog, or else every read by the host would wake the worker.
    pub(super) fn watch(&mut self, poller: &Poller, token: u32) {
        let mut interest = EventFlags::IN;
        interest.set(EventFlags::OUT, self.backlog.front().is_some());
        if std::mem::replace(&mut self.interest, interest) != interest
            && let Some(fd) = self.endpoint.link().fd()
            && let Err(error) = poller.watch(fd, token, interest)
        {
            self.backlog.clear();
            self.fail(&error);
        }
    }

    /// Forgets the watch, so that it is added again to a new poller.
    pub(super) fn forget_watch(&mut self) {
        self.interest = EventFlags::empty();
    }

    /// Whether the connection is over for the guest, so that its ports can be reused.
    pub(super) fn is_closed(&self) -> bool {
        self.state == State::Closed && self.pending_op.is_none()
    }

    /// An `OP_RST` for this connection, without the CIDs.
    pub(super) fn reset(&self) -> Header {
        let Ports { host, guest } = self.ports;
        let socket_type = self.socket_type as u16;
        Header { src_port: host, dst_port: guest, socket_type, op: OP_RST, ..Header::default() }
    }

    /// Whether the connection is closed and its backlog is empty.
    pub(super) fn is_finished(&self) -> bool {
        self.is_closed() && self.backlog.front().is_none()
    }

    pub(super) fn on_host_event(&mut self, events: EventFlags) {
        self.readable |= events.intersects(EventFlags::IN | EventFlags::HUP | EventFlags::ERR);
        self.hung_up |= events.contains(EventFlags::HUP);
        self.flush_backlog();
    }

    /// Like [`on_host_event`](Self::on_host_event), for a pipe, whose notification doesn't say what
    /// changed.
    pub(super) fn poll_host(&mut self) {
        self.hung_up |= self.endpoint.link().has_hung_up();
        self.on_host_event(EventFlags::IN);
    }

    /// Handles one packet, or a run of data packets.
    pub(super) fn on_guest_packets(&mut self, packets: &[Packet]) {
        let Some(Packet { header, .. }) = packets.last() else { return };
        self.guest_buffer.update(header);
        match (self.state, header.op) {
            (_, OP_RST) => self.close(None),
            _ if header.socket_type != self.socket_type as u16 => self.close(Some(OP_RST)),
            (State::Requested { client_awaits_reply }, OP_RESPONSE) => {
                self.state = State::Open;
                // The endpoint's buffer is still empty. If this fails, the next send fails too, and
                // handles the error.
                if client_awaits_reply {
                    let _ = self.endpoint.confirm(format!("OK {}\n", self.ports.host).as_bytes());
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

    fn close(&mut self, final_op: Option<u16>) {
        self.state = State::Closed;
        self.pending_op = final_op;
        // Make the host's writes fail. A peer that is blocked in a write would never read the
        // backlog.
        self.endpoint.link().shutdown(Shutdown::Read);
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
            && total <= self.window.grant.bytes()
            && self.guest_shutdown & SHUTDOWN_SEND == 0
    }

    fn on_guest_shutdown(&mut self, flags: u32) {
        self.guest_shutdown |= flags & SHUTDOWN_BOTH;
        match self.guest_shutdown {
            SHUTDOWN_BOTH => self.close(Some(OP_RST)),
            SHUTDOWN_RECEIVE => self.endpoint.link().shutdown(Shutdown::Read),
            _ => self.flush_backlog(),
        }
    }

    /// Sends straight from guest memory, and copies to the backlog only what the endpoint doesn't
    /// accept.
    fn forward(&mut self, packets: &[Packet]) {
        let was_blocked = self.backlog.front().is_some();
        let sent = if was_blocked { Ok(0) } else { self.endpoint.send_in_place(packets) };
        let mut sent = self.count_sent(sent).unwrap_or(0);
        if self.host_shutdown & SHUTDOWN_RECEIVE != 0 {
            return;
        }
        for packet in packets {
            match sent.checked_sub(packet.header.len as usize) {
                Some(rest) if sent > 0 => sent = rest,
                _ => {
                    let rest = packet.payload().skip(std::mem::take(&mut sent));
                    self.backlog.push(rest, packet.header.flags, self.window.grant.bytes());
                }
            }
        }
        if !was_blocked {
            self.flush_backlog();
        }
    }

    fn flush_backlog(&mut self) {
        while let Some((bytes, ends_record)) = self.backlog.front() {
            let sent = self.endpoint.send(bytes, ends_record);
            match self.count_sent(sent) {
                Some(len) => self.backlog.consume(len),
                None => return,
            }
        }
        if self.guest_shutdown & SHUTDOWN_SEND != 0 {
            self.endpoint.link().shutdown(Shutdown::Write);
        }
    }

    fn count_sent(&mut self, sent: io::Result<usize>) -> Option<usize> {
        match sent {
            Ok(len) => {
                self.window.on_forwarded(len);
                return Some(len);
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
            Err(error) if is_disconnect(&error) => {}
            Err(error) => self.fail(&error),
        }
        self.backlog.clear();
        self.host_shutdown |= SHUTDOWN_RECEIVE;
        None
    }

    /// Waits until `deadline` for the host to read the backlog.
    pub(super) fn linger(&mut self, deadline: Instant) {
        while self.backlog.front().is_some() {
            let left = deadline.saturating_duration_since(Instant::now());
            self.endpoint.link().wait_writable(left);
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
            && self.guest_buffer.credit() > 0
    }

    fn needs_credit_update(&self) -> bool {
        self.window.needs_update(self.backlog.len(), &self.guest_buffer)
    }

    /// The host's shutdown flags. A hangup counts only once all data before it has been read.
    fn host_shutdown(&self) -> u32 {
        let drained =
            self.host_shutdown & SHUTDOWN_SEND != 0 || self.guest_shutdown & SHUTDOWN_RECEIVE != 0;
        if self.hung_up && drained { SHUTDOWN_BOTH } else { self.host_shutdown }
    }

    /// Whether [`next_packet`](Self::next_packet) may return a packet.
    pub(super) fn has_packet(&self) -> bool {
        self.pending_op.is_some()
            || self.state == State::Open
                && (self.may_read()
                    || self.host_shutdown() != self.host_shutdown_sent
                    || self.needs_credit_update())
    }

    /// How many payload bytes the next packet could use, which is at least 1.
    pub(super) fn read_size(&self) -> usize {
        if self.may_read() { self.read_size.min(self.guest_buffer.credit()) } else { 1 }
    }

    /// The header of the next packet for the guest, without the CIDs. Its payload is written to
    /// `buffers`.
    pub(super) fn next_packet(&mut self, buffers: PayloadBuffers) -> Option<Header> {
        let mut header = Header {
            src_port: self.ports.host,
            dst_port: self.ports.guest,
            socket_type: self.socket_type as u16,
            ..Header::default()
        };
        if let Some(op) = self.pending_op.take() {
            header.op = op;
        } else if self.state != State::Open {
            return None;
        } else if let Some(Received { len, flags }) = self.read_host(buffers) {
            header.op = OP_RW;
            header.len = len as u32;
            header.flags = flags;
        } else if self.host_shutdown() != self.host_shutdown_sent {
            self.host_shutdown_sent = self.host_shutdown();
            header.op = OP_SHUTDOWN;
            header.flags = self.host_shutdown_sent;
            if self.host_shutdown_sent == SHUTDOWN_BOTH {
                self.state = State::Closed;
            }
        } else if self.needs_credit_update() {
            header.op = OP_CREDIT_UPDATE;
        } else {
            return None;
        }
        self.window.advertise(&mut header);
        Some(header)
    }

    fn read_host(&mut self, buffers: PayloadBuffers) -> Option<Received> {
        if !self.may_read() {
            return None;
        }
        match self.endpoint.receive(buffers.limit(self.guest_buffer.credit())) {
            Ok(received) if received.len > 0 => {
                self.count_received(&received);
                return Some(received);
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.readable = false,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if !is_disconnect(&error) => self.fail(&error),
            Ok(_) | Err(_) => {
                self.host_shutdown |= SHUTDOWN_SEND;
                // The HUP event may not have arrived yet, and a close must not be reported as a
                // half-close.
                self.hung_up = self.hung_up || self.endpoint.link().has_hung_up();
            }
        }
        None
    }

    fn count_received(&mut self, &Received { len, flags }: &Received) {
        self.read_size = (4 * len).min(MAX_BYTES_PER_TURN);
        if self.socket_type == SocketType::Stream {
            self.guest_buffer.on_bytes_sent(len);
        } else if !self.guest_buffer.on_message_part_sent(len, flags & END_OF_MESSAGE != 0) {
            self.fail(&"a message is longer than the guest's socket buffer");
        }
    }
}

fn is_disconnect(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset)
}
