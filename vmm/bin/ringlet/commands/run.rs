//! `ringlet run`.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::Result;
use clap::builder::{OsStringValueParser, TypedValueParser};
use ringlet::options::RunFlags;
use ringlet_program::log::Log;

use super::emulate;
use crate::{cgroup, foreground};

pub const SUMMARY: &str = "Run a command in a new microVM, as if it were a local process";
const EXAMPLES_AND_STATUSES: &str = "\
Examples:
  Run one of the host's programs, with none of the host's private files in sight:
    ringlet run -- uname -a
  Build in the current directory, with more CPUs and memory:
    ringlet run --cpus 4 --memory 4G --share .:/src --workdir /src -- make -j4
  Open a shell in an unpacked container image, with a network:
    ringlet run --root rootfs/ --net -- sh
  Serve a directory read-only at 127.0.0.1:8080:
    ringlet run --share .:/www:ro --publish 8080:80 -- python3 -m http.server -d /www 80

Exit status:
  CMD's  The command exited
  128+N  Signal N ended the command
  125    Ringlet failed: bad input, output that couldn't be written, or a guest that ended early
  126    The command can't be executed
  127    The command was not found";

// Without `about`, clap would take the summary from the flattened `RunFlags`.
#[derive(clap::Args)]
#[command(about = SUMMARY, after_help = EXAMPLES_AND_STATUSES)]
pub struct Arguments {
    #[command(flatten)]
    vm: RunFlags,
    /// Set an environment variable; a name alone passes on the host's value
    #[arg(long, short, value_name = "K=V")]
    #[arg(value_parser = OsStringValueParser::new().try_map(parse_variable))]
    env: Vec<(OsString, Option<OsString>)>,
    /// The working directory in the guest
    #[arg(long, short, value_name = "DIR", default_value = "/")]
    workdir: PathBuf,
    /// Leave this process's system calls and paths unrestricted
    #[arg(long)]
    no_sandbox: bool,
    #[command(flatten)]
    pub log: Log,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

/// The value is `None` for a name alone that the host doesn't have.
fn parse_variable(text: OsString) -> Result<(OsString, Option<OsString>), &'static str> {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
    let name = parts.next().filter(|name| !name.is_empty()).ok_or("write NAME=VALUE, or NAME")?;
    let value = match parts.next() {
        Some(value) => Some(value.into()),
        None => env::var_os(name),
    };
    Ok((name.into(), value))
}

pub fn run(arguments: Arguments) -> Result<u8> {
    ringlet_program::raise_fd_limit();
    ringlet::defer_teardown();
    let needs_shutdown = arguments.vm.has_share_or_network();
    // This comes before any emulation, so that bad input is refused at once. It also takes the images'
    // locks here, since a lock in an emulated host excludes nobody outside it.
    let prepared = arguments.vm.into_builder().sandbox(!arguments.no_sandbox).prepare()?;
    cgroup::warn_if_memory_is_short(&prepared);
    if let Err(reason) = ringlet::host::check_kvm() {
        tracing::info!("using an emulated host, which is slow, because {reason}");
        return emulate::run_this_again_for(&prepared);
    }
    if !arguments.no_sandbox {
        prepared.confine_process(&[], &[])?;
    }

    let mut command = foreground::command(&arguments.command);
    command.current_dir(arguments.workdir);
    for (name, value) in arguments.env {
        if let Some(value) = value {
            command.env(name, value);
        }
    }
    let memory = prepared.memory_size();
    let result = foreground::run(|| prepared.start(), |vm| command.spawn(vm));
    match &result {
        Ok((vm, _)) => warn_of_oom(&vm.kernel_log(), memory),
        // If the guest has ended, the error includes its kernel log.
        Err(error) => warn_of_oom(&error.to_string(), memory),
    }
    let (vm, status) = result?;
    // Without a share or a network, the guest has nothing to flush, and dropping it is faster.
    if needs_shutdown {
        vm.shutdown()?;
    }
    Ok(status)
}

/// The log is complete by now: Linux logs an OOM kill before the victim can exit, and panics if it
/// finds no victim.
fn warn_of_oom(kernel_log: &str, memory: u64) {
    if kernel_log.contains("Out of memory") || kernel_log.contains("deadlocked on memory") {
        let mib = memory >> 20;
        tracing::warn!("the guest ran out of memory; give it more than {mib} MiB with --memory");
    }
}
