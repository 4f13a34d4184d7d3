//! A device's connections, and the host clients that are still in their `CONNECT` handshake.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use ringlet_sys::warn_limited;
use rustix::event::epoll::EventFlags;
use slab::Slab;

use super::client::Client;
use super::connection::Connection;
use super::credit::{MAX_CONNECTIONS, WindowPool};
use super::endpoints::{Endpoint, Framed, Local, Stream};
use super::handshake::Handshake;
use super::host::Host;
use super::notifier::Notification;
use super::packet::{Packet, Ports, SocketType};
use crate::runtime::Poller;

/// How long a device that is being dropped waits for the host to read what the guest has sent.
const LINGER: Duration = Duration::from_secs(1);
/// The lowest host port for connections that the host opens.
const FIRST_EPHEMERAL_PORT: u32 = 1 << 30;

// A connection's poller token is its index. These tokens come after those.
const FIRST_HANDSHAKE_TOKEN: usize = MAX_CONNECTIONS;
const NOTIFIER_TOKEN: usize = 2 * MAX_CONNECTIONS;
const FIRST_LISTENER_TOKEN: usize = NOTIFIER_TOKEN + 1;

pub(super) struct Table {
    host: Arc<Host>,
    has_seqpacket: bool,
    pub(super) connections: Slab<Connection>,
    by_ports: HashMap<Ports, usize>,
    handshakes: Slab<Handshake>,
    window_pool: WindowPool,
    pub(super) next_port: u32,
    /// The listeners on which `accept` has failed, and must be retried.
    stalled_listeners: Vec<usize>,
    notifications: Vec<Notification>,
    /// The connections that have packets for the guest, in round-robin order.
    schedule: VecDeque<usize>,
    /// Whether each index is in `schedule`. A connection that reuses an index inherits its entry
    /// there.
    is_scheduled: Vec<bool>,
}

impl Table {
    pub(super) fn new(host: Arc<Host>, has_seqpacket: bool) -> Self {
        Self {
            host,
            has_seqpacket,
            connections: Slab::new(),
            by_ports: HashMap::new(),
            handshakes: Slab::new(),
            window_pool: WindowPool::default(),
            next_port: 0,
            stalled_listeners: Vec::new(),
            notifications: Vec::new(),
            schedule: VecDeque::new(),
            is_scheduled: Vec::new(),
        }
    }

    /// Adds every fd to a new poller.
    pub(super) fn watch(&mut self, poller: &Poller) -> io::Result<()> {
        for index in self.connections.iter().map(|(index, _)| index).collect::<Vec<_>>() {
            self.connections[index].forget_watch();
            self.refresh(index, poller);
        }
        for (index, handshake) in &self.handshakes {
            poller.watch(
                &handshake.socket,
                (FIRST_HANDSHAKE_TOKEN + index) as u32,
                EventFlags::IN,
            )?;
        }
        for (index, listener) in self.host.listeners.iter().enumerate() {
            poller.watch(
                listener.socket.listener(),
                (FIRST_LISTENER_TOKEN + index) as u32,
                EventFlags::IN,
            )?;
        }
        // The notifier's eventfd is never cleared, so a new poller reports it at once if it was
        // ever signalled.
        poller.watch(&self.host.notifier.event, NOTIFIER_TOKEN as u32, EventFlags::IN)
    }

    pub(super) fn on_event(&mut self, token: u32, events: EventFlags, poller: &Poller) {
        match token as usize {
            index @ ..FIRST_HANDSHAKE_TOKEN => {
                self.update(index, poller, |connection| connection.on_host_event(events))
            }
            token @ ..NOTIFIER_TOKEN => self.read_handshake(token - FIRST_HANDSHAKE_TOKEN, poller),
            NOTIFIER_TOKEN => self.handle_notifications(poller),
            token => self.accept(token - FIRST_LISTENER_TOKEN, poller),
        }
    }

    fn update(&mut self, index: usize, poller: &Poller, change: impl FnOnce(&mut Connection)) {
        if let Some(connection) = self.connections.get_mut(index) {
            change(connection);
            self.refresh(index, poller);
        }
    }

    /// Brings the table up to date with a connection's state: updates its watch, schedules it,
    /// frees its ports, or removes it.
    pub(super) fn refresh(&mut self, index: usize, poller: &Poller) {
        let connection = &mut self.connections[index];
        connection.grow_window_if_busy(&self.window_pool);
        connection.watch(poller, index as u32);
        if connection.is_closed() && self.by_ports.get(&connection.ports) == Some(&index) {
            self.by_ports.remove(&connection.ports);
        }
        if connection.is_finished() {
            self.connections.remove(index);
        } else if !self.is_scheduled[index] && connection.has_packet() {
            self.is_scheduled[index] = true;
            self.schedule.push_back(index);
        }
    }

    pub(super) fn has_scheduled(&self) -> bool {
        !self.schedule.is_empty()
    }

