//! The host's role, which sends requests to the guest and takes the measurements.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

use crate::contender::CONTENDERS;
use crate::guest::{Buffers, CONNECT, ECHO, RECEIVE, Request, SEND};
use crate::vmm::{Running, Stream};
use ringlet_bench_support::host::{Host, report};

/// The sizes that have targets.
pub const KEY_SIZES: [u32; 3] = [64, 4 << 10, 64 << 10];
pub const ECHO_SIZE: u32 = 64;
/// How long each task should take: ten scheduler ticks.
const TASK_TIME: Duration = Duration::from_millis(40);

/// One task's result. The rates are per write, round trip or connection.
#[derive(Deserialize, Serialize)]
pub struct Figure {
    pub task: u32,
    pub size: u32,
    pub per_second: f64,
    pub cpu_percent: f64,
    pub exits_each: f64,
    pub interrupts_each: Option<f64>,
    /// The median and the 99th percentile of round trips.
    pub latency_us: Option<[f64; 2]>,
}

struct Session {
    running: Running,
    stream: Box<dyn Stream>,
    buffers: Buffers,
}

impl Session {
    fn time(&mut self, request @ Request { task, size, count }: Request) -> Figure {
        let Self { running: Running { meter, listener, .. }, stream, buffers } = self;
        let mut latencies = Vec::with_capacity(if task == ECHO { count as usize } else { 0 });
        let cost = meter.measure(|| {
            stream.write_all(request.as_bytes()).unwrap();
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
                _ => {
                    for _ in 0..count {
                        buffers.send(&mut listener(), size, 1);
                    }
                }
            }
            stream.flush().unwrap();
            buffers.receive(stream, 1, u32::from(task == RECEIVE || task == CONNECT));
        });
        latencies.sort();
        let percentile =
            |percent: usize| latencies[latencies.len() * percent / 100].as_secs_f64() * 1e6;
        Figure {
            task,
            size,
            per_second: f64::from(count) / cost.time.as_secs_f64(),
            cpu_percent: 100.0 * cost.cpu.div_duration_f64(cost.time),
            exits_each: cost.exits as f64 / f64::from(count),
            interrupts_each: cost.interrupts.map(|total| total as f64 / f64::from(count)),
            latency_us: (task == ECHO).then(|| [50, 99].map(percentile)),
        }
    }

    /// Measures a task after a warm-up, which also shows how many repetitions fit in `TASK_TIME`.
    fn figure(&mut self, task: u32, size: u32) -> Figure {
        let count = if task == SEND || task == RECEIVE { ((2 << 20) / size).min(256) } else { 50 };
        let warm_up = self.time(Request { task, size, count });
        let count = (warm_up.per_second * TASK_TIME.as_secs_f64()).ceil() as u32;
        self.time(Request { task, size, count })
    }
}

pub fn measure((label, quick): (String, bool), host: &Host) {
    let contender = CONTENDERS.iter().find(|contender| contender.label() == label).unwrap();
    let mut running = Running::start(contender.vmm);
    let mut session = Session { stream: (running.listener)(), running, buffers: Buffers::new() };
    // The first touch of each page costs far more than any later one.
    for task in [SEND, RECEIVE] {
        session.time(Request { task, size: 64 << 10, count: 256 });
    }
    let sizes = (5..=19).map(|shift| 1 << shift).filter(|size| !quick || KEY_SIZES.contains(size));
    let streams = sizes.flat_map(|size| [(SEND, size), (RECEIVE, size)]);
    let tasks = streams.chain([(ECHO, ECHO_SIZE), (CONNECT, 1)]).skip(host.reported);
    for (task, size) in tasks {
        report(&session.figure(task, size));
    }
}
