//! Shared directories with a real guest, served by Ringlet and by its peers.

mod comparison;
mod guest;
mod host;
mod report;

use std::env;
use std::sync::Mutex;
use std::time::Duration;

use comparison::{COMPARISONS, Comparison};
use ringlet_bench_support::files::scratch;
use ringlet_bench_support::hosts::Hosts;
use ringlet_bench_support::report::left_out;

fn compare(hosts: &Hosts, comparison: &Comparison) -> String {
    let (present, missing): (Vec<_>, Vec<_>) =
        comparison.contenders.iter().partition(|contender| contender.server.program().is_ok());
    let scratch = scratch();
    let (kernel, initramfs) = guest::prepare(scratch.path(), comparison.is_stock);
    let is_long = [guest::BIG_FILE, guest::COMMON_FILE].contains(&comparison.work);
    let timeout = Duration::from_secs(if is_long { 90 } else { 30 });
    let figures = Mutex::new(Vec::new());
    hosts.repeat(&present, |_, contender| {
        let job = [comparison.title, contender.name];
        let found = hosts.run(job, [&kernel, &initramfs], timeout);
        figures.lock().unwrap().extend(found.into_iter().map(|figure| (*contender, figure)));
    });
    let mut table = report::table(comparison, &figures.into_inner().unwrap());
    for contender in missing {
        table += &left_out(contender.name, contender.server.program().unwrap_err());
    }
    table + "\n"
}

fn main() {
    ringlet_bench_support::init!();
    ringlet_bench_support::host::serve(host::measure);
    if let [_, role, work] = &Vec::from_iter(env::args())[..]
        && role == guest::ROLE
    {
        return guest::main(work);
    }
    let hosts = Hosts::from_arguments().for_busy_guests();
    let wanted = COMPARISONS.iter().filter(|comparison| hosts.wants(comparison.title));
    let tables =
        wanted.map(|comparison| compare(&hosts, comparison)).inspect(|table| eprintln!("{table}"));
    hosts.publish("shares", "Shares", &tables.collect::<String>());
}
