//! The load generator: a driver that keeps a number of requests in flight, and polls for answers.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ringlet_test_driver::Driver;
use ringlet_test_driver::ring::Buffer;
use ringlet_vhost_user::frontend::{Kind, Remote};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, VolatileSlice};

use crate::comparison::{Measurement, RUN, Sample, WARM_UP};
use crate::host::PAGE;
use crate::server::Running;
use crate::usage::Usage;

/// Each request in flight has its own area of guest memory. The area starts with the headers, and
/// has the indirect table and the data at these offsets.
const TABLE: u64 = 256;
pub const DATA: usize = 2 * PAGE as usize;
/// The size of the memory that [`Driver::reserve`] returns.
const BLOCK: usize = 2 << 20;
/// A server that is silent for this long is stuck.
pub const TIMEOUT: Duration = Duration::from_secs(30);

/// A buffer at an offset in a request's area.
pub const fn readable(offset: usize, len: usize) -> Buffer {
    Buffer { address: offset as u64, len: len as u32, writable: false }
}

pub const fn writable(offset: usize, len: usize) -> Buffer {
    Buffer { writable: true, ..readable(offset, len) }
}

/// One kind of request.
pub trait Workload {
    const QUEUE: usize;
    const DATA_PAGES: usize = 1;

    fn device() -> Kind;

    /// Does any setup that the first request needs.
    fn begin(driver: &mut Driver) -> Self;

    /// Writes a request into `area`. Returns the first 8 bytes that its data must have on
    /// completion.
    fn fill(&mut self, area: &VolatileSlice) -> u64;

    /// The buffers of the last request, split as Linux splits them.
    fn buffers(&self) -> &[Buffer];
}

/// A workload on a started device.
pub struct Load<W> {
    workload: W,
    driver: Driver,
    _remote: Remote,
}

/// A request in flight.
#[derive(Clone, Copy)]
struct InFlight {
    area: usize,
    expected: u64,
    sent: Instant,
}

impl<W: Workload> Load<W> {
    pub fn attach(server: &Running) -> Self {
        let (mut driver, _remote) = server.attach(W::device());
        let workload = W::begin(&mut driver);
        driver.ring(W::QUEUE).disable_interrupts();
        Self { workload, driver, _remote }
    }

    /// Keeps `depth` requests in flight for `time`, and returns the nanoseconds that each took.
    pub fn run(&mut self, depth: usize, time: Duration) -> Vec<u32> {
        let Self { workload, driver, .. } = self;
        let len = DATA + W::DATA_PAGES * PAGE as usize;
        let blocks: Vec<_> = (0..depth.div_ceil(BLOCK / len)).map(|_| driver.reserve()).collect();
        let starts = blocks
            .iter()
            .flat_map(|(_, start)| (0..BLOCK / len).map(move |index| start + (index * len) as u64));
        let starts: Vec<_> = starts.take(depth).collect();
        let memory = blocks[0].0.mapping();
        let areas: Vec<_> = starts
            .iter()
            .map(|&start| memory.get_slice(GuestAddress(start), len).unwrap())
            .collect();
        for area in &areas {
            area.copy_from(&vec![0u8; len]);
        }
        let mut free: Vec<_> = (0..depth).collect();
        let mut buffers = Vec::new();
        let mut in_flight = vec![None; 1 << 16];
        let mut latencies = Vec::with_capacity(1 << 26);
        let deadline = Instant::now() + time;
        loop {
            let now = Instant::now();
            let idle = free.len();
            while now < deadline && !free.is_empty() {
                let area = free.pop().unwrap();
                let expected = workload.fill(&areas[area]);
                let base = starts[area];
                buffers.clear();
                buffers.extend(
                    workload
                        .buffers()
                        .iter()
                        .map(|buffer| Buffer { address: base + buffer.address, ..*buffer }),
                );
                let table = (buffers.len() > 1).then_some(base + TABLE);
                let id = driver.ring(W::QUEUE).add(&buffers, table).unwrap();
                in_flight[usize::from(id)] = Some(InFlight { area, expected, sent: now });
            }
            if free.len() < idle {
                driver.kick(W::QUEUE);
            }

            let mut completed_at = None;
            while let Some(used) = driver.ring(W::QUEUE).take_used() {
                let InFlight { area, expected, sent } =
                    in_flight[usize::from(used.id)].take().unwrap();
                latencies.push((*completed_at.get_or_insert_with(Instant::now) - sent).as_nanos() as u32);
                let found = areas[area].load::<u64>(DATA, Relaxed).unwrap();
                assert_eq!(found, expected, "the server gave wrong data");
                free.push(area);
            }
            if now >= deadline && free.len() == depth {
                return latencies;
            }
            assert!(now < deadline + TIMEOUT, "the server is stuck");
        }
    }
}

/// Measures servers under `W`.
pub fn measurement<W: Workload>(depth: usize) -> Measurement {
    Box::new(move |_, server| {
        let mut load = Load::<W>::attach(server);
        let pid = server.daemon.child.id();
        load.run(depth, WARM_UP);
        let before = Usage::of(pid).cpu;
        let start = Instant::now();
        let latencies = load.run(depth, RUN);
        let time = start.elapsed();
        let count = latencies.len() as u64;
        Sample::new(count, time, Usage::of(pid).cpu - before).with_latencies(latencies)
    })
}
