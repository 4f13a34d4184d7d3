//! Acts as the guest's driver and as the transport for one device.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ringlet_devices::{Activation, Active, DEFAULT_POLL, Fault, GuestDevice, QueueSetup};
use ringlet_state::device::DeviceState;
use ringlet_sys::event;
use ringlet_sys::event::EventFd;
use ringlet_virtqueue::{Layout, Memory, features};
use rustix::event::{PollFd, PollFlags, poll};
use vm_memory::{Bytes, GuestAddress};

use crate::regions::Regions;
use crate::ring::{self, Buffer, DriverRing};

/// A device that takes this long is stuck.
const TIMEOUT: Duration = Duration::from_secs(30);
/// Each request gets a block of guest memory of this size, for its indirect table and its buffers.
const BLOCK_SIZE: u64 = 2 << 20;
const BLOCKS: u64 = 2048;

/// A request that the device has completed.
pub struct Completion {
    /// What [`Driver::submit`] returned.
    pub id: u16,
    /// The bytes that the device says it wrote.
    pub data: Vec<u8>,
}

struct Queue {
    ring: Box<dyn DriverRing>,
    setup: QueueSetup,
    /// The block and the writable buffers of each request in flight, by its id.
    requests: HashMap<u16, (u64, Vec<Buffer>)>,
}

impl Queue {
    fn kick(&mut self) {
        if self.ring.needs_kick() {
            event::signal(&self.setup.kick).unwrap();
        }
    }
}

/// A running device and its virtqueues. Dropping the driver resets the device.
///
/// The driver kicks only when the device asks for that, and sleeps until it is interrupted. So a
/// lost notification shows as a stuck device.
pub struct Driver {
    active: Option<Box<dyn Active>>,
    activation: Activation,
    memory: Memory,
    features: u64,
    queues: Vec<Queue>,
    free_blocks: Vec<u64>,
    fault: Arc<EventFd>,
    /// The device's shared memory.
    pub regions: Arc<Regions>,
}

fn wait_for(event: &EventFd, timeout: Duration) -> bool {
    let timeout = timeout.try_into().unwrap();
    rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(event, PollFlags::IN)], Some(&timeout)))
        .unwrap();
    event::take(event)
}

impl Driver {
    /// Starts `device` with all of its own features, and with `ring_features`.
    pub fn start(device: &dyn GuestDevice, ring_features: u64) -> Self {
        let offered = device.describe(Layout::Packed).features;
        Self::with_features(device, offered & (ring_features | !features::ALL))
    }

    /// Starts `device` with exactly these features.
    pub fn with_features(device: &dyn GuestDevice, features: u64) -> Self {
        let memory = crate::shared_memory(((BLOCKS + 1) * BLOCK_SIZE) as usize);
        let mut next_ring = 4096;
        let mut new_queue = |&size| {
            let config;
            (config, next_ring) = ring::place(next_ring, size, 64);
            let kick = event::new().unwrap();
            let interrupt = event::new().unwrap();
            Queue {
                ring: ring::new(&memory, &config, features),
                setup: QueueSetup::new(config, kick, interrupt),
                requests: HashMap::new(),
            }
        };
        let queues: Vec<_> =
            device.describe(Layout::Packed).queue_sizes.iter().map(&mut new_queue).collect();
        let regions = Arc::new(Regions::new(&device.describe(Layout::Packed).regions, &memory));
        let fault = event::new().unwrap();
        let on_fault = fault.clone();
        let activation = Activation {
            memory: memory.clone(),
            features,
            queues: queues.iter().map(|queue| Some(queue.setup.clone())).collect(),
            mapper: (!regions.is_empty()).then(|| regions.clone() as _),
            poll: *DEFAULT_POLL,
            on_fault: Arc::new(move |_| event::signal(&on_fault).unwrap()),
            saved: None,
            starts_suspended: false,
        };
        Self {
            active: Some(device.activate(activation.clone()).unwrap()),
            activation,
            memory,
            features,
            queues,
            free_blocks: (1..=BLOCKS).map(|block| block * BLOCK_SIZE).collect(),
            fault,
            regions,
        }
    }

