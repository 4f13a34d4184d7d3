//! The load generator: a driver that keeps a number of requests in flight, and polls for answers.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ringlet_test_driver::Driver;
use ringlet_test_driver::ring::Buffer;
use ringlet_vhost_user::frontend::{Kind, Remote};
use ringlet_virtqueue::Memory;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, VolatileSlice};

use crate::comparison::{Contender, Sample};
use crate::host::PAGE;
use crate::server::{Running, Server};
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
    memory: Memory,
    /// The guest address of each request's area.
    starts: Vec<u64>,
    /// By buffer ID.
    in_flight: Vec<Option<InFlight>>,
    /// The nanoseconds that each request of the last run took.
    latencies: Vec<u32>,
}

/// A request in flight.
#[derive(Clone, Copy)]
struct InFlight {
    area: usize,
    expected: u64,
    sent: Instant,
}

impl<W: Workload> Load<W> {
    const AREA_LEN: usize = DATA + W::DATA_PAGES * PAGE as usize;

    /// A load that keeps `depth` requests in flight.
    pub fn attach(server: &Running, depth: usize) -> Self {
        let (mut driver, _remote) = server.attach(W::device());
        let workload = W::begin(&mut driver);
        driver.ring(W::QUEUE).disable_interrupts();
        let per_block = BLOCK / Self::AREA_LEN;
        let blocks: Vec<_> = (0..depth.div_ceil(per_block)).map(|_| driver.reserve()).collect();
        let memory = blocks[0].0.clone();
        let start_of =
            |area: usize| blocks[area / per_block].1 + (area % per_block * Self::AREA_LEN) as u64;
        let starts: Vec<_> = (0..depth).map(start_of).collect();
        for &start in &starts {
            memory.mapping().write_slice(&vec![0; Self::AREA_LEN], GuestAddress(start)).unwrap();
        }
        let latencies = Vec::with_capacity(1 << 26);
        Self {
            workload,
            driver,
            _remote,
            memory,
            starts,
            in_flight: vec![None; 1 << 16],
            latencies,
        }
    }

    /// Submits requests for `time`, and waits for the last of them.
    pub fn run(&mut self, time: Duration) {
        let Self { workload, driver, memory, starts, in_flight, latencies, .. } = self;
        let slice =
            |&start| memory.mapping().get_slice(GuestAddress(start), Self::AREA_LEN).unwrap();
        let areas: Vec<_> = starts.iter().map(slice).collect();
        let depth = areas.len();
        let mut free: Vec<_> = (0..depth).collect();
        let mut buffers = Vec::new();
        latencies.clear();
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
                return;
            }
            assert!(now < deadline + TIMEOUT, "the server is stuck");
        }
    }
}

/// The servers under `W`.
pub fn contenders<W: Workload + 'static>(servers: Vec<Server>, depth: usize) -> Vec<Contender> {
    Contender::for_servers(servers, move |_, server| {
        let mut load = Load::<W>::attach(server, depth);
        let pid = server.daemon.child.id();
        Box::new(move |time| {
            let before = Usage::of(pid).cpu;
            let start = Instant::now();
            load.run(time);
            let time = start.elapsed();
            let cpu = Usage::of(pid).cpu.saturating_sub(before);
            Sample::new(load.latencies.len() as u64, time, cpu).with_latencies(&mut load.latencies)
        })
    })
}
