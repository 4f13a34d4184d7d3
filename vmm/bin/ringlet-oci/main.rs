//! An OCI runtime with runc's command line, which gives each container a microVM.
//!
//! `create` leaves two processes behind. The monitor boots the VM at `start`, and answers the other
//! verbs over a socket. The proxy is what engines take for the container, and exits as its command does.

mod cgroup;
mod console;
mod exec;
mod features;
mod fork;
mod guest;
mod handles;
mod hooks;
mod lifecycle;
mod link;
mod log;
mod monitor;
mod mounts;
mod namespaces;
mod network;
mod process;
mod proxy;
mod resources;
mod seccomp;
mod signals;
mod spec;
mod store;
mod sys;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand, ValueEnum};
use serde_json::json;

use crate::link::Request;
use crate::store::{Status, Store};

/// Runs OCI containers, each in a microVM of its own.
#[derive(Parser)]
#[command(name = "ringlet-oci")]
struct Arguments {
    /// Where the containers' state is kept [default: ringlet-oci in /run, or in $XDG_RUNTIME_DIR]
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// A vmlinux or bzImage [default: Ringlet's if built, else a distribution's]
    #[arg(long, value_name = "PATH", env = "RINGLET_OCI_KERNEL")]
    kernel: Option<PathBuf>,
    /// Leave the monitor's system calls and paths unrestricted
    #[arg(long)]
    no_sandbox: bool,
    #[command(flatten)]
    log: log::Options,
    /// Take cgroupsPath as slice:prefix:name
    #[arg(long)]
    systemd_cgroup: bool,
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    /// Prepare a container from a bundle
    Create(lifecycle::Creation),
    /// Boot a created container's VM, and run its command
    Start(Id),
    /// Create and start a container, wait for its end, and delete it
    Run {
        #[command(flatten)]
        creation: lifecycle::Creation,
        /// Return once it has started, and keep it
        #[arg(long, short)]
        detach: bool,
    },
    /// Print a container's state in JSON
    State(Id),
    /// Signal a container's command
    Kill {
        /// Signal its whole process group
        #[arg(long, short)]
        all: bool,
        #[command(flatten)]
        id: Id,
        /// A name or a number
        #[arg(default_value = "TERM", value_parser = signals::parse)]
        signal: i32,
    },
    /// Remove a container that doesn't run
    Delete {
        /// Kill it if it runs
        #[arg(long, short)]
        force: bool,
        #[command(flatten)]
        id: Id,
    },
    /// Run another command in a running container
    Exec(exec::Arguments),
    /// List a container's processes
    Ps {
        #[arg(long, short, value_enum, default_value = "table")]
        format: Listing,
        #[command(flatten)]
        id: Id,
    },
    /// Stop a container's processors
    Pause(Id),
    /// Let a paused container go on
    Resume(Id),
    /// Print what this runtime honours, in JSON
    Features,
}

#[derive(clap::Args)]
struct Id {
    /// The container's id
    #[arg(value_parser = store::check_id)]
    id: String,
}

#[derive(Clone, Copy, ValueEnum)]
enum Listing {
    /// The processes in the guest
    Table,
    /// The ids of those on the host, which is only that of the first command's proxy
    Json,
}

fn print(text: impl std::fmt::Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{text}")?)
}

fn run(Arguments { root, kernel, no_sandbox, log, systemd_cgroup, verb }: Arguments) -> Result<u8> {
    log.start()?;
    let store = Store::new(root)?;
    let host = guest::Host { kernel, sandbox: !no_sandbox, systemd_cgroup };
    match verb {
        Verb::Create(creation) => drop(lifecycle::create(&store, &host, &creation, false)?),
        Verb::Start(Id { id }) => lifecycle::start(&mut store.open(&id)?)?,
        Verb::Run { creation, detach } => return lifecycle::run(&store, &host, &creation, detach),
        Verb::State(Id { id }) => print(format_args!("{:#}", store.open(&id)?.state()))?,
        Verb::Kill { all, id, signal } => lifecycle::kill(&store.open(&id.id)?, signal, all)?,
        Verb::Delete { force, id } => lifecycle::delete(&store, &id.id, force)?,
        Verb::Exec(arguments) => return exec::run(&store, arguments),
        Verb::Ps { format: Listing::Json, id } => {
            let container = store.open(&id.id)?;
            print(json!(Vec::from_iter(container.pid())))?;
        }
        Verb::Ps { format: Listing::Table, id } => {
            print(store.open(&id.id)?.ask::<String>(Status::Running, &Request::Processes)?)?;
        }
        Verb::Pause(Id { id }) => {
            store.open(&id)?.change(Status::Running, &Request::Pause, Status::Paused)?
        }
        Verb::Resume(Id { id }) => {
            store.open(&id)?.change(Status::Paused, &Request::Resume, Status::Running)?
        }
        Verb::Features => print(format_args!("{:#}", features::describe()))?,
    }
    Ok(0)
}

fn main() -> ExitCode {
    let arguments = ringlet_program::parse().unwrap_or_else(|error| error.exit());
    ringlet_program::handle_faults("ringlet-oci", 1, || ());
    ExitCode::from(run(arguments).unwrap_or_else(|error| {
        log::fail(&error);
        1
    }))
}
