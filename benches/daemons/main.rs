//! Ringlet's vhost-user daemons beside their peers, natively, under one load generator.
//!
//! An argument selects the comparisons whose titles contain it.

mod block;
mod chart;
mod comparison;
mod fs;
mod host;
mod idle;
mod load;
mod net;

mod server;
mod usage;
mod vsock;

use std::env;

use host::Host;
use ringlet_bench_support::report;
use vsock::Work;

fn main() {
    ringlet_bench_support::init!();
    let filter = env::args().skip(1).find(|word| !word.starts_with('-')).unwrap_or_default();
    let host = Host::new();
    let mut text = String::new();
    let mut add = |section: String| {
        println!("{section}");
        text += &(section + "\n");
    };
    add(format!("# Daemons beside their peers\n\n{}\n", host.describe()));

    let storage = [1, 32].map(block::comparison).into_iter().chain(fs::comparisons());
    let streams = [Work::ToHost, Work::ToGuest]
        .map(|work| [64, 4 << 10, 64 << 10].map(|size| vsock::comparison(work, size)));
    let comparisons = (storage.chain(streams.into_iter().flatten()))
        .chain([vsock::comparison(Work::RoundTrips, 64), net::comparison(&host)])
        .chain([false, true].map(|in_order| net::comparison_under_dpdk(&host, in_order)));
    let outcomes: Vec<_> = comparisons
        .filter(|comparison| comparison.title.contains(&filter))
        .map(|comparison| comparison.run(&host))
        .inspect(|outcome| add(outcome.to_string()))
        .collect();
    if idle::TITLE.contains(&filter) {
        add(idle::table(&host));
    }

    report::save("daemons.md", &text);
    report::save("daemons.svg", &chart::draw(&outcomes));
}