    /// Takes the next connection off the schedule. [`refresh`](Self::refresh) puts it back if it
    /// has more to send.
    pub(super) fn next_scheduled(&mut self) -> Option<usize> {
        let index = self.schedule.pop_front()?;
        self.is_scheduled[index] = false;
        self.connections.contains(index).then_some(index)
    }

    pub(super) fn find(&self, ports: Ports) -> Option<usize> {
        self.by_ports.get(&ports).copied()
    }

    fn has_room(&self) -> bool {
        let has_room = self.connections.len() + self.handshakes.len() < MAX_CONNECTIONS;
        if !has_room {
            warn_limited!("refused a vsock connection, since {MAX_CONNECTIONS} are open");
        }
        has_room
    }

    fn add(&mut self, mut connection: Connection, poller: &Poller) {
        connection.begin(&self.window_pool);
        self.by_ports.insert(connection.ports, self.connections.vacant_key());
        let index = self.connections.insert(connection);
        self.is_scheduled.resize(self.is_scheduled.len().max(index + 1), false);
        self.refresh(index, poller);
    }

    /// Handles the guest's `OP_REQUEST`, and returns whether a connection was opened.
    pub(super) fn open(&mut self, request: &Packet, poller: &Poller) -> bool {
        let socket_type = match SocketType::from_wire(request.header.socket_type) {
            Some(SocketType::Seqpacket) if !self.has_seqpacket => return false,
            Some(socket_type) => socket_type,
            None => return false,
        };
        if !self.has_room() {
            return false;
        }
        let index = self.connections.vacant_key();
        let Some(endpoint) = self.host.connect(request.header.dst_port, socket_type, index) else {
            return false;
        };
        self.add(Connection::from_guest(endpoint, request), poller);
        true
    }

    fn request(
        &mut self,
        endpoint: Box<dyn Endpoint>,
        guest: u32,
        awaits_reply: bool,
        poller: &Poller,
    ) {
        if endpoint.socket_type() == SocketType::Seqpacket && !self.has_seqpacket {
            return warn_limited!("refused a vsock client, since the guest has no SOCK_SEQPACKET");
        }
        loop {
            self.next_port = self.next_port.wrapping_add(1) % FIRST_EPHEMERAL_PORT;
            let ports = Ports { host: FIRST_EPHEMERAL_PORT + self.next_port, guest };
            if !self.by_ports.contains_key(&ports) {
                return self.add(Connection::from_host(endpoint, ports, awaits_reply), poller);
            }
        }
    }

    fn admit(&mut self, client: Client, poller: &Poller) {
        match client {
            _ if !self.has_room() => {}
            Client::NeedsHandshake(socket) => {
                let index = self.handshakes.insert(Handshake::new(socket));
                self.read_handshake(index, poller);
            }
            Client::Forwarded { endpoint, port } => self.request(endpoint, port, false, poller),
            Client::Local { pipe, port } => {
                let waker = self.host.notifier.waker(self.connections.vacant_key());
                self.request(Box::new(Local::new(pipe, waker)), port, true, poller);
            }
        }
    }

    fn read_handshake(&mut self, index: usize, poller: &Poller) {
        let Some(handshake) = self.handshakes.get_mut(index) else { return };
        let outcome = handshake.read();
        let token = (FIRST_HANDSHAKE_TOKEN + index) as u32;
        if outcome.is_pending() && poller.watch(&handshake.socket, token, EventFlags::IN).is_ok() {
            return;
        }
        let socket = self.handshakes.remove(index).socket;
        if let Poll::Ready(Some((port, socket_type))) = outcome {
            let endpoint: Box<dyn Endpoint> = match socket_type {
                SocketType::Stream => Box::new(Stream(socket)),
                SocketType::Seqpacket => Box::new(Framed::new(socket)),
            };
            self.request(endpoint, port, true, poller);
        }
    }

    fn handle_notifications(&mut self, poller: &Poller) {
        let mut notifications = std::mem::take(&mut self.notifications);
        self.host.notifier.collect(&mut notifications);
        for item in notifications.drain(..) {
            match item {
                Notification::Client(client) => self.admit(client, poller),
                Notification::Pipe(index) => self.update(index, poller, Connection::poll_host),
            }
        }
        self.notifications = notifications;
    }

    fn accept(&mut self, listener: usize, poller: &Poller) {
        let error = loop {
            match self.host.listeners[listener].accept() {
                Ok(client) => self.admit(client, poller),
                Err(error) => break error,
            }
        };
        if error.kind() != io::ErrorKind::WouldBlock && !self.stalled_listeners.contains(&listener)
        {
            warn_limited!("can't accept a vsock client: {error}");
            self.stalled_listeners.push(listener);
        }
    }

    /// Retries `accept` where it failed for lack of fds, since a connection may have closed since.
    pub(super) fn retry_listeners(&mut self, poller: &Poller) {
        for listener in std::mem::take(&mut self.stalled_listeners) {
            self.accept(listener, poller);
        }
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        let deadline = Instant::now() + LINGER;
        for (_, connection) in &mut self.connections {
            connection.linger(deadline);
        }
    }
}
