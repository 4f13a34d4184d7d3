//! The memory device (virtio 1.2, section 5.15), through which a guest's RAM grows and shrinks.

mod handler;

use std::ops::Range;
use std::sync::Arc;

use handler::MemHandler;
use parking_lot::Mutex;
use rangemap::RangeSet;
use virtio_bindings::virtio_ids::VIRTIO_ID_MEM;
use zerocopy::{Immutable, IntoBytes};

use crate::roles;
use crate::runtime::{Activation, Device, LiveConfig, Notify, Worker};

/// The unit in which memory is plugged. Unplugging then splits no huge page.
pub const BLOCK_SIZE: u64 = ringlet_sys::HUGE_PAGE_SIZE;

#[derive(Immutable, IntoBytes)]
#[repr(C)]
struct Config {
    block_size: u64,
    _node_and_padding: u64,
    address: u64,
    region_size: u64,
    usable_region_size: u64,
    plugged_size: u64,
    requested_size: u64,
}

#[derive(Default)]
struct State {
    region: Range<u64>,
    /// The guest may plug the blocks below this address.
    usable_end: u64,
    requested_size: u64,
    /// Guest physical addresses. They stay plugged across a reset.
    plugged: RangeSet<u64>,
    plugged_size: u64,
    notify: Option<Notify>,
}

/// Manages one region of guest memory, of which nothing is plugged at first. Clones share their state.
#[derive(Clone)]
pub struct Mem(Arc<Mutex<State>>);

impl Mem {
    /// `region` is in guest physical addresses, and whole blocks.
    pub fn new(region: Range<u64>) -> Self {
        Self(Arc::new(Mutex::new(State { usable_end: region.start, region, ..Default::default() })))
    }

    /// Asks the guest to have `size` bytes plugged, all below `usable_end`, which must never fall.
    pub fn request(&self, size: u64, usable_end: u64) {
        let mut state = self.0.lock();
        state.requested_size = size;
        state.usable_end = usable_end;
        if let Some(notify) = &state.notify {
            notify();
        }
    }

    /// How many bytes the guest has plugged.
    pub fn plugged_size(&self) -> u64 {
        self.0.lock().plugged_size
    }
}

impl LiveConfig for Mem {
    fn read(&self) -> Vec<u8> {
        let state = self.0.lock();
        let config = Config {
            block_size: BLOCK_SIZE,
            _node_and_padding: 0,
            address: state.region.start,
            region_size: state.region.end - state.region.start,
            usable_region_size: state.usable_end - state.region.start,
            plugged_size: state.plugged_size,
            requested_size: state.requested_size,
        };
        config.as_bytes().to_vec()
    }

    fn reset(&self, notify: Notify) {
        self.0.lock().notify = Some(notify);
    }
}

impl Device for Mem {
    fn id(&self) -> u32 {
        VIRTIO_ID_MEM
    }

    /// `VIRTIO_MEM_F_UNPLUGGED_INACCESSIBLE` is left out, since older drivers would have to fail.
    fn features(&self) -> u64 {
        0
    }

    fn queue_sizes(&self) -> Vec<u16> {
        vec![16]
    }

    fn config(&self) -> Vec<u8> {
        self.read()
    }

    fn live_config(&self) -> Option<&dyn LiveConfig> {
        Some(self)
    }

    fn workers(&self, activation: &Activation) -> Vec<Worker> {
        let handler = MemHandler::new(self.0.clone(), activation.memory.clone());
        vec![Worker::new("virtio-mem", [0], handler).in_role(roles::STORAGE)]
    }
}
