//! The load generator: a driver that keeps a number of requests in flight, and polls for answers.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ringlet_test_driver::Driver;
use ringlet_test_driver::ring::Buffer;
use ringlet_vhost_user::frontend::{Kind, Remote};
use ringlet_virtqueue::Memory;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, VolatileSlice};

use crate::comparison::{Contest, RUN, Sample, WARM_UP};
use crate::host::PAGE;
use crate::server::Running;
use crate::usage::Usage;

/// Each request in flight has a page for its headers and its table, and a page for data.
const SLOT: usize = 2 * PAGE as usize;
pub const DATA: usize = PAGE as usize;
const TABLE: u64 = 256;
/// A server that is silent for this long is stuck.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// A buffer within a slot.
pub const fn readable(offset: usize, len: usize) -> Buffer {
    Buffer { address: offset as u64, len: len as u32, writable: false }
}

pub const fn writable(offset: usize, len: usize) -> Buffer {
    Buffer { writable: true, ..readable(offset, len) }
}

/// One kind of request.
pub trait Workload {
    const QUEUE: usize;
    /// The request's buffers, cut as Linux cuts them.
    const BUFFERS: &[Buffer];

    fn device() -> Kind;

    /// Does what must come before the first request.
    fn begin(driver: &mut Driver) -> Self;

    /// Writes a request. Returns the word with which the slot's data must then begin.
    fn fill(&mut self, slot: &VolatileSlice) -> u64;
}

/// A workload on a started device.
pub struct Load<W> {
    workload: W,
    memory: Memory,
    start: u64,
    driver: Driver,
    _remote: Remote,
}

/// A request in flight.
#[derive(Clone, Copy)]
struct Flight {
    slot: usize,
    expected: u64,
    sent: Instant,
}

impl<W: Workload> Load<W> {
    pub fn attach(server: &Running) -> Self {
        let (mut driver, _remote) = server.attach(W::device());
        let (workload, (memory, start)) = (W::begin(&mut driver), driver.reserve());
        driver.ring(W::QUEUE).disable_interrupts();
        Self { workload, memory, start, driver, _remote }
    }

    /// Keeps `depth` requests in flight for `time`, and returns the nanoseconds that each took.
    pub fn run(&mut self, depth: usize, time: Duration) -> Vec<u32> {
        let Self { workload, memory, start, driver, .. } = self;
        let slots = memory.mapping().get_slice(GuestAddress(*start), depth * SLOT).unwrap();
        slots.copy_from(&vec![0u8; slots.len()]);
        let slot_at = |index| slots.subslice(index * SLOT, SLOT).unwrap();
        let (mut free, mut buffers): (Vec<_>, _) = ((0..depth).collect(), Vec::new());
        let mut flights = vec![None; 1 << 16];
        let (mut latencies, deadline) = (Vec::with_capacity(1 << 26), Instant::now() + time);
        loop {
            let (now, idle) = (Instant::now(), free.len());
            while now < deadline && !free.is_empty() {
                let slot = free.pop().unwrap();
                let (expected, base) =
                    (workload.fill(&slot_at(slot)), *start + (slot * SLOT) as u64);
                buffers.clear();
                buffers.extend(
                    W::BUFFERS.iter().map(|it| Buffer { address: base + it.address, ..*it }),
                );
                let table = (buffers.len() > 1).then_some(base + TABLE);
                let id = driver.ring(W::QUEUE).add(&buffers, table).unwrap();
                flights[usize::from(id)] = Some(Flight { slot, expected, sent: now });
            }
            if free.len() < idle {
                driver.kick(W::QUEUE);
            }

            let mut seen = None;
            while let Some(used) = driver.ring(W::QUEUE).take_used() {
                let Flight { slot, expected, sent } = flights[usize::from(used.id)].take().unwrap();
                latencies.push((*seen.get_or_insert_with(Instant::now) - sent).as_nanos() as u32);
                let found = slot_at(slot).load::<u64>(DATA, Relaxed).unwrap();
                assert_eq!(found, expected, "the server gave wrong data");
                free.push(slot);
            }
            if now >= deadline && free.len() == depth {
                return latencies;
            }
            assert!(now < deadline + PATIENCE, "the server is stuck");
        }
    }
}

/// Measures servers under `W`.
pub fn contest<W: Workload>(depth: usize) -> Contest {
    Box::new(move |_, server| {
        let (mut load, pid) = (Load::<W>::attach(server), server.daemon.child.id());
        load.run(depth, WARM_UP);
        let (before, start) = (Usage::of(pid).cpu, Instant::now());
        let latencies = load.run(depth, RUN);
        let (time, count) = (start.elapsed(), latencies.len() as u64);
        Sample::new(count, time, Usage::of(pid).cpu - before).with_latencies(latencies)
    })
}
