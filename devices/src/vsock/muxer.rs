//! Multiplexes all connections over the receive and the transmit virtqueue.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use ringlet_state::vsock::VsockState;
use ringlet_state::{decode, encode};
use ringlet_sys::warn_limited;
use ringlet_virtqueue::Ring;
use rustix::event::epoll::EventFlags;
use zerocopy::{FromBytes, IntoBytes};

use super::Optimizations;
use super::host::Host;
use super::packet::{HOST_CID, Header, OP_REQUEST, OP_RST, OP_RW, Packet};
use super::receive_buffers::ReceiveBuffers;
use super::table::Table;
use crate::runtime::{Fault, Handler, Poller, Queue};

/// While this many resets wait for receive buffers, the transmit virtqueue is not served.
const MAX_PENDING_RESETS: usize = 1024;
/// A batch of the guest's packets ends at either limit.
const BATCH_PACKETS: usize = 128;
const BATCH_BYTES: usize = 128 << 10;
/// The most turns that connections get in one round, so that a fast sender on the host can't delay
/// the guest's packets.
const MAX_TURNS: usize = 64;

pub(super) struct Muxer {
    guest_cid: u64,
    optimizations: Optimizations,
    table: Table,
    events: Vec<(u32, EventFlags)>,
    /// Resets for packets that belong to no connection.
    pending_resets: VecDeque<Header>,
    batch: Vec<Packet>,
    receive_buffers: ReceiveBuffers,
    /// Whether the last round stopped at [`MAX_TURNS`].
    has_more_to_receive: bool,
}

impl Muxer {
    pub(super) fn new(
        guest_cid: u64,
        has_seqpacket: bool,
        host: Arc<Host>,
        optimizations: Optimizations,
    ) -> Self {
        Self {
            guest_cid,
            optimizations,
            table: Table::new(host, has_seqpacket),
            events: Vec::new(),
            pending_resets: VecDeque::new(),
            batch: Vec::new(),
            receive_buffers: ReceiveBuffers::default(),
            has_more_to_receive: false,
        }
    }

    /// Handles a batch of the guest's packets, and returns whether there may be more.
    fn transmit(&mut self, queue: &mut Queue<impl Ring>, poller: &Poller) -> Result<bool, Fault> {
        let limit = if self.optimizations.gathered_writes { BATCH_PACKETS } else { 1 };
        let mut batch = std::mem::take(&mut self.batch);
        let (packets, is_full) = pop_batch(queue, &mut batch, limit)?;
        for run in packets.chunk_by(Packet::is_continued_by) {
            if run[0].header.src_cid == self.guest_cid {
                self.on_guest_packets(run, poller);
            } else {
                queue.count_error();
                warn_limited!("dropped a vsock packet without a valid header");
            }
        }
        for packet in packets {
            queue.complete(&packet.chain, 0);
        }
        self.batch = batch;
        Ok(is_full)
    }

    /// Handles one packet, or a run of data packets for one connection.
    fn on_guest_packets(&mut self, packets: &[Packet], poller: &Poller) {
        let first @ Packet { header, .. } = &packets[0];
        let is_for_host = header.dst_cid == HOST_CID;
        if is_for_host && let Some(index) = self.table.find(first.ports()) {
            let connection = &mut self.table.connections[index];
            connection.on_guest_packets(packets);
            if !self.optimizations.lazy_credit && header.op == OP_RW {
                connection.request_credit_update();
            }
            self.table.refresh(index, poller);
        } else if header.op != OP_RST
            && !(is_for_host && header.op == OP_REQUEST && self.table.open(first, poller))
        {
            self.pending_resets.push_back(header.reset());
        }
    }

