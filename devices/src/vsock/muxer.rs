//! Shares the two queues between all connections.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringlet_virtqueue::{Chain, Ring};
use rustix::event::epoll::EventFlags;
use slab::Slab;
use zerocopy::IntoBytes;

use super::connection::{Connection, Ports};
use super::host::Host;
use super::packet::{HOST_CID, Header, OP_REQUEST, OP_RST, TYPE_STREAM};
use crate::{Fault, Handler, Poller, Queue, warn_limited};

/// Connections past this many are refused.
pub const MAX_CONNECTIONS: usize = 1024;
/// While the guest has this many refusals to collect, it can't send.
const MAX_REFUSALS: usize = 1024;
/// How long a stopping device waits for host readers to take what the guest sent.
const LINGER: Duration = Duration::from_secs(1);
/// The host's ends of the connections that it starts are numbered from here.
const FIRST_EPHEMERAL_PORT: u32 = 1 << 30;

/// The token for new clients. A connection's token is its index.
const CLIENTS: u32 = u32::MAX;

pub(super) struct Muxer {
    guest_cid: u64,
    host: Arc<Host>,
    clients_waiting: bool,
    connections: Slab<Connection>,
    by_ports: HashMap<Ports, usize>,
    next_port: u32,
    /// Connections with packets for the guest. They take turns, a packet each.
    scheduled: VecDeque<usize>,
    /// Resets for packets that belong to no connection.
    refusals: VecDeque<Header>,
    chain: Chain,
}

impl Muxer {
    pub(super) fn new(guest_cid: u64, host: Arc<Host>) -> Self {
        Self {
            guest_cid,
            host,
            clients_waiting: true,
            connections: Slab::new(),
            by_ports: HashMap::new(),
            next_port: 0,
            scheduled: VecDeque::new(),
            refusals: VecDeque::new(),
            chain: Chain::default(),
        }
    }

    fn add(&mut self, connection: Connection, poller: &Poller) -> io::Result<usize> {
        if self.connections.len() >= MAX_CONNECTIONS {
            return Err(io::Error::other(format!("{MAX_CONNECTIONS} are open already")));
        }
        let entry = self.connections.vacant_entry();
        let index = entry.key();
        connection.stream().set_nonblocking(true)?;
        poller.watch(connection.stream(), index as u32, EventFlags::IN | EventFlags::OUT)?;
        entry.insert(connection);
        Ok(index)
    }

    /// Schedules, unlists or frees a connection, as its new state requires.
    fn settle(&mut self, index: usize) {
        let connection = &mut self.connections[index];
        if connection.is_closed() && self.by_ports.get(&connection.ports) == Some(&index) {
            self.by_ports.remove(&connection.ports);
        }
        if connection.is_finished() {
            if self.connections.remove(index).scheduled {
                self.scheduled.retain(|&other| other != index);
            }
        } else if !connection.scheduled && connection.has_packet() {
            connection.scheduled = true;
            self.scheduled.push_back(index);
        }
    }

