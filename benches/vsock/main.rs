//! vsock with a real guest, under Ringlet and its peers.
//!
//! `--quick` measures three sizes. This program is also the daemon of the rows that strip
//! optimizations.

mod contender;
mod guest;
mod host;
mod report;
mod stripped_daemon;
mod vmm;

use std::env;
use std::process::ExitCode;
use std::sync::Mutex;
use std::time::Duration;

use contender::{CONTENDERS, Vmm};
use report::Report;
use ringlet_bench_support::files::{make_initramfs, scratch};
use ringlet_bench_support::hosts::Hosts;
use ringlet_bench_support::report::{left_out, save};

fn compare(hosts: &Hosts) {
    let wanted = CONTENDERS.iter().filter(|contender| hosts.wants(&contender.label()));
    let (present, missing): (Vec<_>, Vec<_>) =
        wanted.partition(|contender| contender.vmm.program().is_ok());

    eprintln!("Building the guest kernels, unless they are cached");
    let needs_stock = present.iter().any(|contender| !contender.is_patched);
    let stock = needs_stock.then(|| ringlet_kernel::build_unpatched(|_| {}).unwrap());
    let patched = hosts.guest_kernel();
    let scratch = scratch();
    let initramfs = make_initramfs(scratch.path(), include_str!("init.sh"), &[]);
    let report = Mutex::new(Report::new(&present));
    hosts.repeat(&present, |round, contender| {
        let label = contender.label();
        let kernel = stock.as_ref().filter(|_| !contender.is_patched).unwrap_or(&patched);
        // Only the sizes with targets are worth the time of further rounds.
        let is_brief = hosts.quick || round > 0 || matches!(contender.vmm, Vmm::Stripped { .. });
        let figures = hosts.run((label, is_brief), [kernel, &initramfs], Duration::from_secs(20));
        report.lock().unwrap().add(contender, figures);
    });
    let report = report.into_inner().unwrap();
    let mut tables = report.to_string();
    for contender in missing {
        tables += &left_out(contender.label(), contender.vmm.program().unwrap_err());
    }
    hosts.publish("vsock", "vsock, with one vCPU and 256 MiB", &tables);
    save("vsock.svg", &report.chart());
}

fn main() -> ExitCode {
    ringlet_bench_support::init!();
    ringlet_bench_support::host::serve(host::measure);
    let words: Vec<_> = env::args().skip(1).collect();
    match &words[..] {
        [role, ..] if role == stripped_daemon::ROLE => return stripped_daemon::main(),
        [role, transport] if role == guest::ROLE => guest::main(transport),
        _ => compare(&Hosts::from_arguments().for_busy_guests()),
    }
    ExitCode::SUCCESS
}
