//! What guests cost their host in memory, under Ringlet and under Cloud Hypervisor.
//!
//! `--hardware` needs an otherwise idle machine.

mod chart;
mod comparison;
mod guest;
mod host;

use std::env;
use std::sync::Mutex;
use std::time::Duration;

use comparison::{COMPARISONS, Comparison, Contender};
use host::Outcome;
use ringlet_bench_support::files::scratch;
use ringlet_bench_support::hosts::Hosts;
use ringlet_bench_support::report::{self, median};

fn measure(hosts: &Hosts, comparison: &Comparison) -> Vec<(&'static Contender, Outcome)> {
    let present: Vec<_> =
        comparison.contenders.iter().filter(|contender| contender.vmm.program().is_ok()).collect();
    let mut hosts = hosts.clone();
    let is_timed = comparison.work != guest::READ_ROOT;
    hosts.counts_instructions &= is_timed;
    let timeout = Duration::from_secs(if is_timed { 240 } else { 600 });
    let outcomes = Mutex::new(Vec::new());
    hosts.repeat(&present, |_, contender| {
        let scratch = scratch();
        let (kernel, initramfs) = guest::prepare(scratch.path(), contender.is_stock);
        let job = [comparison.title, contender.name];
        let outcome = hosts.run(job, [&kernel, &initramfs], timeout).pop().unwrap();
        outcomes.lock().unwrap().push((*contender, outcome));
    });
    outcomes.into_inner().unwrap()
}

fn table(comparison: &Comparison, outcomes: &[(&Contender, Outcome)]) -> String {
    let Comparison { title, contenders, columns, target, .. } = comparison;
    let median_of = |contender: &Contender, column: usize| {
        let runs = outcomes.iter().filter(|(other, _)| other.name == contender.name);
        median(runs.map(|(_, outcome)| outcome.figures[column]))
    };
    let rows = contenders.iter().map(|contender| {
        let cells = (0..columns.len()).map(|column| match median_of(contender, column) {
            Some(figure) => format!("{figure:.2}"),
            None => format!("`{}` is not on PATH", contender.vmm.program().unwrap_err()),
        });
        (contender.name, cells)
    });
    let mut table = format!("## {title}\n\n{}", report::table(columns, rows));
    let first = &contenders[0];
    let last = &contenders[contenders.len() - 1];
    if let Some((ours, theirs)) = median_of(first, 0).zip(median_of(last, 0)) {
        let ratio = theirs / ours;
        let column = columns[0];
        let verdict = if ratio >= *target { "met" } else { "missed" };
        table += &format!(
            "\n- {column}, last row over first: {ratio:.3}x (target {target}x, {verdict})\n"
        );
    }
    table
}

fn compare(hosts: &Hosts, comparison: &Comparison) -> String {
    let outcomes = measure(hosts, comparison);
    let first_timeline = |contender: &'static Contender| {
        let (_, outcome) = outcomes.iter().find(|(other, _)| other.name == contender.name)?;
        (!outcome.timeline.is_empty()).then_some((contender.name, &outcome.timeline[..]))
    };
    let timelines: Vec<_> = comparison.contenders.iter().filter_map(first_timeline).collect();
    if !timelines.is_empty() {
        report::save("memory.svg", &chart::draw(&timelines));
    }
    table(comparison, &outcomes) + "\n"
}

fn main() {
    ringlet_bench_support::init!();
    ringlet_bench_support::host::serve(host::measure);
    if let [_, role, work] = &Vec::from_iter(env::args())[..]
        && role == guest::ROLE
    {
        return guest::main(work);
    }
    let hosts = Hosts::from_arguments();
    let wanted = COMPARISONS.iter().filter(|comparison| hosts.wants(comparison.title));
    let tables =
        wanted.map(|comparison| compare(&hosts, comparison)).inspect(|table| eprintln!("{table}"));
    hosts.publish("memory", "Memory", &tables.collect::<String>());
}