    fn accept_clients(&mut self, poller: &Poller) {
        while self.clients_waiting {
            match self.host.accept() {
                Ok(client) => {
                    if let Err(error) = self.add(Connection::from_host(client), poller) {
                        warn_limited!("refused a vsock connection from the host: {error}");
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.clients_waiting = false;
                }
                // Out of descriptors. The round in which a connection closes tries again.
                Err(error) => return warn_limited!("can't accept a vsock client: {error}"),
            }
        }
    }

    fn unused_ports(&mut self, guest: u32) -> Ports {
        loop {
            self.next_port = (self.next_port + 1) % FIRST_EPHEMERAL_PORT;
            let ports = Ports { host: FIRST_EPHEMERAL_PORT + self.next_port, guest };
            if !self.by_ports.contains_key(&ports) {
                return ports;
            }
        }
    }

    fn transmit(&mut self, queue: &mut Queue<impl Ring>, poller: &Poller) -> Result<(), Fault> {
        while self.refusals.len() < MAX_REFUSALS && queue.pop(&mut self.chain)? {
            self.on_guest_packet(poller);
            queue.complete(&self.chain, 0);
        }
        Ok(())
    }

    fn on_guest_packet(&mut self, poller: &Poller) {
        let mut payload = self.chain.readable();
        let header = payload.take::<Header>().filter(|header| header.src_cid == self.guest_cid);
        let Some(header) = header else {
            return warn_limited!("dropped a vsock packet without a valid header");
        };
        let ports = Ports { host: header.dst_port, guest: header.src_port };
        let deliverable = header.dst_cid == HOST_CID && header.socket_type == TYPE_STREAM;
        if deliverable && let Some(&index) = self.by_ports.get(&ports) {
            self.connections[index].on_guest_packet(&header, payload);
            self.settle(index);
        } else if deliverable
            && header.op == OP_REQUEST
            && let Ok(stream) = self.host.connect(ports.host)
            && let Ok(index) = self.add(Connection::from_guest(stream, &header), poller)
        {
            self.by_ports.insert(ports, index);
            self.settle(index);
        } else if header.op != OP_RST {
            self.refusals.push_back(header.reset());
        }
    }

    fn receive(&mut self, queue: &mut Queue<impl Ring>) -> Result<(), Fault> {
        while !(self.refusals.is_empty() && self.scheduled.is_empty())
            && queue.pop(&mut self.chain)?
        {
            let (header_room, room) = (self.chain.writable().split_at(size_of::<Header>()))
                .filter(|(_, room)| !room.is_empty())
                .ok_or(Fault::Driver("a receive buffer has no room for a packet"))?;
            let mut header = self.refusals.pop_front();
            let turn = if header.is_none() { self.scheduled.pop_front() } else { None };
            if let Some(index) = turn {
                let connection = &mut self.connections[index];
                connection.scheduled = false;
                header = connection.next_packet(room).map(|header| Header {
                    src_cid: HOST_CID,
                    dst_cid: self.guest_cid,
                    ..header
                });
            }
            match header {
                Some(header) => {
                    let len = header_room.copy_from(header.as_bytes()) + header.len as usize;
                    queue.complete(&self.chain, len);
                }
                None => queue.unpop(&self.chain),
            }
            if let Some(index) = turn {
                self.settle(index);
            }
        }
        Ok(())
    }
}

impl Handler<2> for Muxer {
    fn start(&mut self, poller: &Poller) -> io::Result<()> {
        for (index, connection) in &self.connections {
            poller.watch(connection.stream(), index as u32, EventFlags::IN | EventFlags::OUT)?;
        }
        self.host.watch(poller, CLIENTS)
    }

    fn on_event(&mut self, token: u32, events: EventFlags) {
        self.clients_waiting |= token == CLIENTS;
        let index = token as usize;
        let Some(connection) = self.connections.get_mut(index) else { return };
        connection.on_host_event(events);
        if let Some(guest_port) = connection.read_greeting() {
            let ports = self.unused_ports(guest_port);
            self.connections[index].request(ports);
            self.by_ports.insert(ports, index);
        }
        self.settle(index);
    }

    fn process<R: Ring>(
        &mut self,
        [receive, transmit]: &mut [Queue<R>; 2],
        poller: &Poller,
    ) -> Result<(), Fault> {
        loop {
            self.transmit(transmit, poller)?;
            let held_back = self.refusals.len() >= MAX_REFUSALS;
            self.receive(receive)?;
            if !held_back || self.refusals.len() >= MAX_REFUSALS {
                break;
            }
        }
        self.accept_clients(poller);
        Ok(())
    }
}

impl Drop for Muxer {
    fn drop(&mut self) {
        let deadline = Instant::now() + LINGER;
        for (_, connection) in &mut self.connections {
            connection.linger(deadline);
        }
    }
}
