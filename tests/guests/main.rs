//! End-to-end tests with real Linux guests.
//!
//! Each scenario lists its guest kernels, its ring layouts and its kind of host, and has a case for
//! each kernel with each layout. `make test` runs the quick cases and lists the others as ignored,
//! each with its part of `make test-all`. [`harness::scenario`] defines these terms.
//!
//! Where KVM isn't usable, the cases run on emulated hosts.

mod allow_list;
mod api;
mod arm;
mod balloon;
mod clocks;
mod cluster;
mod complete;
mod containers;
mod daemons;
mod disks;
mod embedding;
mod emulate;
mod firmware;
mod fs;
mod harness;
mod hosts;
mod images;
mod library;
mod limits;
mod machines;
mod manual;
mod migration;
mod mmio;
mod network;
mod own_init;
mod panics;
mod passthrough;
mod pmem;
mod protection;
mod resizing;
mod run;
mod run_flags;
mod sandbox;
mod scratch_disk;
mod snapshots;
mod soak;
mod support;
mod terminal;
mod vhost;
mod vm;
mod vm_flags;
mod vsock;

use std::env;
use std::process::ExitCode;

use harness::scenario::Scenario;

fn main() -> ExitCode {
    let args: Vec<String> = env::args().skip(1).collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    // Some scenarios run this program inside their guests, with one of these flags.
    match args[..] {
        [balloon::CHURN] => balloon::churn(),
        [clocks::WATCH] => clocks::watch(),
        [fs::programs::FLAG, name] => fs::programs::main(name),
        [migration::verifier::FLAG, lock, ref paths @ ..] => migration::verifier::main(lock, paths),
        [passthrough::drivers::FLAG, name] => passthrough::drivers::main(name),
        [protection::WRITER] => protection::writer(),
        [vsock::programs::FLAG, name] => vsock::programs::main(name),
        _ => return harness::main(&scenarios(), &args),
    }
    ExitCode::SUCCESS
}

fn scenarios() -> Vec<Scenario> {
    let scenarios: [&[Scenario]; _] = [
        containers::engines::SCENARIOS,
        containers::groups::SCENARIOS,
        containers::cri::SCENARIOS,
        soak::SCENARIOS,
        passthrough::SCENARIOS,
        vhost::SCENARIOS,
        embedding::SCENARIOS,
        fs::SCENARIOS,
        fs::coherence::SCENARIOS,
        fs::defaults::SCENARIOS,
        fs::owners::SCENARIOS,
        fs::roots::SCENARIOS,
        fs::under_qemu::SCENARIOS,
        fs::watching::SCENARIOS,
        run::SCENARIOS,
        scratch_disk::SCENARIOS,
        machines::SCENARIOS,
        machines::overlay::SCENARIOS,
        images::SCENARIOS,
        run_flags::SCENARIOS,
        terminal::SCENARIOS,
        vm::SCENARIOS,
        vm_flags::SCENARIOS,
        resizing::SCENARIOS,
        firmware::SCENARIOS,
        vsock::SCENARIOS,
        pmem::SCENARIOS,
        arm::SCENARIOS,
        balloon::SCENARIOS,
        clocks::SCENARIOS,
        protection::SCENARIOS,
        snapshots::SCENARIOS,
        snapshots::all_devices::SCENARIOS,
        snapshots::devices::SCENARIOS,
        snapshots::clocks::SCENARIOS,
        snapshots::format::SCENARIOS,
        snapshots::images::SCENARIOS,
        snapshots::release::SCENARIOS,
        migration::SCENARIOS,
        migration::failures::SCENARIOS,
        migration::library::SCENARIOS,
        migration::locks::SCENARIOS,
        migration::qemu::SCENARIOS,
        migration::stream::SCENARIOS,
        migration::two_hosts::SCENARIOS,
        api::SCENARIOS,
        api::lifecycle::SCENARIOS,
        api::openapi::SCENARIOS,
        containers::SCENARIOS,
        sandbox::SCENARIOS,
        limits::SCENARIOS,
        manual::SCENARIOS,
        panics::SCENARIOS,
        disks::SCENARIOS,
        mmio::SCENARIOS,
        network::SCENARIOS,
        allow_list::SCENARIOS,
        daemons::SCENARIOS,
        library::SCENARIOS,
        emulate::SCENARIOS,
        complete::SCENARIOS,
        hosts::SCENARIOS,
        hosts::distributions::SCENARIOS,
        hosts::intel::SCENARIOS,
        cluster::SCENARIOS,
    ];
    scenarios.concat()
}
