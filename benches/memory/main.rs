//! What guests cost their host in memory, under Ringlet and under Cloud Hypervisor.
//!
//! `--hardware` wants a quiet machine.

mod chart;
mod comparison;
mod guest;
#[path = "../guests/mod.rs"]
mod guests;
mod host;

use std::env;
use std::sync::Mutex;
use std::time::Duration;

use comparison::{COMPARISONS, Comparison, Contender};
use guests::files::scratch;
use guests::hosts::Hosts;
use guests::report::{self, median};
use host::Outcome;

fn measure(hosts: &Hosts, comparison: &Comparison) -> Vec<(&'static Contender, Outcome)> {
    let present: Vec<_> =
        comparison.contenders.iter().filter(|it| it.vmm.program().is_ok()).collect();
    let (mut hosts, is_timed) = (hosts.clone(), comparison.work != guest::READ_ROOT);
    hosts.counts_instructions &= is_timed;
    let patience = Duration::from_secs(if is_timed { 240 } else { 600 });
    let outcomes = Mutex::new(Vec::new());
    hosts.repeat(&present, |_, contender| {
        let scratch = scratch();
        let (kernel, initramfs) = guest::prepare(scratch.path(), contender.is_stock);
        let job = [comparison.title, contender.name];
        let outcome = hosts.run(job, [&kernel, &initramfs], patience).pop().unwrap();
        outcomes.lock().unwrap().push((*contender, outcome));
    });
    outcomes.into_inner().unwrap()
}

fn table(comparison: &Comparison, outcomes: &[(&Contender, Outcome)]) -> String {
    let Comparison { title, contenders, columns, target, .. } = comparison;
    let middle = |contender: &Contender, column: usize| {
        let runs = outcomes.iter().filter(|(who, _)| who.name == contender.name);
        median(runs.map(|(_, outcome)| outcome.figures[column]))
    };
    let rows = contenders.iter().map(|contender| {
        let cells = (0..columns.len()).map(|column| match middle(contender, column) {
            Some(figure) => format!("{figure:.2}"),
            None => format!("`{}` is not on PATH", contender.vmm.program().unwrap_err()),
        });
        (contender.name, cells)
    });
    let mut table = format!("## {title}\n\n{}", report::table(columns, rows));
    let (first, last) = (&contenders[0], &contenders[contenders.len() - 1]);
    if let Some((ours, theirs)) = middle(first, 0).zip(middle(last, 0)) {
        let (ratio, column) = (theirs / ours, columns[0]);
        let verdict = if ratio >= *target { "met" } else { "missed" };
        table += &format!(
            "\n- {column}, last row over first: {ratio:.3}x (target {target}x, {verdict})\n"
        );
    }
    table
}

fn compare(hosts: &Hosts, comparison: &Comparison) -> String {
    let outcomes = measure(hosts, comparison);
    let first_course = |contender: &'static Contender| {
        let (_, outcome) = outcomes.iter().find(|(who, _)| who.name == contender.name)?;
        (!outcome.course.is_empty()).then_some((contender.name, &outcome.course[..]))
    };
    let courses: Vec<_> = comparison.contenders.iter().filter_map(first_course).collect();
    if !courses.is_empty() {
        report::save("memory.svg", &chart::draw(&courses));
    }
    table(comparison, &outcomes) + "\n"
}

fn main() {
    guests::host::serve(host::measure);
    if let [_, role, work] = &Vec::from_iter(env::args())[..]
        && role == guest::ROLE
    {
        return guest::main(work);
    }
    let hosts = Hosts::from_arguments();
    let wanted = COMPARISONS.iter().filter(|it| hosts.wants(it.title));
    let tables = wanted.map(|it| compare(&hosts, it)).inspect(|table| eprintln!("{table}"));
    hosts.publish("memory", "Memory", &tables.collect::<String>());
}
