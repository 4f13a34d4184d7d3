//! `ringlet-oci`: runc's command line for [`ringlet::containers`].

mod arguments;
mod events;
mod log;
mod update;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use arguments::{Arguments, Command, Create, Id, PsFormat};
use ringlet::containers::{self, GuestProcess, Runtime, RuntimeOptions};

fn print(text: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

fn list_processes(runtime: &Runtime, id: &str, format: PsFormat) -> Result<String> {
    match format {
        PsFormat::Json => Ok(serde_json::to_string(&runtime.proxies(id)?)?),
        PsFormat::Table => {
            let mut table = String::from("UID      PID     CMD");
            for GuestProcess { uid, pid, command, .. } in runtime.processes(id)? {
                table += &format!("\n{uid:<8} {pid:<7} {command}");
            }
            Ok(table)
        }
    }
}

/// Returns the exit status.
fn run(arguments: Arguments) -> Result<u8> {
    arguments.log.start()?;
    let mut options = RuntimeOptions::default();
    options.root = arguments.root;
    options.kernel = arguments.kernel;
    options.sandbox = !arguments.no_sandbox;
    options.systemd_cgroup = arguments.systemd_cgroup;
    options.monitor_setup = ringlet_program::raise_fd_limit;
    options.report_error = |error| log::report_error(&error.into());
    let runtime = Runtime::new(options)?;

    match arguments.command {
        Command::Create(Create { bundle, process_flags, container, .. }) => {
            runtime.create(&container.id, &bundle, &process_flags.to_options(true))?
        }
        Command::Run { create: Create { bundle, process_flags, container, .. }, detach } => {
            return Ok(runtime.run(&container.id, &bundle, &process_flags.to_options(detach))?);
        }
        Command::Exec(exec) => {
            let process_options = exec.process_flags.to_options(exec.detach);
            return Ok(runtime.exec(&exec.container.id, &exec.to_options(), &process_options)?);
        }
        Command::Start(Id { id }) => runtime.start(&id)?,
        Command::State(Id { id }) => print(&serde_json::to_string_pretty(&runtime.state(&id)?)?)?,
        Command::Kill { all, container, signal } => runtime.kill(&container.id, signal, all)?,
        Command::Delete { force, container } => runtime.delete(&container.id, force)?,
        Command::Ps { format, container } => {
            print(&list_processes(&runtime, &container.id, format)?)?
        }
        Command::Pause(Id { id }) => runtime.pause(&id)?,
        Command::Resume(Id { id }) => runtime.resume(&id)?,
        Command::Update(update) => runtime.update(&update.container.id, &update.to_json()?)?,
        Command::Events { stats: true, container, .. } => {
            events::print_stats(&runtime, &container.id)?
        }
        Command::Events { interval, container, .. } => {
            events::follow(&runtime, &container.id, interval)?
        }
        Command::Features => print(&containers::features())?,
    }
    Ok(0)
}

fn main() -> ExitCode {
    let arguments = ringlet_program::parse().unwrap_or_else(|error| error.exit());
    ringlet_program::handle_faults("ringlet-oci", 1, || ());
    match run(arguments) {
        Ok(status) => status.into(),
        Err(error) => {
            log::report_error(&error);
            ExitCode::FAILURE
        }
    }
}