    /// Fills the guest's receive buffers, and returns whether there may be more to deliver.
    fn receive(&mut self, queue: &mut Queue<impl Ring>, poller: &Poller) -> Result<bool, Fault> {
        while !self.pending_resets.is_empty() && self.receive_buffers.fill(queue, 1)? {
            if let Some(reset) = self.pending_resets.pop_front() {
                self.receive_buffers.deliver(queue, reset);
            }
        }
        for _ in 0..MAX_TURNS {
            if !self.table.has_scheduled() || !self.receive_buffers.fill(queue, 1)? {
                return Ok(false);
            }
            let Some(index) = self.table.next_scheduled() else { continue };
            let connection = &mut self.table.connections[index];
            let wanted =
                if self.optimizations.scattered_reads { connection.read_size() } else { 1 };
            self.receive_buffers.fill(queue, wanted)?;
            if let Some(header) = connection.next_packet(self.receive_buffers.buffers(wanted)) {
                let header = Header { src_cid: HOST_CID, dst_cid: self.guest_cid, ..header };
                self.receive_buffers.deliver(queue, header);
                // Publish now, so that the guest handles this packet while more is read. The guest
                // then also learns of a close before the host's peer does.
                queue.publish()?;
            }
            self.table.refresh(index, poller);
        }
        Ok(true)
    }
}

/// Returns the packets, and whether a limit ended the batch.
fn pop_batch<'a>(
    queue: &mut Queue<impl Ring>,
    batch: &'a mut Vec<Packet>,
    limit: usize,
) -> Result<(&'a [Packet], bool), Fault> {
    let mut count = 0;
    let mut bytes = 0;
    while count < limit && bytes < BATCH_BYTES {
        if count == batch.len() {
            batch.push(Packet::default());
        }
        let packet = &mut batch[count];
        if !queue.pop(&mut packet.chain)? {
            return Ok((&batch[..count], false));
        }
        packet.parse();
        count += 1;
        bytes += packet.header.len as usize;
    }
    Ok((&batch[..count], true))
}

impl Handler<2> for Muxer {
    fn start(&mut self, poller: &Poller) -> io::Result<()> {
        self.table.watch(poller)
    }

    fn on_event(&mut self, token: u32, events: EventFlags) {
        self.events.push((token, events));
    }

    fn process<R: Ring>(
        &mut self,
        [receive, transmit]: &mut [Queue<R>; 2],
        poller: &Poller,
    ) -> Result<(), Fault> {
        // Handle the connections' events first. A listener's event may create a connection that
        // reuses a closed one's index.
        self.events.sort_unstable_by_key(|&(token, _)| token);
        for (token, events) in self.events.drain(..) {
            self.table.on_event(token, events, poller);
        }
        // Alternate between the virtqueues, so that the guest gets credit updates while it is still
        // sending.
        loop {
            let has_more = self.pending_resets.len() >= MAX_PENDING_RESETS
                || self.transmit(transmit, poller)?;
            self.has_more_to_receive = self.receive(receive, poller)?;
            if !has_more || self.pending_resets.len() >= MAX_PENDING_RESETS {
                break;
            }
            transmit.publish()?;
        }
        self.table.retry_listeners(poller);
        Ok(())
    }

    fn has_work(&mut self) -> bool {
        self.has_more_to_receive
    }

    fn finish<R: Ring>(&mut self, [receive, _]: &mut [Queue<R>; 2]) {
        self.receive_buffers.release(receive);
    }

    /// The restored device resets each connection with a packet. The transport reset event would
    /// race with new connections, and a vhost-user backend doesn't have the event queue.
    fn save(&mut self) -> io::Result<Vec<u8>> {
        let open = self.table.connections.iter().filter(|(_, connection)| !connection.is_closed());
        let addressed = |header| Header { src_cid: HOST_CID, dst_cid: self.guest_cid, ..header };
        let resets = open.map(|(_, connection)| addressed(connection.reset()));
        let resets: Vec<_> = self.pending_resets.iter().copied().chain(resets).collect();
        Ok(encode(&VsockState {
            next_port: self.table.next_port,
            resets: resets.as_bytes().into(),
        }))
    }

    fn load(&mut self, saved: &[u8]) -> io::Result<()> {
        let VsockState { next_port, resets } = decode(saved)?;
        let resets = resets.chunks(size_of::<Header>()).flat_map(Header::read_from_bytes);
        self.pending_resets =
            resets.map(|header| Header { op: OP_RST, len: 0, ..header }).collect();
        self.table.next_port = next_port;
        Ok(())
    }
}
