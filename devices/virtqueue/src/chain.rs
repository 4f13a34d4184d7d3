//! A descriptor chain, translated to the host addresses of its buffers.

use std::ops::Range;
use std::sync::Arc;

use crate::buffers::{Readable, Segment, Span, Writable};
use crate::device_memory::{DeviceMemory, INVALID_HOST_ADDRESS};
use crate::error::Error;
use crate::memory::{Memory, Region};

/// What a ring needs to complete a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ticket {
    pub(crate) id: u16,
    /// How many ring entries the request takes.
    pub(crate) entries: u16,
    pub(crate) writable_len: u32,
    /// The journal's record of the request's last entry, if there is a journal.
    pub(crate) record: u16,
}

impl Ticket {
    /// The buffer ID, which in a split ring is the index of the head descriptor.
    pub fn id(&self) -> u16 {
        self.id
    }

    /// How many ring entries the request takes: always 1 in a split ring.
    pub fn entries(&self) -> u16 {
        self.entries
    }

    /// Whether, with `VIRTIO_F_IN_ORDER`, a later request's used entry may cover this request too.
    /// The specification allows that for any buffer that is fully used, but DPDK expects a length
    /// for each buffer that was written to.
    #[inline]
    pub(crate) fn can_share_used_entry(&self) -> bool {
        self.writable_len == 0
    }
}

/// A request: device-readable buffers, followed by device-writable buffers.
///
/// Reuse a chain for each pop, and requests cause no allocation.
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
    /// Whether any segment is outside guest RAM.
    has_device_memory: bool,
    /// Keeps the addresses of the segments outside guest RAM reserved.
    devices: Vec<Arc<dyn DeviceMemory>>,
}

impl Chain {
    /// A chain that treats every buffer as readable, for a virtqueue that the device never writes
    /// to.
    pub fn all_readable() -> Self {
        Self { all_readable: true, ..Self::default() }
    }

    /// The value to pass to `Ring::complete`.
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
        Readable(Span::new(segments, self.readable_len as usize, self.has_device_memory))
    }

    /// The device-writable buffers, as one run of bytes.
    #[inline]
    pub fn writable(&self) -> Writable<'_> {
        let segments = &self.segments[self.readable_segments..];
        Writable(Span::new(segments, self.ticket.writable_len as usize, self.has_device_memory))
    }

    /// The guest physical addresses of the device-writable buffers.
    pub fn writable_addresses(&self) -> impl Iterator<Item = Range<u64>> {
        self.segments[self.readable_segments..].iter().filter_map(|segment| {
            let start = self.memory.as_ref()?.guest_address(segment.host)?;
            Some(start..start + segment.len as u64)
        })
    }

    /// Empties the chain. It stays empty unless the builder finishes.
    #[inline(always)]
    pub(crate) fn build<'a>(&'a mut self, memory: &'a Memory) -> ChainBuilder<'a> {
        self.segments.clear();
        self.readable_segments = 0;
        self.readable_len = 0;
        self.ticket = Ticket::default();
        if self.has_device_memory || !self.memory.as_ref().is_some_and(|held| held.is(memory)) {
            self.reset_memory(memory);
        }
        ChainBuilder { chain: self, memory, readable_segments: 0, readable_len: 0, writable_len: 0 }
    }

    /// Makes the chain a request of one descriptor, as most small packets are. If the last request
    /// was like this one, that takes no builder.
    #[inline(always)]
    pub(crate) fn set_single(
        &mut self,
        memory: &Memory,
        id: u16,
        (address, len): (u64, u32),
        writable: bool,
    ) -> Result<(), Error> {
        if let [segment] = &mut self.segments[..]
            && !self.has_device_memory
            && self.memory.as_ref().is_some_and(|held| held.is(memory))
            && let Some(host) = self.region.translate(address, len.into())
        {
            *segment = Segment { host, len: len as usize };
            let is_readable = !writable || self.all_readable;
            self.readable_segments = is_readable.into();
            self.readable_len = if is_readable { len } else { 0 };
            self.ticket =
                Ticket { id, entries: 1, writable_len: len - self.readable_len, record: 0 };
            return Ok(());
        }
        self.build_single(memory, id, (address, len), writable)
    }

    #[inline(never)]
    fn build_single(
        &mut self,
        memory: &Memory,
        id: u16,
        (address, len): (u64, u32),
        writable: bool,
    ) -> Result<(), Error> {
        let mut builder = self.build(memory);
        builder.push(address, len, writable)?;
        builder.finish(id, 1)
    }

    #[cold]
    fn reset_memory(&mut self, memory: &Memory) {
        self.memory = Some(memory.clone());
        self.region = Region::default();
        self.has_device_memory = false;
        self.devices.clear();
    }

    /// Adds a buffer that is not wholly in the cached region: it is in another region, spans
    /// several, or is in device memory.
    #[cold]
    fn push_outside_region(
        &mut self,
        memory: &Memory,
        address: u64,
        len: u64,
    ) -> Result<(), Error> {
        let unmapped = Error::Unmapped { address, len };
        let end = address.checked_add(len).ok_or(unmapped)?;
        if len > 0 && memory.region_of(address).is_none() {
            let host = self.hold_device(memory, address, len).ok_or(unmapped)?;
            self.segments.push(Segment { host, len: len as usize });
            self.has_device_memory = true;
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
            return memory.is_incomplete().then_some(INVALID_HOST_ADDRESS);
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
            None => self.chain.push_outside_region(self.memory, address, len.into())?,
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
    pub(crate) fn finish(self, id: u16, entries: u16) -> Result<(), Error> {
        if self.readable_len + self.writable_len > u32::MAX.into() {
            return Err(Error::Chain);
        }
        self.chain.readable_segments = self.readable_segments;
        self.chain.readable_len = self.readable_len as u32;
        self.chain.ticket =
            Ticket { id, entries, writable_len: self.writable_len as u32, record: 0 };
        Ok(())
    }
}

/// A request that didn't come from a virtqueue, with its buffers on the heap.
pub struct HeapChain {
    chain: Chain,
    request: Vec<u8>,
    reply: Vec<u8>,
}

impl HeapChain {
    /// Creates a chain with `reply_len` writable bytes.
    pub fn new(reply_len: usize) -> Self {
        Self { chain: Chain::default(), request: Vec::new(), reply: vec![0; reply_len] }
    }

    /// Copies `request` into the readable buffer. The returned borrow keeps both buffers from
    /// moving.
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

    /// The first `len` bytes of the writable buffer.
    pub fn reply(&mut self, len: usize) -> &[u8] {
        &self.reply[..len.min(self.reply.len())]
    }
}
