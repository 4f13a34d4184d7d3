//! The command line, which is runc's.

use std::num::ParseIntError;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use ringlet::containers::{self, ExecOptions, ProcessOptions};
use ringlet_sys::signal;

use crate::log;
use crate::update::Update;

/// Runs OCI containers, each in a microVM of its own or of its pod.
#[derive(Parser)]
#[command(name = "ringlet-oci")]
pub struct Arguments {
    /// The directory for container state [default: ringlet-oci in /run, or in $XDG_RUNTIME_DIR]
    #[arg(long, value_name = "DIR")]
    pub root: Option<PathBuf>,
    /// A vmlinux or bzImage [default: Ringlet's if built, else a distribution's]
    #[arg(long, value_name = "PATH", env = "RINGLET_OCI_KERNEL")]
    pub kernel: Option<PathBuf>,
    /// Leave the VM process's system calls and paths unrestricted
    #[arg(long)]
    pub no_sandbox: bool,
    #[command(flatten)]
    pub log: log::Options,
    /// Take cgroupsPath as slice:prefix:name
    #[arg(long)]
    pub systemd_cgroup: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Create a container from a bundle
    Create(Create),
    /// Start a created container's init process
    Start(Id),
    /// Create and start a container, wait for it to exit, and delete it
    Run {
        #[command(flatten)]
        create: Create,
        /// Return once the container has started, and don't delete it
        #[arg(long, short)]
        detach: bool,
    },
    /// Print a container's state in JSON
    State(Id),
    /// Send a signal to a container's init process
    Kill {
        /// Signal the whole process group
        #[arg(long, short)]
        all: bool,
        #[command(flatten)]
        container: Id,
        /// A name or a number
        #[arg(default_value = "TERM", value_parser = signal::parse)]
        signal: i32,
    },
    /// Delete a created or stopped container
    Delete {
        /// Kill the container if it is running
        #[arg(long, short)]
        force: bool,
        #[command(flatten)]
        container: Id,
    },
    /// Run another process in a running container
    Exec(Exec),
    /// List a container's processes
    Ps {
        #[arg(long, short, value_enum, default_value = "table")]
        format: PsFormat,
        #[command(flatten)]
        container: Id,
    },
    /// Freeze a container's processes
    Pause(Id),
    /// Resume a paused container
    Resume(Id),
    /// Change a container's limits
    Update(Update),
    /// Print a container's statistics and OOM kills in JSON, until it ends
    Events {
        /// Print the statistics once, and exit
        #[arg(long)]
        stats: bool,
        /// The time between two statistics, such as 500ms
        #[arg(long, value_name = "TIME", default_value = "5s", value_parser = parse_interval)]
        interval: Duration,
        #[command(flatten)]
        container: Id,
    },
    /// Print the supported OCI features in JSON
    Features,
}

#[derive(Args)]
pub struct Id {
    /// The container's ID
    #[arg(value_parser = parse_id)]
    pub id: String,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum PsFormat {
    /// The processes in the guest
    Table,
    /// The PIDs on the host: only that of the init process's proxy
    Json,
}

#[derive(Args)]
pub struct Create {
    /// The directory with config.json
    #[arg(long, short, value_name = "DIR", default_value = ".")]
    pub bundle: PathBuf,
    #[command(flatten)]
    pub process_flags: ProcessFlags,
    /// Accepted for engines; where pivot_root fails, the root is overmounted anyway
    #[arg(long)]
    no_pivot: bool,
    /// Accepted for engines; the guest has its own keyrings anyway
    #[arg(long)]
    no_new_keyring: bool,
    #[command(flatten)]
    pub container: Id,
}

#[derive(Args)]
pub struct ProcessFlags {
    /// Send the master of the process's pseudo-terminal to this Unix socket
    #[arg(long, value_name = "PATH")]
    console_socket: Option<PathBuf>,
    /// Write the PID of the process's proxy to this file
    #[arg(long, value_name = "PATH")]
    pid_file: Option<PathBuf>,
    /// Only 0, since file descriptors can't be passed into a VM
    #[arg(long, value_name = "N", value_parser = ["0"], hide_possible_values = true)]
    preserve_fds: Option<String>,
}

#[derive(Args)]
pub struct Exec {
    /// A JSON file like config.json's `process` [default: the init process's settings]
    #[arg(long, short, value_name = "FILE")]
    process: Option<PathBuf>,
    /// Return once the process has started
    #[arg(long, short)]
    pub detach: bool,
    /// Give the process a terminal
    #[arg(long, short)]
    tty: bool,
    /// The working directory
    #[arg(long, value_name = "DIR")]
    cwd: Option<PathBuf>,
    /// Set an environment variable
    #[arg(long, short, value_name = "K=V")]
    env: Vec<String>,
    /// The user and group to run as
    #[arg(long, short, value_name = "UID[:GID]", value_parser = parse_user)]
    user: Option<(u32, Option<u32>)>,
    #[command(flatten)]
    pub process_flags: ProcessFlags,
    #[command(flatten)]
    pub container: Id,
    /// The command and its arguments
    #[arg(
        trailing_var_arg = true,
        value_name = "CMD",
        required_unless_present = "process",
        conflicts_with = "process"
    )]
    command: Vec<String>,
}

fn parse_id(id: &str) -> Result<String, containers::Error> {
    containers::check_id(id)?;
    Ok(id.into())
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    let interval = ringlet_sys::units::duration(text)?;
    if interval.is_zero() { Err("an interval is longer than 0".into()) } else { Ok(interval) }
}

fn parse_user(text: &str) -> Result<(u32, Option<u32>), ParseIntError> {
    match text.split_once(':') {
        Some((uid, gid)) => Ok((uid.parse()?, Some(gid.parse()?))),
        None => Ok((text.parse()?, None)),
    }
}

impl ProcessFlags {
    pub fn to_options(&self, detach: bool) -> ProcessOptions {
        let mut options = ProcessOptions::default();
        options.console_socket.clone_from(&self.console_socket);
        options.pid_file.clone_from(&self.pid_file);
        options.detach = detach;
        options
    }
}

impl Exec {
    pub fn to_options(&self) -> ExecOptions {
        let mut options = ExecOptions::default();
        options.process_file.clone_from(&self.process);
        options.args.clone_from(&self.command);
        options.terminal = self.tty;
        options.cwd.clone_from(&self.cwd);
        options.env.clone_from(&self.env);
        if let Some((uid, gid)) = self.user {
            options.uid = Some(uid);
            options.gid = gid;
        }
        options
    }
}
