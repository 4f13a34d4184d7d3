//! A request, as the host addresses of its buffers.

use std::sync::Arc;

use crate::buffers::{Segment, Window};
use crate::device_memory::NOWHERE;
use crate::memory::Region;
use crate::{DeviceMemory, Error, Memory, Readable, Writable};

/// Drivers put more descriptors in an indirect table than a small ring has. They get this many.
const MIN_DESCRIPTOR_LIMIT: usize = 1024;

/// The most descriptors that one request may have in a ring of `size`.
#[inline]
pub(crate) fn descriptor_limit(size: u16) -> usize {
    usize::from(size).max(MIN_DESCRIPTOR_LIMIT)
}

/// What a ring needs to complete a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ticket {
    pub(crate) id: u16,
    /// How far the ring advances for this request.
    pub(crate) slots: u16,
    pub(crate) writable_len: u32,
    /// Where the journal has the request, if there is one.
    pub(crate) record: u16,
}

impl Ticket {
    /// The driver's name for the request.
    pub fn id(&self) -> u16 {
        self.id
    }

    /// How far the ring advanced for the request.
    pub fn slots(&self) -> u16 {
        self.slots
    }

    /// Whether a later request's used entry may stand for this one in an in-order batch. The
    /// specification allows that for any that is used in full, but DPDK looks for their lengths.
    #[inline]
    pub(crate) fn needs_no_entry(&self) -> bool {
        self.writable_len == 0
    }
}

/// A request: bytes for the device to read, then room for it to write.
///
/// Pop into the same chain again and again, and nothing is allocated per request.
#[derive(Default)]
pub struct Chain {
    segments: Vec<Segment>,
    readable_segments: usize,
    readable_len: u32,
    ticket: Ticket,
    /// Keeps `segments` mapped.
    memory: Option<Memory>,
    /// The region of `memory` that held the last buffer, and most likely holds the next.
    region: Region,
    all_readable: bool,
    /// Whether any segment is not in RAM.
    is_fragile: bool,
    /// Keeps those segments' addresses reserved.
    devices: Vec<Arc<dyn DeviceMemory>>,
}

impl Chain {
    /// A chain that takes every buffer as readable, for a queue that the device never writes to.
    pub fn all_readable() -> Self {
        Self { all_readable: true, ..Self::default() }
    }

    /// What [`Ring::complete`](crate::Ring::complete) takes.
    #[inline]
    pub fn ticket(&self) -> Ticket {
        self.ticket
    }

    #[inline]
    pub(crate) fn ticket_mut(&mut self) -> &mut Ticket {
        &mut self.ticket
    }

    /// The device-readable buffers, as one run of bytes.
    #[inline]
    pub fn readable(&self) -> Readable<'_> {
        let segments = &self.segments[..self.readable_segments];
        Readable(Window::new(segments, self.readable_len as usize, self.is_fragile))
    }

    /// The device-writable buffers, as one run of bytes.
    #[inline]
    pub fn writable(&self) -> Writable<'_> {
        let segments = &self.segments[self.readable_segments..];
        Writable(Window::new(segments, self.ticket.writable_len as usize, self.is_fragile))
    }

    /// Empties the chain. It stays empty unless the builder finishes.
    #[inline(always)]
    pub(crate) fn build<'a>(&'a mut self, memory: &'a Memory) -> ChainBuilder<'a> {
        self.segments.clear();
        (self.readable_segments, self.readable_len, self.ticket) = (0, 0, Ticket::default());
        if self.is_fragile || !self.memory.as_ref().is_some_and(|held| held.is(memory)) {
            self.hold_only(memory);
        }
        ChainBuilder { chain: self, memory, readable_segments: 0, readable_len: 0, writable_len: 0 }
    }

    #[cold]
    fn hold_only(&mut self, memory: &Memory) {
        (self.memory, self.region) = (Some(memory.clone()), Region::default());
        self.is_fragile = false;
        self.devices.clear();
    }

    #[cold]
    fn push_elsewhere(&mut self, memory: &Memory, address: u64, len: u64) -> Result<(), Error> {
        let unmapped = Error::Unmapped { address, len };
        let end = address.checked_add(len).ok_or(unmapped)?;
        if len > 0 && memory.region_of(address).is_none() {
            let host = self.hold_device(memory, address, len).ok_or(unmapped)?;
            self.segments.push(Segment { host, len: len as usize });
            self.is_fragile = true;
            return Ok(());
        }
        let mut next = address;
        while next < end {
            self.region = memory.region_of(next).ok_or(unmapped)?;
            let len = self.region.bytes_from(next).min(end - next);
            let host = self.region.translate(next, len).ok_or(unmapped)?;
            self.segments.push(Segment { host, len: len as usize });
            next += len;
        }
        Ok(())
    }

    /// Returns the host address of a buffer that is not in RAM.
    fn hold_device(&mut self, memory: &Memory, address: u64, len: u64) -> Option<usize> {
        let Some((device, host)) = memory.device_of(address, len) else {
            return memory.is_incomplete().then_some(NOWHERE);
        };
        if !self.devices.iter().any(|held| Arc::ptr_eq(held, &device)) {
            device.prepare();
            self.devices.push(device);
        }
        Some(host)
    }
}

pub(crate) struct ChainBuilder<'a> {
    chain: &'a mut Chain,
    memory: &'a Memory,
    readable_segments: usize,
    readable_len: u64,
    writable_len: u64,
}

impl ChainBuilder<'_> {
    #[inline(always)]
    pub(crate) fn push(&mut self, address: u64, len: u32, writable: bool) -> Result<(), Error> {
        match self.chain.region.translate(address, len.into()) {
            Some(host) => self.chain.segments.push(Segment { host, len: len as usize }),
            None => self.chain.push_elsewhere(self.memory, address, len.into())?,
        }
        if writable && !self.chain.all_readable {
            self.writable_len += u64::from(len);
        } else if self.writable_len == 0 {
            self.readable_len += u64::from(len);
            self.readable_segments = self.chain.segments.len();
        } else {
            return Err(Error::Order);
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn finish(self, id: u16, slots: u16) -> Result<(), Error> {
        if self.readable_len + self.writable_len > u32::MAX.into() {
            return Err(Error::Chain);
        }
        self.chain.readable_segments = self.readable_segments;
        self.chain.readable_len = self.readable_len as u32;
        self.chain.ticket = Ticket { id, slots, writable_len: self.writable_len as u32, record: 0 };
        Ok(())
    }
}

/// A request that came by another way than a ring, in buffers of its own.
pub struct HeapChain {
    chain: Chain,
    request: Vec<u8>,
    reply: Vec<u8>,
}

impl HeapChain {
    /// One with `room` bytes for the reply.
    pub fn new(room: usize) -> Self {
        Self { chain: Chain::default(), request: Vec::new(), reply: vec![0; room] }
    }

    /// Makes `request` the readable part. The borrow keeps both buffers where they are.
    pub fn fill(&mut self, request: &[u8]) -> &Chain {
        request.clone_into(&mut self.request);
        let segments = [&mut self.request, &mut self.reply].map(|buffer| Segment {
            host: buffer.as_mut_ptr().expose_provenance(),
            len: buffer.len().min(u32::MAX as usize),
        });
        segments[..].clone_into(&mut self.chain.segments);
        self.chain.readable_segments = 1;
        self.chain.readable_len = segments[0].len as u32;
        self.chain.ticket.writable_len = segments[1].len as u32;
        &self.chain
    }

    /// The first `len` bytes that were written.
    pub fn reply(&mut self, len: usize) -> &[u8] {
        &self.reply[..len.min(self.reply.len())]
    }
}