    /// Submits a request, and returns its id. The chain has a descriptor for each slice in
    /// `readable`, and then a device-writable descriptor for each length in `writable`.
    pub fn submit(&mut self, queue: usize, readable: &[&[u8]], writable: &[u32]) -> u16 {
        let block = self.free_blocks.pop().expect("too many requests are outstanding");
        let count = readable.len() + writable.len();
        let mut next = block + 16 * count as u64;
        let mut place = |bytes: &[u8], writable| {
            self.memory.mapping().write_slice(bytes, GuestAddress(next)).unwrap();
            let buffer = Buffer { address: next, len: bytes.len() as u32, writable };
            // Leave a gap, which catches a device that treats the buffers as contiguous.
            next += u64::from(buffer.len) + 3;
            buffer
        };
        let mut buffers: Vec<_> = readable.iter().map(|bytes| place(bytes, false)).collect();
        buffers.extend(writable.iter().map(|&len| place(&vec![0xaa; len as usize], true)));
        assert!(next <= block + BLOCK_SIZE, "the request is too large");

        let table = (count > 1 && self.features & features::INDIRECT != 0).then_some(block);
        let queue = &mut self.queues[queue];
        let id = queue.ring.add(&buffers, table).expect("the ring is full");
        queue.requests.insert(id, (block, buffers.split_off(readable.len())));
        queue.kick();
        id
    }

    /// Waits up to `timeout` for the next completion.
    pub fn wait_within(&mut self, queue: usize, timeout: Duration) -> Option<Completion> {
        let queue = &mut self.queues[queue];
        let used = loop {
            if let Some(used) = queue.ring.take_used() {
                break used;
            }
            if !queue.ring.enable_interrupts(0) && !wait_for(&queue.setup.interrupt, timeout) {
                return None;
            }
            queue.ring.disable_interrupts();
        };
        let (block, buffers) = queue.requests.remove(&used.id).unwrap();
        self.free_blocks.push(block);
        let mut data = Vec::new();
        for buffer in buffers {
            let len = (buffer.len as usize).min(used.len as usize - data.len());
            let at = GuestAddress(buffer.address);
            self.memory.mapping().write_all_volatile_to(at, &mut data, len).unwrap();
        }
        assert_eq!(data.len(), used.len as usize, "the used length exceeds the buffers");
        Some(Completion { id: used.id, data })
    }

    /// Waits for the next completion.
    pub fn wait(&mut self, queue: usize) -> Completion {
        self.wait_within(queue, TIMEOUT).expect("the device completed nothing")
    }

    /// Makes a request on an idle queue, and returns what the device wrote.
    pub fn request(&mut self, queue: usize, readable: &[&[u8]], writable: &[u32]) -> Vec<u8> {
        let id = self.submit(queue, readable, writable);
        let completion = self.wait(queue);
        assert_eq!(completion.id, id);
        completion.data
    }

    /// Reserves 2 MiB of guest memory for the caller. Returns the memory, and the address of that
    /// block.
    pub fn reserve(&mut self) -> (Memory, u64) {
        (self.memory.clone(), self.free_blocks.pop().unwrap())
    }

    /// Direct access to a ring, for a caller that has its own buffers and collects its own
    /// completions.
    pub fn ring(&mut self, queue: usize) -> &mut dyn DriverRing {
        &mut *self.queues[queue].ring
    }

    /// Kicks the device for the requests added through [`ring`](Self::ring), if the device asks for
    /// kicks.
    pub fn kick(&mut self, queue: usize) {
        self.queues[queue].kick();
    }

    /// Has the device serve only the first `count` queues.
    pub fn use_queues(&mut self, count: usize) {
        self.active.as_mut().unwrap().use_queues(count).unwrap();
    }

    /// Saves the device's state, and resumes the device.
    pub fn save(&mut self) -> std::io::Result<DeviceState> {
        let active = self.active.as_mut().unwrap();
        let state = active.suspend();
        active.resume().unwrap();
        state
    }

    /// Saves the device's state, stops the device, and unmaps what it had mapped in its regions.
    pub fn take_device(&mut self) -> DeviceState {
        let state = self.active.take().unwrap().suspend().unwrap();
        self.regions.empty();
        state
    }

    /// Resets the device, without clearing the rings.
    pub fn stop(&mut self) {
        self.active = None;
    }

    /// Activates `device` with the state from [`take_device`](Self::take_device).
    pub fn restore(&mut self, device: &dyn GuestDevice, state: DeviceState) -> Result<(), Fault> {
        self.active = Some(device.activate(self.activation.clone().after(state))?);
        Ok(())
    }

    /// Waits until the device says that it needs a reset.
    pub fn expect_fault(&self) {
        assert!(wait_for(&self.fault, TIMEOUT), "the device reported no fault");
    }
}
