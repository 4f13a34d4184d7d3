//! The `ringlet` command.

mod api;
mod cgroup;
mod cpus;
mod ctl;
mod description;
mod devices;
mod doctor;
mod emulate;
mod foreground;
mod idle_fields;
mod json;
mod kernel;
mod log;
mod options;
mod run;
mod sandbox;
mod share;
mod slot;
mod terminal;
mod top;
mod vfio;
mod vm;

use std::io;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use ringlet_program::log::{Log, fail};

// The statuses of container runtimes, for the subcommands that otherwise return a command's.
const OWN_FAILURE: u8 = 125;
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Runs commands in microVMs.
#[derive(Parser)]
#[command(name = "ringlet")]
struct Arguments {
    #[command(subcommand)]
    action: Action,
}

// Only the flags of the subcommand in use are built.
#[derive(Subcommand)]
#[command(defer = true)]
enum Action {
    /// Run a command in a new microVM, as if it were a local process
    Run(run::Arguments),
    /// Boot a guest with its own init, or restore one, taking Cloud Hypervisor's flags
    Vm(Box<vm::Arguments>),
    /// Control a running `ringlet vm`, with the verbs of ch-remote
    Ctl(ctl::Arguments),
    /// Run a command where KVM works: here if it does, else on an emulated host
    Emulate(emulate::Arguments),
    /// Build or find a kernel
    #[command(subcommand)]
    Kernel(kernel::Action),
    /// Look at a device that could be passed through
    #[command(subcommand)]
    Vfio(vfio::Action),
    /// Say what this host can do, and how to get the rest
    Doctor,
}

/// The status for a command that could not be executed.
fn spawn_status(error: &io::Error) -> u8 {
    if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_EXECUTE }
}

fn main() -> ExitCode {
    let wraps_command = std::env::args_os().nth(1).is_some_and(|it| it == "run" || it == "emulate");
    let arguments = match ringlet_program::parse::<Arguments>() {
        Ok(arguments) => arguments,
        Err(error) if error.use_stderr() && wraps_command => {
            let _ = error.print();
            return OWN_FAILURE.into();
        }
        Err(error) => error.exit(),
    };
    let log = match &arguments.action {
        Action::Run(arguments) => arguments.log,
        Action::Vm(arguments) => arguments.log,
        _ => Log::default(),
    };
    log.start(log::Line);
    let own_failure = if wraps_command { OWN_FAILURE } else { 1 };
    ringlet_program::handle_faults("ringlet", own_failure, terminal::restore);
    let outcome = match arguments.action {
        Action::Run(arguments) => run::run(arguments),
        Action::Vm(arguments) => vm::run(*arguments),
        Action::Ctl(arguments) => ctl::run(arguments),
        Action::Emulate(arguments) => emulate::run(arguments),
        Action::Kernel(action) => kernel::run(action),
        Action::Vfio(action) => vfio::run(action),
        Action::Doctor => doctor::run(),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        fail("ringlet", &error);
        match error.downcast_ref() {
            Some(ringlet::Error::Spawn { source, .. }) => spawn_status(source),
            _ => own_failure,
        }
    }))
}
