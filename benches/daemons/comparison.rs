//! Runs one workload against several servers in turn, and tabulates their figures.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use ringlet_virtqueue::Layout;

use crate::host::Host;
use crate::server::{Running, Server, is_installed};

pub const WARM_UP: Duration = Duration::from_millis(200);
pub const RUN: Duration = Duration::from_millis(500);
/// Each figure is the median of this many runs, each with a new server process.
const RUNS: usize = 9;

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
        assert!(count > 0, "the server did nothing");
        let count = count as f64;
        let cpu_ns = cpu.as_nanos() as f64;
        Self { per_second: count / time.as_secs_f64(), latency_us: None, cpu_ns: cpu_ns / count }
    }

    pub fn with_latencies(self, mut nanoseconds: Vec<u32>) -> Self {
        let count = nanoseconds.len();
        let percentile = |percent: usize| {
            f64::from(*nanoseconds.select_nth_unstable(count * percent / 100).1) / 1e3
        };
        Self { latency_us: (count > 0).then(|| [50, 99].map(percentile)), ..self }
    }
}

/// Puts a server under load once.
pub type Measurement = Box<dyn Fn(&Host, &Running) -> Sample>;

pub struct Comparison {
    pub title: String,
    pub servers: Vec<Server>,
    pub measure: Measurement,
    /// The external load generator, if there is one.
    pub load_program: Option<&'static str>,
    /// The rate to reach on packed rings, as a multiple of the fastest peer's.
    pub target: Option<f64>,
}

pub struct Row {
    pub server: Server,
    pub median: Sample,
    /// The lowest and the highest rate.
    pub range: [f64; 2],
}

pub struct Outcome {
    pub title: String,
    pub rows: Vec<Row>,
    missing: BTreeSet<&'static str>,
    target: Option<f64>,
}

impl Comparison {
    pub fn run(self, host: &Host) -> Outcome {
        let Self { title, mut servers, measure, load_program, target } = self;
        let programs = |server: &Server| load_program.into_iter().chain([server.program]);
        let missing: BTreeSet<_> =
            servers.iter().flat_map(programs).filter(|program| !is_installed(program)).collect();
        servers.retain(|server| !programs(server).any(|program| missing.contains(program)));

        // The servers take turns, so that drift in the machine's speed affects all of them alike.
        let mut samples = vec![Vec::new(); servers.len()];
        for _ in 0..RUNS {
            for (samples, server) in samples.iter_mut().zip(&servers) {
                samples.push(measure(host, &server.start(host)));
            }
        }
        let rows =
            servers.into_iter().zip(samples).map(|(server, samples)| Row::new(server, &samples));
        Outcome { title, rows: rows.collect(), missing, target }
    }
}

impl Row {
    fn new(server: Server, samples: &[Sample]) -> Self {
        let sorted = |figure: &dyn Fn(&Sample) -> Option<f64>| {
            let mut values: Vec<_> = samples.iter().filter_map(figure).collect();
            values.sort_by(f64::total_cmp);
            values
        };
        let rates = sorted(&|sample| Some(sample.per_second));
        let latency =
            |index: usize| sorted(&|sample| Some(sample.latency_us?[index])).get(RUNS / 2).copied();
        let median = Sample {
            per_second: rates[RUNS / 2],
            latency_us: latency(0).zip(latency(1)).map(Into::into),
            cpu_ns: sorted(&|sample| Some(sample.cpu_ns))[RUNS / 2],
        };
        Self { server, median, range: [rates[0], rates[RUNS - 1]] }
    }
}

impl Outcome {
    fn fastest(&self, among: impl Fn(&Server) -> bool) -> Option<f64> {
        let rows = self.rows.iter().filter(|row| among(&row.server));
        rows.map(|row| row.median.per_second).reduce(f64::max)
    }
}

pub fn thousands(rate: f64) -> String {
    format!("{:.*}", usize::from(rate < 1e5), rate / 1e3)
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "## {}\n", self.title)?;
        writeln!(
            out,
            "| Server | Thousands a second | Range | p50, µs | p99, µs | CPU for each, ns |"
        )?;
        writeln!(out, "| --- | --- | --- | --- | --- | --- |")?;
        for Row { server, median, range: [low, high] } in &self.rows {
            let [rate, low, high] = [median.per_second, *low, *high].map(thousands);
            let latency =
                median.latency_us.map_or("|".into(), |[p50, p99]| format!("{p50:.1} | {p99:.1}"));
            let label = server.label();
            let cpu = median.cpu_ns;
            writeln!(out, "| {label} | {rate} | {low} to {high} | {latency} | {cpu:.0} |")?;
        }
        writeln!(out)?;

        let ours = |layout| self.fastest(|server| server.is_ours && server.layout == layout);
        let peer = self.fastest(|server| !server.is_ours);
        for (other, rate, target) in
            [("the fastest peer", peer, self.target), ("split", ours(Layout::Split), Some(1.0))]
        {
            let Some(ratio) =
                ours(Layout::Packed).zip(rate).map(|(packed, other_rate)| packed / other_rate)
            else {
                continue;
            };
            let verdict = |target| {
                format!(
                    " (target {target:.1}x, {})",
                    if ratio >= target { "met" } else { "missed" }
                )
            };
            writeln!(
                out,
                "- Packed against {other}: {ratio:.2}x{}",
                target.map(verdict).unwrap_or_default()
            )?;
        }
        for program in &self.missing {
            writeln!(out, "- Left out: `{program}` is not on PATH")?;
        }
        Ok(())
    }
}
