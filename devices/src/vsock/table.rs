//! The connections of a device, and the clients that are about to get one.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use ringlet_sys::warn_limited;
use rustix::event::epoll::EventFlags;
use slab::Slab;

use super::connection::Connection;
use super::credit::{Allowances, MAX_CONNECTIONS};
use super::ends::{End, Framed, Local, Stream};
use super::greeting::Greeting;
use super::host::{Client, Host};
use super::local::News;
use super::packet::{Packet, Ports, SocketType};
use crate::runtime::Poller;

/// How long a stopping device waits for host readers to take what the guest sent.
const LINGER: Duration = Duration::from_secs(1);
/// The host's ends of the connections that it starts are numbered from here.
const FIRST_EPHEMERAL_PORT: u32 = 1 << 30;

// A connection's token is its index. The others follow.
const GREETINGS: usize = MAX_CONNECTIONS;
const BELL: usize = 2 * MAX_CONNECTIONS;
const DOORS: usize = BELL + 1;

pub(super) struct Table {
    host: Arc<Host>,
    has_seqpacket: bool,
    pub(super) connections: Slab<Connection>,
    by_ports: HashMap<Ports, usize>,
    greetings: Slab<Greeting>,
    allowances: Allowances,
    pub(super) next_port: u32,
    /// Doors with clients that could not be accepted.
    jammed_doors: Vec<usize>,
    news: Vec<News>,
    /// Connections with packets for the guest, which take turns.
    schedule: VecDeque<usize>,
    /// By index. A connection that ends leaves its place in the schedule to its successor.
    is_scheduled: Vec<bool>,
}

impl Table {
    pub(super) fn new(host: Arc<Host>, has_seqpacket: bool) -> Self {
        Self {
            host,
            has_seqpacket,
            connections: Slab::new(),
            by_ports: HashMap::new(),
            greetings: Slab::new(),
            allowances: Allowances::default(),
            next_port: 0,
            jammed_doors: Vec::new(),
            news: Vec::new(),
            schedule: VecDeque::new(),
            is_scheduled: Vec::new(),
        }
    }

    /// Has a new poller report everything.
    pub(super) fn watch(&mut self, poller: &Poller) -> io::Result<()> {
        for index in self.connections.iter().map(|(index, _)| index).collect::<Vec<_>>() {
            self.connections[index].forget_watch();
            self.settle(index, poller);
        }
        for (index, greeting) in &self.greetings {
            poller.watch(&greeting.socket, (GREETINGS + index) as u32, EventFlags::IN)?;
        }
        for (index, door) in self.host.doors.iter().enumerate() {
            poller.watch(door.socket.listener(), (DOORS + index) as u32, EventFlags::IN)?;
        }
        // The bell is never cleared, so this reports it at once if it has ever rung.
        poller.watch(&self.host.bell.event, BELL as u32, EventFlags::IN)
    }

    pub(super) fn on_event(&mut self, token: u32, events: EventFlags, poller: &Poller) {
        match token as usize {
            index @ ..GREETINGS => self.update(index, poller, |it| it.on_host_event(events)),
            token @ ..BELL => self.read_greeting(token - GREETINGS, poller),
            BELL => self.answer_bell(poller),
            token => self.accept(token - DOORS, poller),
        }
    }

    fn update(&mut self, index: usize, poller: &Poller, change: impl FnOnce(&mut Connection)) {
        if let Some(connection) = self.connections.get_mut(index) {
            change(connection);
            self.settle(index, poller);
        }
    }

