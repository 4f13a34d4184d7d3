//! `ringlet run`.

pub mod docker;

use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};

use anyhow::Result;
use ringlet::image::{Image, Reference, Store};
use ringlet::machines::{self, Spec};
use ringlet::options::RunFlags;
use ringlet::{Command, VmBuilder};

use super::command_flags::CommandFlags;
use super::emulate;
use super::image::with_progress;
use super::machines::monitor;
use crate::timeout::Timeout;
use crate::{cgroup, foreground, hints};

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
  Keep a machine to come back to:
    ringlet run --image alpine --name dev --detach; ringlet exec dev -- sh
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
    /// Make the VM a machine, which keeps its files, and which `ringlet exec` and others can reach
    #[arg(long, value_name = "NAME", conflicts_with = "warm")]
    name: Option<String>,
    /// Run a machine in the background, and print its name
    #[arg(long, short, conflicts_with = "warm")]
    detach: bool,
    /// Remove the machine when it stops; a VM without a name is always removed
    #[arg(long)]
    rm: bool,
    #[command(flatten)]
    vm: RunFlags,
    #[command(flatten)]
    flags: CommandFlags,
    #[command(flatten)]
    pub process: monitor::Flags,
    /// The command and its arguments [default: the image's, or for a machine sh]
    #[arg(required_unless_present_any = ["image", "name", "detach"])]
    #[arg(trailing_var_arg = true, value_name = "CMD")]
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
        let user = self.flags.user.as_ref().or(image.map(|image| &image.defaults().user));
        let name = user.and_then(|user| user.split(':').next()).unwrap_or_default();
        let mut flags = self.vm.clone();
        // With `--user $(id -u)`, the command must be able to write to that user's files.
        if !["", "0", "root"].contains(&name) {
            flags.keep_ids();
        }
        let builder = flags.into_builder().sandbox(!self.process.no_sandbox);
        match image {
            Some(image) => builder.image(image),
            None => builder,
        }
    }

    fn command(&self, image: Option<&Image>) -> Result<Command> {
        let mut command = match image {
            None if self.command.is_empty() => Command::new("sh"),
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
        if !self.detach || self.flags.tty {
            foreground::attach(&mut command, self.flags.tty);
        }
        self.flags.apply(&mut command);
        Ok(command)
    }
}

pub fn run(mut arguments: Arguments) -> Result<u8> {
    arguments.flags.read_files()?;
    let image = arguments.get_image()?;
    let command = arguments.command(image.as_ref())?;
    let builder = arguments.builder(image.as_ref());
    if arguments.name.is_none() && !arguments.detach {
        return run_once(&arguments, builder, &command);
    }
    let Arguments { name, detach, rm, flags, process, .. } = arguments;
    // The default command is often a shell, which would exit at the end of its input.
    let may_be_shell = arguments.command.is_empty() || flags.interactive || flags.tty || !detach;
    let mut spec = Spec::new(builder, command).hold_stdin(may_be_shell);
    if let Some(image) = &image {
        spec = spec.image(image);
    }
    let name = name.unwrap_or_else(|| format!("vm-{:08x}", RandomState::new().hash_one(()) as u32));
    let claim =
        machines::Store::for_user()?.create(&name, &spec.temporary(rm).timeout(flags.timeout()))?;
    if !detach {
        return monitor::run_attached(claim, process);
    }
    monitor::detach(claim, process)?;
    writeln!(io::stdout(), "{name}")?;
    Ok(0)
}

fn run_once(arguments: &Arguments, builder: VmBuilder, command: &Command) -> Result<u8> {
    ringlet_program::raise_fd_limit();
    ringlet::defer_teardown();
    // This comes before any emulation, so that bad input is refused at once.
    let prepared = builder.prepare()?;
    cgroup::warn_if_memory_is_short(&prepared);
    if let Err(reason) = ringlet::host::check_kvm() {
        emulate::announce(&reason);
        return emulate::run_this_again_for(&prepared);
    }
    if !arguments.process.no_sandbox {
        prepared.confine_process(&[], &[])?;
    }

    let timeout = Timeout::default();
    let spawn = |vm: &mut _| {
        let child = command.spawn(vm)?;
        timeout.start(child.remote(), arguments.flags.timeout())?;
        Ok(child)
    };
    let memory = prepared.memory_size();
    // If the guest has ended, the error includes its kernel log.
    let (vm, status) = foreground::run(|| prepared.start(), spawn)
        .inspect_err(|error| hints::warn_of_oom(&error.to_string(), memory))?;
    hints::explain_exit(&vm, memory, (1..128).contains(&status));
    // The command may have exited just as the VM failed, and after it has read lost data.
    vm.try_wait()?;
    // Without a share or a network, the guest has nothing to flush, and dropping it is faster.
    if arguments.vm.has_share_or_network() {
        vm.shutdown()?;
    }
    Ok(timeout.status_or(status))
}
