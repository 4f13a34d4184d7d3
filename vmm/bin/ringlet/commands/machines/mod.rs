//! The subcommands that work on named machines.

mod changes;
mod copy;
mod exec;
pub mod monitor;
mod ps;

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use ringlet::machines::{Machine, Store};
use ringlet_program::log::Log;

use super::{emulate, for_each};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Action {
    /// Run a command in a running machine
    Exec(Box<exec::Arguments>),
    /// List the machines
    Ps(ps::Arguments),
    /// Print the output of a machine's command
    Logs {
        /// Go on until the machine has stopped
        #[arg(long, short)]
        follow: bool,
        name: String,
    },
    /// Copy a file or a directory into or out of a machine
    Cp(copy::Arguments),
    /// Stop machines; they keep their files
    Stop {
        /// How long a command gets to exit before it is killed
        #[arg(long, short, alias = "time", value_name = "TIME", default_value = "10")]
        #[arg(value_parser = ringlet_sys::units::duration)]
        timeout: Duration,
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    /// Start stopped machines, which run their commands again
    Start {
        /// Stay in the foreground, with the command on this terminal
        #[arg(long, short, short_alias = 'i')]
        attach: bool,
        #[command(flatten)]
        flags: monitor::Flags,
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    /// Remove machines, with all of their files
    Rm {
        /// Also remove a machine that is running
        #[arg(long, short)]
        force: bool,
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    /// Copy a machine, with its memory and its processes if it is running
    Fork {
        #[command(flatten)]
        flags: monitor::Flags,
        name: String,
        /// The name of the copy
        new: String,
    },
    /// Show what a machine has changed in its overlay shares
    Diff {
        /// Show the changed lines too
        #[arg(long, short)]
        patch: bool,
        name: String,
    },
    /// Make those changes on the host
    Apply {
        /// Also replace files that the host has changed meanwhile
        #[arg(long, short)]
        force: bool,
        name: String,
    },
    #[command(hide = true)]
    Monitor(monitor::Arguments),
}

impl Action {
    pub fn log(&self) -> Log {
        match self {
            Self::Start { flags, .. } | Self::Fork { flags, .. } => flags.log,
            Self::Monitor(arguments) => arguments.flags.log,
            _ => Log::default(),
        }
    }
}

pub fn run(action: Action) -> Result<u8> {
    let store = Store::for_user()?;
    match action {
        Action::Exec(arguments) => exec::run(&store, *arguments),
        Action::Ps(arguments) => ps::run(&store, arguments),
        Action::Logs { follow, name } => print_logs(&store.open(&name)?, follow),
        Action::Cp(arguments) => copy::run(&store, arguments),
        Action::Stop { timeout, names } => {
            for_each(&names, |name| Ok(store.open(name)?.stop(timeout)?))
        }
        Action::Start { attach: true, flags, names } => match &names[..] {
            [name] => monitor::run_attached(store.open(name)?.claim()?, flags),
            _ => anyhow::bail!("only one machine can be attached; name one"),
        },
        Action::Start { attach: false, flags, names } => {
            for_each(&names, |name| match store.open(name)?.claim() {
                Err(ringlet::Error::MachineRunning { .. }) => Ok(()),
                claim => monitor::detach(claim?, flags),
            })
        }
        Action::Rm { force, names } => for_each(&names, |name| remove(&store.open(name)?, force)),
        Action::Fork { flags, name, new } => match store.fork(&name, &new)? {
            Some(claim) => monitor::detach(claim, flags).map(|()| 0),
            None => Ok(0),
        },
        Action::Diff { patch, name } => {
            with_files(&store.open(&name)?, |machine| changes::diff(machine, patch))
        }
        Action::Apply { force, name } => {
            with_files(&store.open(&name)?, |machine| changes::apply(machine, force))
        }
        Action::Monitor(arguments) => monitor::run(&store, arguments),
    }
}

fn remove(machine: &Machine, force: bool) -> Result<()> {
    if force {
        machine.kill()?;
    }
    match machine.remove() {
        // A temporary machine is gone once it has stopped.
        Err(ringlet::Error::NoMachine { .. }) => Ok(()),
        result => Ok(result?),
    }
}

fn print_logs(machine: &Machine, follow: bool) -> Result<u8> {
    for entry in machine.logs(follow) {
        let entry = entry?;
        let out: &mut dyn Write =
            if entry.is_stderr { &mut io::stderr() } else { &mut io::stdout() };
        match out.write_all(&entry.data).and_then(|()| out.flush()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
            result => result?,
        }
    }
    Ok(0)
}

/// Runs a `task` that boots the machine if it is stopped. Without KVM, that takes an emulated host.
fn with_files(machine: &Machine, task: impl FnOnce(&Machine) -> Result<()>) -> Result<u8> {
    if ringlet::host::check_kvm().is_err() && machine.claim().is_ok() {
        return emulate::run_this_again_with(machine.info()?.memory);
    }
    task(machine).map(|()| 0)
}
