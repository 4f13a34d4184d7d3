//! The figures of one comparison.

use std::fmt;

use ringlet_bench_support::report::median;
use ringlet_benches::{Goal, Ratio};
use ringlet_virtqueue::Layout;

use crate::comparison::{Contender, Sample};

pub struct Row {
    pub contender: Contender,
    /// One for each round.
    pub samples: Vec<Sample>,
}

pub struct Outcome {
    pub title: String,
    pub rows: Vec<Row>,
    pub target: Option<f64>,
}

impl Row {
    fn rates(&self) -> Vec<f64> {
        self.samples.iter().map(|sample| sample.per_second).collect()
    }

    fn median_of(&self, figure: impl Fn(&Sample) -> Option<f64>) -> Option<f64> {
        median(self.samples.iter().filter_map(figure))
    }

    pub fn median_rate(&self) -> f64 {
        median(self.rates().into_iter()).expect("there are rounds")
    }
}

impl Outcome {
    /// One ratio for each peer. A peer that has both layouts meets Ringlet on the same one. Any other
    /// meets Ringlet's default.
    pub fn ratios(&self) -> Vec<Ratio> {
        let (ours, peers): (Vec<_>, Vec<_>) =
            self.rows.iter().partition(|row| row.contender.is_ours);
        let goal = self.target.map_or(Goal::Higher, Goal::AtLeast);
        let against = |peer: &&Row| {
            let layout = if peers.len() > 1 { peer.contender.layout } else { Some(Layout::Packed) };
            let ours = ours.iter().find(|row| row.contender.layout == layout)?;
            Some(Ratio::of_rounds(
                &self.title,
                &peer.contender.label(),
                [&ours.rates(), &peer.rates()],
                goal,
            ))
        };
        peers.iter().filter_map(against).collect()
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
        for row in &self.rows {
            let [low, high] = [f64::min, f64::max].map(|pick| row.rates().into_iter().reduce(pick));
            let [low, high] = [low, high].map(|rate| thousands(rate.unwrap_or_default()));
            let [p50, p99] = [0, 1].map(|index| {
                let latency = row.median_of(|sample| Some(sample.latency_us?[index]));
                latency.map(|latency| format!("{latency:.1}")).unwrap_or_default()
            });
            let cpu = row.median_of(|sample| Some(sample.cpu_ns)).unwrap_or_default();
            let label = row.contender.label();
            let rate = thousands(row.median_rate());
            writeln!(out, "| {label} | {rate} | {low} to {high} | {p50} | {p99} | {cpu:.0} |")?;
        }
        Ok(())
    }
}
