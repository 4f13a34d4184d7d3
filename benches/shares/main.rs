//! Shared directories with a real guest, served by Ringlet and by its peers.

mod comparison;
mod guest;
#[path = "../guests/mod.rs"]
mod guests;
mod host;
mod report;

use std::env;
use std::sync::Mutex;
use std::time::Duration;

use comparison::{COMPARISONS, Comparison};
use guests::files::scratch;
use guests::hosts::Hosts;
use guests::report::left_out;

fn compare(hosts: &Hosts, comparison: &Comparison) -> String {
    let (present, missing): (Vec<_>, Vec<_>) =
        comparison.contenders.iter().partition(|it| it.server.program().is_ok());
    let scratch = scratch();
    let (kernel, initramfs) = guest::prepare(scratch.path(), comparison.is_stock);
    let is_long = [guest::BIG_FILE, guest::COMMON_FILE].contains(&comparison.work);
    let patience = Duration::from_secs(if is_long { 90 } else { 30 });
    let figures = Mutex::new(Vec::new());
    hosts.repeat(&present, |_, contender| {
        let job = [comparison.title, contender.name];
        let found = hosts.run(job, [&kernel, &initramfs], patience);
        figures.lock().unwrap().extend(found.into_iter().map(|figure| (*contender, figure)));
    });
    let mut table = report::table(comparison, &figures.into_inner().unwrap());
    for contender in missing {
        table += &left_out(contender.name, contender.server.program().unwrap_err());
    }
    table + "\n"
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
    hosts.publish("shares", "Shares", &tables.collect::<String>());
}