    /// Watches, schedules, unlists or frees a connection, as its new state requires.
    pub(super) fn settle(&mut self, index: usize, poller: &Poller) {
        let connection = &mut self.connections[index];
        connection.widen_if_busy(&self.allowances);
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

    pub(super) fn has_turns(&self) -> bool {
        !self.schedule.is_empty()
    }

    /// Takes the next connection off the schedule, until it is settled.
    pub(super) fn next_turn(&mut self) -> Option<usize> {
        let index = self.schedule.pop_front()?;
        self.is_scheduled[index] = false;
        self.connections.contains(index).then_some(index)
    }

    pub(super) fn find(&self, ports: Ports) -> Option<usize> {
        self.by_ports.get(&ports).copied()
    }

    fn has_room(&self) -> bool {
        let has_room = self.connections.len() + self.greetings.len() < MAX_CONNECTIONS;
        if !has_room {
            warn_limited!("refused a vsock connection, since {MAX_CONNECTIONS} are open");
        }
        has_room
    }

    fn add(&mut self, mut connection: Connection, poller: &Poller) {
        connection.begin(&self.allowances);
        self.by_ports.insert(connection.ports, self.connections.vacant_key());
        let index = self.connections.insert(connection);
        self.is_scheduled.resize(self.is_scheduled.len().max(index + 1), false);
        self.settle(index, poller);
    }

    /// Opens the connection that the guest asks for, and returns whether there is one.
    pub(super) fn open(&mut self, request: &Packet, poller: &Poller) -> bool {
        let socket_type = match SocketType::from_wire(request.header.socket_type) {
            Some(SocketType::Seqpacket) if !self.has_seqpacket => return false,
            Some(socket_type) => socket_type,
            None => return false,
        };
        let (port, index) = (request.header.dst_port, self.connections.vacant_key());
        let end = self.has_room().then(|| self.host.connect(port, socket_type, index)).flatten();
        end.map(|end| self.add(Connection::from_guest(end, request), poller)).is_some()
    }

    fn request(&mut self, end: Box<dyn End>, guest: u32, awaits_reply: bool, poller: &Poller) {
        if end.socket_type() == SocketType::Seqpacket && !self.has_seqpacket {
            return warn_limited!("refused a vsock client, since the guest has no SOCK_SEQPACKET");
        }
        loop {
            self.next_port = self.next_port.wrapping_add(1) % FIRST_EPHEMERAL_PORT;
            let ports = Ports { host: FIRST_EPHEMERAL_PORT + self.next_port, guest };
            if !self.by_ports.contains_key(&ports) {
                return self.add(Connection::from_host(end, ports, awaits_reply), poller);
            }
        }
    }

    fn admit(&mut self, client: Client, poller: &Poller) {
        match client {
            _ if !self.has_room() => {}
            Client::Unannounced(socket) => {
                let index = self.greetings.insert(Greeting::new(socket));
                self.read_greeting(index, poller);
            }
            Client::Forwarded { end, port } => self.request(end, port, false, poller),
            Client::Local { pipe, port } => {
                let waker = self.host.bell.waker(self.connections.vacant_key());
                self.request(Box::new(Local::new(pipe, waker)), port, true, poller);
            }
        }
    }

    fn read_greeting(&mut self, index: usize, poller: &Poller) {
        let Some(greeting) = self.greetings.get_mut(index) else { return };
        let (outcome, token) = (greeting.read(), (GREETINGS + index) as u32);
        if outcome.is_pending() && poller.watch(&greeting.socket, token, EventFlags::IN).is_ok() {
            return;
        }
        let socket = self.greetings.remove(index).socket;
        if let Poll::Ready(Some((port, socket_type))) = outcome {
            let end: Box<dyn End> = match socket_type {
                SocketType::Stream => Box::new(Stream(socket)),
                SocketType::Seqpacket => Box::new(Framed::new(socket)),
            };
            self.request(end, port, true, poller);
        }
    }

    fn answer_bell(&mut self, poller: &Poller) {
        let mut news = std::mem::take(&mut self.news);
        self.host.bell.collect(&mut news);
        for item in news.drain(..) {
            match item {
                News::Client(client) => self.admit(client, poller),
                News::Pipe(index) => self.update(index, poller, Connection::look_at_host),
            }
        }
        self.news = news;
    }

    fn accept(&mut self, door: usize, poller: &Poller) {
        let error = loop {
            match self.host.doors[door].accept() {
                Ok(client) => self.admit(client, poller),
                Err(error) => break error,
            }
        };
        if error.kind() != io::ErrorKind::WouldBlock && !self.jammed_doors.contains(&door) {
            warn_limited!("can't accept a vsock client: {error}");
            self.jammed_doors.push(door);
        }
    }

    /// Accepts clients for whom there was no descriptor, in case a connection has closed since.
    pub(super) fn retry_doors(&mut self, poller: &Poller) {
        for door in std::mem::take(&mut self.jammed_doors) {
            self.accept(door, poller);
        }
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        let deadline = Instant::now() + LINGER;
        self.connections.iter_mut().for_each(|(_, connection)| connection.linger(deadline));
    }
}
