//! End-to-end tests with real Linux guests.
//!
//! Each scenario runs with a distribution's kernel and with Ringlet's, on packed and on split
//! rings. Where KVM isn't usable, the scenarios run on emulated hosts.

mod api;
mod balloon;
mod clocks;
mod containers;
mod daemons;
mod disks;
mod embedding;
mod emulate;
mod fs;
mod harness;
mod library;
mod limits;
mod network;
mod own_init;
mod panics;
mod passthrough;
mod pmem;
mod protection;
mod run;
mod sandbox;
mod snapshots;
mod soak;
mod support;
mod terminal;
mod vhost;
mod vm;
mod vsock;

use harness::Scenario;

fn main() -> std::process::ExitCode {
    let scenarios: [&[Scenario]; _] = [
        containers::engines::SCENARIOS,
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
        run::SCENARIOS,
        terminal::SCENARIOS,
        vm::SCENARIOS,
        vsock::SCENARIOS,
        pmem::SCENARIOS,
        balloon::SCENARIOS,
        clocks::SCENARIOS,
        protection::SCENARIOS,
        snapshots::SCENARIOS,
        snapshots::devices::SCENARIOS,
        snapshots::clocks::SCENARIOS,
        snapshots::format::SCENARIOS,
        snapshots::images::SCENARIOS,
        api::SCENARIOS,
        api::lifecycle::SCENARIOS,
        api::openapi::SCENARIOS,
        containers::SCENARIOS,
        sandbox::SCENARIOS,
        limits::SCENARIOS,
        limits::memory::SCENARIOS,
        panics::SCENARIOS,
        disks::SCENARIOS,
        network::SCENARIOS,
        daemons::SCENARIOS,
        library::SCENARIOS,
        emulate::SCENARIOS,
    ];
    harness::main(&scenarios.concat())
}
