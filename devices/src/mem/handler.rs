//! Serves the driver's requests to plug and unplug blocks.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use rangemap::RangeSet;
use ringlet_state::device::MemState;
use ringlet_state::{decode, encode, malformed};
use ringlet_virtqueue::{Chain, Memory, Ring};
use zerocopy::{FromBytes, IntoBytes};

use super::{BLOCK_SIZE, State};
use crate::balloon::{ExpectedContents, Ram, Reclaim};
use crate::runtime::{Fault, Handler, Poller, Queue};

const PLUG: u16 = 0;
const UNPLUG: u16 = 1;
const UNPLUG_ALL: u16 = 2;
const QUERY: u16 = 3;

const ACK: u16 = 0;
const NACK: u16 = 1;
const ERROR: u16 = 3;

const PLUGGED: u16 = 0;
const UNPLUGGED: u16 = 1;
const MIXED: u16 = 2;

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Request {
    kind: u16,
    _padding: [u16; 3],
    address: u64,
    blocks: u16,
    _more_padding: [u16; 3],
}

pub(super) struct MemHandler {
    state: Arc<Mutex<State>>,
    ram: Ram,
}

impl State {
    fn is_usable(&self, range: &Range<u64>) -> bool {
        let is_aligned =
            range.start.is_multiple_of(BLOCK_SIZE) && range.end.is_multiple_of(BLOCK_SIZE);
        is_aligned
            && self.region.start <= range.start
            && range.start < range.end
            && range.end <= self.usable_end
    }

    fn state_of(&self, range: &Range<u64>) -> u16 {
        match (self.plugged.overlaps(range), self.plugged.gaps(range).next()) {
            (true, None) => PLUGGED,
            (true, Some(_)) => MIXED,
            (false, _) => UNPLUGGED,
        }
    }
}

impl MemHandler {
    pub(super) fn new(state: Arc<Mutex<State>>, memory: Memory) -> Self {
        Self { state, ram: Ram { memory, reclaim: Reclaim::Eager } }
    }

    /// Returns the response's type, and the blocks' state if that was asked for.
    fn execute(&self, Request { kind, address, blocks, .. }: Request) -> (u16, u16) {
        let mut state = self.state.lock();
        let len = u64::from(blocks) * BLOCK_SIZE;
        let range = address..address.saturating_add(len);
        let freed = match (kind, state.is_usable(&range).then(|| state.state_of(&range))) {
            (QUERY, Some(found)) => return (ACK, found),
            (PLUG, Some(UNPLUGGED)) if state.plugged_size + len > state.requested_size => {
                return (NACK, 0);
            }
            (PLUG, Some(UNPLUGGED)) => {
                state.plugged.insert(range);
                state.plugged_size += len;
                return (ACK, 0);
            }
            (UNPLUG, Some(PLUGGED)) => {
                state.plugged.remove(range.clone());
                state.plugged_size -= len;
                range
            }
            (UNPLUG_ALL, _) => {
                state.plugged.clear();
                state.plugged_size = 0;
                state.region.start..state.usable_end
            }
            _ => return (ERROR, 0),
        };
        drop(state);
        self.ram.release(&mut vec![freed], ExpectedContents::Anything);
        (ACK, 0)
    }
}

impl Handler<1> for MemHandler {
    fn process<R: Ring>(&mut self, [queue]: &mut [Queue<R>; 1], _: &Poller) -> Result<(), Fault> {
        let mut chain = Chain::default();
        while queue.pop(&mut chain)? {
            let request = chain.readable().take();
            let (kind, blocks_state) = request.map_or((ERROR, 0), |request| self.execute(request));
            let written = chain.writable().copy_from([kind, 0, 0, 0, blocks_state].as_bytes());
            queue.complete(&chain, written);
        }
        Ok(())
    }

    fn save(&mut self) -> io::Result<Vec<u8>> {
        let state = self.state.lock();
        Ok(encode(&MemState::from_iter(state.plugged.iter().map(|range| [range.start, range.end]))))
    }

    fn load(&mut self, saved: &[u8]) -> io::Result<()> {
        let mut state = self.state.lock();
        let mut plugged = RangeSet::new();
        for [start, end] in decode::<MemState>(saved)? {
            if !state.is_usable(&(start..end)) {
                return Err(malformed("plugged memory lies outside its region"));
            }
            plugged.insert(start..end);
        }
        state.plugged_size = plugged.iter().map(|range| range.end - range.start).sum();
        state.plugged = plugged;
        Ok(())
    }
}
