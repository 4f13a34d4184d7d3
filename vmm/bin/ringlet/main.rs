//! The `ringlet` program: parses the command line, and calls the library.

mod cgroup;
mod commands;
mod foreground;
mod hints;
mod log;
mod status;
mod terminal;
mod timeout;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use ringlet_program::log::{Log, fail};

use crate::commands::machines::monitor::NotStarted;
use crate::commands::{ctl, doctor, emulate, image, kernel, machines, run, vfio, vm};

/// Runs commands in microVMs.
#[derive(Parser)]
#[command(name = "ringlet")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

// With `defer`, clap builds only the flags of the subcommand in use.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    #[command(about = run::SUMMARY)]
    Run(Box<run::Arguments>),
    #[command(flatten)]
    Machines(machines::Action),
    /// Pull, list and remove container images
    #[command(subcommand)]
    Image(image::Action),
    #[command(about = vm::SUMMARY)]
    Vm(Box<vm::Arguments>),
    /// Control a running `ringlet vm`, with the verbs of ch-remote
    Ctl(ctl::Arguments),
    /// Run a command where KVM works: here if it does, else on an emulated host
    Emulate(emulate::Arguments),
    /// Build or find a kernel
    #[command(subcommand)]
    Kernel(kernel::Action),
    /// Inspect a device that could be passed through
    #[command(subcommand)]
    Vfio(vfio::Action),
    /// Say what this host can do, and how to get the rest
    Doctor(doctor::Arguments),
}

fn main() -> ExitCode {
    // These exit with their command's status, so their own failures must not look like 1 or 2.
    let subcommand = std::env::args_os().nth(1).unwrap_or_default();
    let wraps_command =
        ["run", "exec", "emulate", "monitor"].iter().any(|name| subcommand == *name);
    let own_failure = if wraps_command { status::OWN_FAILURE } else { 1 };
    let arguments = match ringlet_program::parse::<Arguments>() {
        Ok(arguments) => arguments,
        Err(mut error) if error.use_stderr() && wraps_command => {
            if subcommand == "run" {
                run::docker::add_advice(&mut error);
            }
            let _ = error.print();
            return own_failure.into();
        }
        Err(mut error) => {
            if subcommand == "vm" || subcommand == "ctl" {
                vm::add_advice(&mut error);
            }
            error.exit()
        }
    };
    let log = match &arguments.command {
        Command::Run(arguments) => arguments.process.log,
        Command::Machines(action) => action.log(),
        _ => Log::default(),
    };
    // `vm` may log to a file, and so starts its log itself.
    if !matches!(arguments.command, Command::Vm(_)) {
        log.start(log::PlainLine { is_on_stderr: true });
    }
    ringlet_program::handle_faults("ringlet", own_failure, terminal::restore);

    let result = match arguments.command {
        Command::Run(arguments) => run::run(*arguments),
        Command::Machines(action) => machines::run(action),
        Command::Image(action) => image::run(action),
        Command::Vm(arguments) => arguments.start_log().and_then(|()| vm::run(*arguments)),
        Command::Ctl(arguments) => ctl::run(arguments),
        Command::Emulate(arguments) => emulate::run(arguments),
        Command::Kernel(action) => kernel::run(action),
        Command::Vfio(action) => vfio::run(action),
        Command::Doctor(arguments) => doctor::run(arguments),
    };
    ExitCode::from(result.unwrap_or_else(|error| {
        if let Some(&NotStarted(status)) = error.downcast_ref() {
            return status;
        }
        fail("ringlet", &error);
        match error.downcast_ref() {
            Some(ringlet::Error::Spawn { source, .. }) => status::for_spawn_error(source),
            _ => own_failure,
        }
    }))
}
