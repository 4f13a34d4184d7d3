//! `ringlet run`.

pub mod docker;
mod environment;
mod timeout;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::builder::{OsStringValueParser, TypedValueParser};
use environment::{Variable, parse_variable};
use ringlet::image::{Image, Reference, Store};
use ringlet::options::RunFlags;
use ringlet::{Command, VmBuilder};
use ringlet_program::log::Log;
use timeout::Timeout;

use super::emulate;
use super::image::with_progress;
use crate::{cgroup, foreground, status};

pub const SUMMARY: &str = "Run a command in a new microVM, as if it were a local process";
const EXAMPLES_AND_STATUSES: &str = "\
Examples:
  Run one of the host's programs, with none of the host's private files in sight:
    ringlet run -- uname -a
  Build in the current directory, with more CPUs and memory:
    ringlet run --cpus 4 --memory 4G --share .:/src --workdir /src -- make -j4
  Open a shell in a container image, with a network:
    ringlet run --image alpine --net -- sh
  Test the current directory, without its secrets, for at most ten minutes:
    ringlet run --image python -v .:/src:hide=.env -w /src --timeout 10m -- python -m unittest
  Serve a directory read-only at 127.0.0.1:8080:
    ringlet run --share .:/www:ro --publish 8080:80 -- python3 -m http.server -d /www 80

Exit status:
  CMD's  The command exited
  128+N  Signal N ended the command
  124    The --timeout has passed
  125    Ringlet failed: bad input, output that couldn't be written, or a guest that ended early
  126    The command can't be executed
  127    The command was not found";

// Without `about`, clap would take the summary from the flattened `RunFlags`.
#[derive(clap::Args)]
#[command(about = SUMMARY, after_help = EXAMPLES_AND_STATUSES)]
pub struct Arguments {
    /// Run in a container image: a name in a registry, oci:DIR, oci-archive:FILE or docker-archive:FILE
    #[arg(long, value_name = "REF", conflicts_with = "root")]
    image: Option<Reference>,
    /// Run this in place of the image's entry point and command
    #[arg(long, value_name = "PROGRAM", requires = "image")]
    entrypoint: Option<String>,
    #[command(flatten)]
    vm: RunFlags,
    /// Set an environment variable; a name alone passes on the host's value
    #[arg(long, short, value_name = "K=V")]
    #[arg(value_parser = OsStringValueParser::new().try_map(parse_variable))]
    env: Vec<Variable>,
    /// Read such variables from a file, one on each line
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
    /// The working directory in the guest [default: the image's, or /]
    #[arg(long, short, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// Run as this user, each part a name or a number [default: the image's, or root]
    #[arg(long, short, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// Kill the command after this many seconds; s, m, h or d may follow the number
    #[arg(long, value_name = "TIME", value_parser = timeout::parse)]
    timeout: Option<Duration>,
    /// Give the command a pseudo-terminal even if standard output is no terminal
    #[arg(long, short)]
    tty: bool,
    /// Pass standard input on, as is done anyway
    #[arg(long, short)]
    interactive: bool,
    /// Remove the VM when the command exits, as is done anyway
    #[arg(long)]
    rm: bool,
    /// Leave this process's system calls and paths unrestricted
    #[arg(long)]
    no_sandbox: bool,
    #[command(flatten)]
    pub log: Log,
    /// The command and its arguments [default: the image's]
    #[arg(required_unless_present = "image", trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Arguments {
    fn get_image(&self) -> Result<Option<Image>> {
        let Some(reference) = &self.image else { return Ok(None) };
        // A mistake in the flags should not wait for a download.
        let _ = self.builder(None).checked()?;
        let store = Store::for_user()?;
        Ok(Some(with_progress(reference, |report| store.get(reference, report))?))
    }

    fn builder(&self, image: Option<&Image>) -> VmBuilder {
        let user = self.user.as_ref().or(image.map(|image| &image.defaults().user));
        let name = user.and_then(|user| user.split(':').next()).unwrap_or_default();
        let mut flags = self.vm.clone();
        // With `--user $(id -u)`, the command must be able to write to that user's files.
        if !["", "0", "root"].contains(&name) {
            flags.keep_ids();
        }
        let builder = flags.into_builder().sandbox(!self.no_sandbox);
        match image {
            Some(image) => builder.image(image),
            None => builder,
        }
    }

    /// `variables` are those of the command line, which override the image's.
    fn command(&self, image: Option<&Image>, variables: Vec<Variable>) -> Result<Command> {
        let mut command = match image {
            None => foreground::command(&self.command),
            Some(image) => {
                let mut defaults = image.defaults().clone();
                if let Some(program) = &self.entrypoint {
                    defaults.entrypoint = vec![program.clone()];
                    defaults.command.clear();
                }
                let mut command = Command::from_image(&defaults, &self.command)?;
                command.env("HOSTNAME", self.vm.hostname());
                command
            }
        };
        foreground::attach(&mut command, self.tty);
        if let Some(directory) = &self.workdir {
            command.current_dir(directory);
        }
        if let Some(user) = &self.user {
            command.user_name(user);
        }
        for (name, value) in variables {
            if let Some(value) = value {
                command.env(name, value);
            }
        }
        Ok(command)
    }
}

pub fn run(arguments: Arguments) -> Result<u8> {
    ringlet_program::raise_fd_limit();
    ringlet::defer_teardown();
    let mut variables = Vec::new();
    for path in &arguments.env_file {
        variables.extend(environment::read_file(path)?);
    }
    variables.extend(arguments.env.iter().cloned());
    let image = arguments.get_image()?;
    let command = arguments.command(image.as_ref(), variables)?;
    let builder = arguments.builder(image.as_ref());

    // This comes before any emulation, so that bad input is refused at once. It also takes the images'
    // locks here, since a lock in an emulated host excludes nobody outside it.
    let prepared = builder.prepare()?;
    cgroup::warn_if_memory_is_short(&prepared);
    if let Err(reason) = ringlet::host::check_kvm() {
        tracing::info!("using an emulated host, which is slow, because {reason}");
        return emulate::run_this_again_for(&prepared);
    }
    if !arguments.no_sandbox {
        prepared.confine_process(&[], &[])?;
    }

    let timeout = Timeout::default();
    let spawn = |vm: &mut _| {
        let child = command.spawn(vm)?;
        if let Some(limit) = arguments.timeout.filter(|limit| !limit.is_zero()) {
            timeout.start(child.remote(), limit).context("can't start a thread")?;
        }
        Ok(child)
    };
    let memory = prepared.memory_size();
    let result = foreground::run(|| prepared.start(), spawn);
    match &result {
        Ok((vm, _)) => warn_of_oom(&vm.kernel_log(), memory),
        // If the guest has ended, the error includes its kernel log.
        Err(error) => warn_of_oom(&error.to_string(), memory),
    }
    let (vm, status) = result?;
    // Without a share or a network, the guest has nothing to flush, and dropping it is faster.
    if arguments.vm.has_share_or_network() {
        vm.shutdown()?;
    }
    Ok(if timeout.has_expired() { status::TIMED_OUT } else { status })
}

/// The log is complete by now: Linux logs an OOM kill before the victim can exit, and panics if it
/// finds no victim.
fn warn_of_oom(kernel_log: &str, memory: u64) {
    if kernel_log.contains("Out of memory") || kernel_log.contains("deadlocked on memory") {
        let mib = memory >> 20;
        tracing::warn!("the guest ran out of memory; give it more than {mib} MiB with --memory");
    }
}
