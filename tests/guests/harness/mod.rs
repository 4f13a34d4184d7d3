//! Runs each case of each scenario in a process of its own, on the kind of host that it needs.
//!
//! The test program has three roles here:
//!
//! 1. The [`runner`], which Cargo starts, chooses the cases and hands them to workers.
//! 2. A [`worker`], started through `ringlet emulate`, lives on a host where KVM works.
//! 3. A [`case`] process, started by a worker or the runner, calls one scenario function.

mod case;
mod cpu_time;
mod runner;
pub mod scenario;
mod timeout;
mod worker;

use std::process::ExitCode;

use scenario::{Case, Scenario};
pub use worker::QEMU_10;

/// Takes the role that `args` ask for.
pub fn main(scenarios: &[Scenario], args: &[&str]) -> ExitCode {
    let cases: Vec<Case> = scenarios.iter().flat_map(Scenario::cases).collect();
    match args {
        [worker::FLAG, setup @ ..] => worker::main(&cases, setup),
        [case::FLAG, name, ringlet] => case::main(Case::find(&cases, name), ringlet.as_ref()),
        _ => return runner::main(cases),
    }
    ExitCode::SUCCESS
}
