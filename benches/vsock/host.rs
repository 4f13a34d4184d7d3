//! The host's program, which gives the guest its orders and takes the measurements.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

use crate::contender::CONTENDERS;
use crate::guest::{Buffers, CONNECT, ECHO, Order, RECEIVE, SEND};
use crate::guests::host::{Host, report};
use crate::vmm::{Running, Stream};

/// The sizes that have targets.
pub const KEY_SIZES: [u32; 3] = [64, 4 << 10, 64 << 10];
pub const ECHO_SIZE: u32 = 64;
/// How long each task should take. It spans ten of the scheduler's ticks.
const TIME: Duration = Duration::from_millis(40);

/// One task's outcome. Its unit is a write, a round trip or a connection.
#[derive(Deserialize, Serialize)]
pub struct Figure {
    pub task: u32,
    pub size: u32,
    pub per_second: f64,
    pub cpu_percent: f64,
    pub exits_each: f64,
    pub interrupts_each: f64,
    /// The median and the 99th percentile of round trips.
    pub latency_us: Option<[f64; 2]>,
}

struct Session {
    running: Running,
    stream: Box<dyn Stream>,
    buffers: Buffers,
}

impl Session {
    fn time(&mut self, order @ Order { task, size, count }: Order) -> Figure {
        let Self { running: Running { meter, listener, .. }, stream, buffers } = self;
        let mut latencies = Vec::with_capacity(if task == ECHO { count as usize } else { 0 });
        let cost = meter.measure(|| {
            stream.write_all(order.as_bytes()).unwrap();
            buffers.receive(stream, 1, u32::from(task == RECEIVE || task == ECHO));
            match task {
                SEND => buffers.receive(stream, size, count),
                RECEIVE => buffers.send(stream, size, count),
                ECHO => latencies.extend((0..count).map(|_| {
                    let start = Instant::now();
                    buffers.send(stream, size, 1);
                    buffers.receive(stream, size, 1);
                    start.elapsed()
                })),
                _ => (0..count).for_each(|_| buffers.send(&mut listener(), size, 1)),
            }
            stream.flush().unwrap();
            buffers.receive(stream, 1, u32::from(task == RECEIVE || task == CONNECT));
        });
        latencies.sort();
        let percentile = |it: usize| latencies[latencies.len() * it / 100].as_secs_f64() * 1e6;
        Figure {
            task,
            size,
            per_second: f64::from(count) / cost.time.as_secs_f64(),
            cpu_percent: 100.0 * cost.cpu.div_duration_f64(cost.time),
            exits_each: cost.exits as f64 / f64::from(count),
            interrupts_each: cost.interrupts as f64 / f64::from(count),
            latency_us: (task == ECHO).then(|| [50, 99].map(percentile)),
        }
    }

    /// Warms up, which also shows how often the task fits in the time.
    fn figure(&mut self, task: u32, size: u32) -> Figure {
        let count = if task == SEND || task == RECEIVE { ((2 << 20) / size).min(256) } else { 50 };
        let warm_up = self.time(Order { task, size, count });
        let count = (warm_up.per_second * TIME.as_secs_f64()).ceil() as u32;
        self.time(Order { task, size, count })
    }
}

pub fn measure((label, quick): (String, bool), host: &Host) {
    let contender = CONTENDERS.iter().find(|it| it.label() == label).unwrap();
    let mut running = Running::start(contender.vmm);
    let mut session = Session { stream: (running.listener)(), running, buffers: Buffers::new() };
    // The first touch of each page costs far more than any later one.
    for task in [SEND, RECEIVE] {
        session.time(Order { task, size: 64 << 10, count: 256 });
    }
    let sizes = (5..=19).map(|order| 1 << order).filter(|size| !quick || KEY_SIZES.contains(size));
    let streams = sizes.flat_map(|size| [(SEND, size), (RECEIVE, size)]);
    let tasks = streams.chain([(ECHO, ECHO_SIZE), (CONNECT, 1)]).skip(host.reported);
    tasks.for_each(|(task, size)| report(&session.figure(task, size)));
}
