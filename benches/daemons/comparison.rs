//! Runs one workload against several contenders in turn.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};
use ringlet_bench_support::report::median;
use ringlet_virtqueue::Layout;

use crate::host::Host;
use crate::outcome::{Outcome, Row};
use crate::server::{Running, Server, is_installed};

pub const WARM_UP: Duration = Duration::from_millis(40);
const RUN: Duration = Duration::from_millis(120);
/// Each round has a new process for every contender.
const ROUNDS: usize = 12;
/// A peer's settings first compete for this many rounds, and only the fastest goes on.
const TRIAL_ROUNDS: usize = 3;

#[derive(Clone, Copy)]
pub struct Sample {
    pub per_second: f64,
    /// The median and the 99th percentile, if the load generator measures latency.
    pub latency_us: Option<[f64; 2]>,
    /// The server's CPU time for each unit of work, including its polling.
    pub cpu_ns: f64,
}

impl Sample {
    pub fn new(count: u64, time: Duration, cpu: Duration) -> Self {
        let count = count as f64;
        let cpu_ns = cpu.as_nanos() as f64;
        Self { per_second: count / time.as_secs_f64(), latency_us: None, cpu_ns: cpu_ns / count }
    }

    pub fn with_latencies(self, nanoseconds: &mut [u32]) -> Self {
        let count = nanoseconds.len();
        let percentile = |percent: usize| {
            f64::from(*nanoseconds.select_nth_unstable(count * percent / 100).1) / 1e3
        };
        Self { latency_us: (count > 0).then(|| [50, 99].map(percentile)), ..self }
    }
}

/// A started contender. Each call puts it under load for about that long.
pub type Session = Box<dyn FnMut(Duration) -> Sample>;

/// The load is dropped first, or it would report the loss of its server.
struct Served {
    load: Session,
    _server: Running,
}

impl Served {
    fn run(&mut self, time: Duration) -> Sample {
        (self.load)(time)
    }
}

pub struct Contender {
    pub name: String,
    /// `None` for a contender that has no virtqueue.
    pub layout: Option<Layout>,
    pub is_ours: bool,
    /// The programs that must be on `PATH`.
    pub programs: Vec<&'static str>,
    pub start: Box<dyn Fn(&Host) -> Session>,
}

impl Contender {
    /// Each of the servers, under the load that `attach` connects to it.
    pub fn for_servers(
        servers: Vec<Server>,
        attach: impl Fn(&Host, &Running) -> Session + 'static,
    ) -> Vec<Self> {
        let attach = Rc::new(attach);
        let contender = |server: Server| {
            let attach = attach.clone();
            Self {
                name: server.name.clone(),
                layout: Some(server.layout),
                is_ours: server.is_ours,
                programs: vec![server.program],
                start: Box::new(move |host| {
                    let _server = server.start(host);
                    let mut served = Served { load: attach(host, &_server), _server };
                    Box::new(move |time| served.run(time))
                }),
            }
        };
        servers.into_iter().map(contender).collect()
    }

    pub fn label(&self) -> String {
        match self.layout {
            Some(layout) => format!("{}, {}", self.name, format!("{layout:?}").to_lowercase()),
            None => self.name.clone(),
        }
    }

    fn missing_programs(&self) -> impl Iterator<Item = &'static str> {
        self.programs.iter().copied().filter(|program| !is_installed(program))
    }

    fn measure(&self, host: &Host) -> Sample {
        let mut session = (self.start)(host);
        session(WARM_UP);
        let sample = session(RUN);
        assert!(sample.per_second > 0.0, "{} did nothing", self.label());
        sample
    }
}

/// Returns each contender's samples. They take turns, so that drift in the machine's speed affects
/// all of them alike.
fn take_turns(host: &Host, contenders: &[Contender], rounds: usize) -> Vec<Vec<Sample>> {
    let mut samples = vec![Vec::new(); contenders.len()];
    for _ in 0..rounds {
        for (samples, contender) in samples.iter_mut().zip(contenders) {
            samples.push(contender.measure(host));
        }
    }
    samples
}

fn fastest(host: &Host, mut settings: Vec<Contender>) -> Option<Contender> {
    if settings.len() < 2 {
        return settings.pop();
    }
    let samples = take_turns(host, &settings, TRIAL_ROUNDS);
    let rates = samples.iter().filter_map(|runs| median(runs.iter().map(|run| run.per_second)));
    let (_, fastest) = rates.zip(settings).max_by(|one, other| one.0.total_cmp(&other.0))?;
    Some(fastest)
}

pub struct Comparison {
    pub title: String,
    pub contenders: Vec<Contender>,
    /// The rate to reach, as a multiple of the peer's.
    pub target: Option<f64>,
}

impl Comparison {
    /// Has Criterion time Ringlet's daemon, so that commits can be compared. Returns whether
    /// Criterion's filter selects this comparison.
    pub fn record(&self, host: &Host, criterion: &mut Criterion) -> bool {
        let mut group = criterion.benchmark_group(&self.title);
        group.throughput(Throughput::Elements(1)).sampling_mode(SamplingMode::Flat);
        let mut is_selected = false;
        for contender in self.contenders.iter().filter(|contender| contender.is_ours) {
            let mut session = None;
            // A session runs for a time, so a count is converted with the latest rate.
            let mut rate = 1e5;
            group.bench_function(BenchmarkId::from_parameter(contender.label()), |bencher| {
                is_selected = true;
                let session = session.get_or_insert_with(|| (contender.start)(host));
                bencher.iter_custom(|count| {
                    let time = Duration::from_secs_f64(count as f64 / rate);
                    rate = session(time.max(Duration::from_millis(5))).per_second.max(1.0);
                    Duration::from_secs_f64(count as f64 / rate)
                });
            });
        }
        is_selected
    }

    /// Removes the contenders that can't run, and returns the programs that they lack.
    pub fn leave_out_missing(&mut self) -> BTreeSet<&'static str> {
        let missing = self.contenders.iter().flat_map(Contender::missing_programs).collect();
        self.contenders.retain(|contender| contender.missing_programs().next().is_none());
        missing
    }

    /// Sets Ringlet's daemon beside the peer's fastest setting for each ring layout.
    pub fn run(self, host: &Host) -> Outcome {
        let Self { title, contenders, target } = self;
        let (mut finalists, mut peers): (Vec<_>, Vec<_>) =
            contenders.into_iter().partition(|contender| contender.is_ours);
        for layout in [Some(Layout::Packed), Some(Layout::Split), None] {
            let settings = peers.extract_if(.., |peer| peer.layout == layout).collect();
            finalists.extend(fastest(host, settings));
        }
        let samples = take_turns(host, &finalists, ROUNDS);
        let rows = finalists.into_iter().zip(samples);
        Outcome {
            title,
            rows: rows.map(|(contender, samples)| Row { contender, samples }).collect(),
            target,
        }
    }
}
