//! The driver's end of a virtqueue.

mod packed;
mod split;

use std::collections::VecDeque;

use ringlet_virtqueue::{Layout, Memory, RingConfig, features};
use vm_memory::{Bytes, GuestAddress};

const NEXT: u16 = 1;
const WRITE: u16 = 2;
const INDIRECT: u16 = 4;

/// The buffer of one descriptor.
#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    /// The guest address.
    pub address: u64,
    /// The length in bytes.
    pub len: u32,
    /// Whether the device writes it.
    pub writable: bool,
}

impl Buffer {
    fn flags(&self, has_next: bool) -> u16 {
        u16::from(self.writable) * WRITE + u16::from(has_next) * NEXT
    }
}

/// A completed request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Used {
    /// What [`DriverRing::add`] returned.
    pub id: u16,
    /// How much the device wrote.
    pub len: u32,
}

/// The driver's end of a virtqueue in either layout.
pub trait DriverRing: Send {
    /// Makes a request available and returns its id, or `None` if the ring is too full. With a
    /// `table` address, the request is indirect: its descriptors go there, and it takes one ring
    /// entry.
    fn add(&mut self, buffers: &[Buffer], table: Option<u64>) -> Option<u16>;

    /// Whether the device wants a kick for the requests added since the last call.
    fn needs_kick(&mut self) -> bool;

    /// The next completion.
    fn take_used(&mut self) -> Option<Used>;

    /// Asks for an interrupt once `skip + 1` more ring entries are used. A `skip` other than 0
    /// needs the event index. Returns true if a completion is already waiting.
    fn enable_interrupts(&mut self, skip: u16) -> bool;

    /// Asks for no interrupts.
    fn disable_interrupts(&mut self);
}

/// Lays out a ring of `size` entries at `address`, with each area aligned to `alignment`. Returns
/// the ring and its end address.
pub fn place(address: u64, size: u16, alignment: u64) -> (RingConfig, u64) {
    let entries = u64::from(size);
    let driver_area = (address + 16 * entries).next_multiple_of(alignment);
    let device_area = (driver_area + 6 + 2 * entries).next_multiple_of(alignment);
    let end = (device_area + 6 + 8 * entries).next_multiple_of(alignment);
    (RingConfig { size, descriptors: address, driver_area, device_area }, end)
}

/// The driver for a zeroed ring, in the layout that `features` select.
pub fn new(memory: &Memory, config: &RingConfig, features: u64) -> Box<dyn DriverRing> {
    match Layout::negotiated(features) {
        Layout::Packed => Box::new(packed::Packed::new(memory, config, features)),
        Layout::Split => Box::new(split::Split::new(memory, config, features)),
    }
}

/// Writes an indirect table. `word` gives the second 64-bit word of each descriptor.
fn write_table(
    memory: &Memory,
    table: u64,
    buffers: &[Buffer],
    word: impl Fn(usize, &Buffer) -> u64,
) -> Buffer {
    for (index, buffer) in buffers.iter().enumerate() {
        let at = GuestAddress(table + 16 * index as u64);
        memory.mapping().write_obj([buffer.address, word(index, buffer)], at).unwrap();
    }
    Buffer { address: table, len: 16 * buffers.len() as u32, writable: false }
}

/// Tracks the requests in flight, and expands an in-order batch into single completions.
struct Outstanding {
    /// For each id, the request's number of ring descriptors and its writable length.
    requests: Vec<Option<(u16, u32)>>,
    /// The ids in the order of submission, if that is the order of completion.
    order: Option<VecDeque<u16>>,
    /// The used entry that stands for the batch being read.
    batch: Option<Used>,
}

impl Outstanding {
    fn new(size: u16, accepted: u64) -> Self {
        let order = (accepted & features::IN_ORDER != 0).then(VecDeque::new);
        Self { requests: vec![None; size.into()], order, batch: None }
    }

    fn add(&mut self, id: u16, descriptors: usize, buffers: &[Buffer]) {
        let mut writable_len = 0;
        if let Some(order) = &mut self.order {
            order.push_back(id);
            writable_len =
                buffers.iter().filter(|buffer| buffer.writable).map(|buffer| buffer.len).sum();
        }
        self.requests[usize::from(id)] = Some((descriptors as u16, writable_len));
    }

    /// The next completion and its number of descriptors. `read` fetches the next used entry.
    fn take(&mut self, read: impl FnOnce() -> Option<Used>) -> Option<(Used, u16)> {
        let entry = self.batch.take().or_else(read)?;
        let id = self.order.as_mut().map_or(entry.id, |order| order.pop_front().unwrap());
        let (descriptors, writable_len) =
            self.requests[usize::from(id)].take().expect("the device completed an unknown id");
        if id == entry.id {
            return Some((entry, descriptors));
        }
        self.batch = Some(entry);
        Some((Used { id, len: writable_len }, descriptors))
    }
}
