//! Ringlet's vhost-user daemons beside their peers, natively, under one load generator.
//!
//! The arguments are Criterion's. Its filter selects comparisons by their titles.

mod bare_uring;
mod block;
mod chart;
mod comparison;
mod fs;
mod host;
mod idle;
mod load;
mod net;
mod outcome;
mod server;
mod usage;
mod vsock;

use std::collections::BTreeSet;
use std::env;

use comparison::Comparison;
use host::Host;
use outcome::Outcome;
use ringlet_bench_support::report;
use vsock::Work;

fn comparisons(host: &Host) -> Vec<Comparison> {
    let mut all = vec![block::comparison(1), block::comparison(32), block::beside_bare_uring()];
    all.extend(fs::comparisons());
    for work in [Work::ToHost, Work::ToGuest] {
        all.extend([64, 4 << 10, 64 << 10].map(|size| vsock::comparison(work, size)));
    }
    all.extend([vsock::comparison(Work::RoundTrips, 64), net::comparison(host)]);
    all.extend([false, true].map(|in_order| net::comparison_under_dpdk(host, in_order)));
    all
}

fn main() {
    ringlet_bench_support::init!();
    let mut criterion = ringlet_benches::criterion();
    let host = Host::new();
    let mut text = format!("# Daemons beside their peers\n\n{}\n\n", host.describe());
    let mut outcomes = Vec::new();
    let mut missing = BTreeSet::new();
    let mut is_filtered = false;
    for mut comparison in comparisons(&host) {
        missing.append(&mut comparison.leave_out_missing());
        if comparison.contenders.is_empty() {
            continue;
        }
        if !comparison.record(&host, &mut criterion) {
            is_filtered = true;
            continue;
        }
        let outcome = comparison.run(&host);
        println!("\n{outcome}");
        text += &format!("{outcome}\n");
        outcomes.push(outcome);
    }
    criterion.final_summary();

    let mut last_section = String::new();
    if !is_filtered || env::args().any(|word| word == "Idle") {
        last_section = idle::table(&host) + "\n";
    }
    for program in missing {
        last_section += &report::left_out("a peer", program);
    }
    print!("{last_section}");
    report::save("daemons.md", &(text + &last_section));
    report::save("daemons.svg", &chart::draw(&outcomes));
    report::save_ratios(
        "daemons",
        "native",
        &Vec::from_iter(outcomes.iter().flat_map(Outcome::ratios)),
    );
}
