//! The process that runs a machine, in the foreground or in the background.
//!
//! A background process is this program again, with the hidden subcommand `monitor`. It gets the
//! machine's claim as its standard input, and writes a byte to its standard output once the command runs.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::process::{self, Stdio};

use anyhow::{Context, Result};
use ringlet::Command;
use ringlet::machines::{Claim, DEFAULT_GRACE, Monitor, PreparedMachine, Store};
use ringlet_program::log::Log;
use ringlet_sys::threads;
use signal_hook::iterator::Signals;

use crate::commands::emulate;
use crate::foreground::{self, Foreground, TERMINATION_SIGNALS};
use crate::timeout::Timeout;
use crate::{cgroup, hints, status};

/// The file in a machine's directory that has a background process's standard error.
const MESSAGES: &str = "messages";

#[derive(Clone, Copy, clap::Args)]
pub struct Flags {
    /// Leave the VM's system calls and paths unrestricted
    #[arg(long)]
    pub no_sandbox: bool,
    #[command(flatten)]
    pub log: Log,
}

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long)]
    attach: bool,
    /// Whether this is the process on an emulated host, whose claim is held outside.
    #[arg(long)]
    emulated: bool,
    #[command(flatten)]
    pub flags: Flags,
    name: String,
}

/// A background process has failed, and has said why.
#[derive(Debug, thiserror::Error)]
#[error("the machine did not start")]
pub struct NotStarted(pub u8);

fn monitor_words(name: &str, flags: Flags, more: &[&str]) -> Vec<String> {
    let sandbox = flags.no_sandbox.then_some("--no-sandbox");
    ["monitor", name]
        .iter()
        .chain(more)
        .copied()
        .chain(sandbox)
        .map(Into::into)
        .chain(flags.log.flags())
        .collect()
}

/// Starts the machine in the background, and returns once its command runs.
pub fn detach(claim: Claim, flags: Flags) -> Result<()> {
    let path = Store::for_user()?.open(claim.name())?.path().join(MESSAGES);
    // A pipe that this process has inherited must not stay open for the machine's whole life.
    ringlet_sys::keep_fds_from_children();
    let start = || {
        let mut command = process::Command::new(std::env::current_exe()?);
        command.args(monitor_words(claim.name(), flags, &[]));
        command.stdin(claim.as_fd().try_clone_to_owned()?).stdout(Stdio::piped());
        let _ = fs::remove_file(&path);
        let messages = File::options().append(true).create(true).open(&path)?;
        let mut messages_so_far = File::open(&path)?;
        let mut child = command.stderr(messages).spawn()?;
        let is_running = child.stdout.take().expect("it is piped").read_exact(&mut [0]).is_ok();
        let failure = if is_running { None } else { Some(child.wait()?) };
        io::copy(&mut messages_so_far, &mut io::stderr())?;
        io::Result::Ok(failure)
    };
    match start().context("can't start the machine's process")? {
        Some(exit) => Err(NotStarted(status::for_exit(exit)).into()),
        None => Ok(()),
    }
}

/// The subcommand `monitor`.
pub fn run(store: &Store, Arguments { attach, emulated, flags, name }: Arguments) -> Result<u8> {
    if !emulated {
        rustix::process::setsid().context("can't leave the terminal")?;
    }
    let null = File::open("/dev/null")?;
    let lock = if emulated { null.as_fd() } else { rustix::stdio::stdin() }.try_clone_to_owned()?;
    let claim = store.open(&name)?.inherit_claim(lock);
    if attach {
        return run_attached(claim, flags);
    }
    rustix::stdio::dup2_stdin(null)?;
    let prepared = prepare(claim, flags)?;
    if let Err(reason) = ringlet::host::check_kvm() {
        return emulate::run_machine(
            prepared,
            &monitor_words(&name, flags, &["--emulated"]),
            reason,
        );
    }
    let mut signals = Signals::new(TERMINATION_SIGNALS).context("can't catch signals")?;
    supervise(prepared, flags, |prepared| {
        let monitor = prepared.start()?;
        let stopper = monitor.stopper();
        threads::spawn("signals", move || {
            signals.forever().for_each(|_| stopper.stop(DEFAULT_GRACE))
        })?;
        // The caller may be gone, which is no reason to stop.
        let _ = io::stdout().write_all(b"\n");
        Ok((monitor, ()))
    })
}

/// Runs the machine with its command on this process's streams.
pub fn run_attached(claim: Claim, flags: Flags) -> Result<u8> {
    let words = monitor_words(claim.name(), flags, &["--emulated", "--attach"]);
    let prepared = prepare(claim, flags)?;
    if let Err(reason) = ringlet::host::check_kvm() {
        return emulate::run_machine(prepared, &words, reason);
    }
    let wants_terminal = prepared.info()?.has_terminal;
    supervise(prepared, flags, |prepared| {
        // Once the command runs, no signal may end this process before the guest has saved its files.
        let foreground = Foreground::catch_signals()?.never_exit_afterwards();
        let attach = |command: &mut Command| {
            let recorded = command.get_env("TERM").map(OsString::from);
            foreground::attach(command, wants_terminal);
            command.envs(recorded.map(|term| ("TERM", term)));
        };
        let monitor = prepared.start_attached(attach)?;
        foreground.hand_over(|| Ok(monitor), Monitor::remote)
    })
}

fn prepare(claim: Claim, flags: Flags) -> Result<PreparedMachine> {
    ringlet_program::raise_fd_limit();
    ringlet::defer_teardown();
    let prepared = claim.sandbox(!flags.no_sandbox).prepare()?;
    cgroup::warn_if_memory_is_short(prepared.vm());
    Ok(prepared)
}

/// Has `start` start the machine, and waits for its end. What else `start` returns is kept until then.
fn supervise<T>(
    prepared: PreparedMachine,
    flags: Flags,
    start: impl FnOnce(PreparedMachine) -> Result<(Monitor, T)>,
) -> Result<u8> {
    let info = prepared.info()?;
    if !flags.no_sandbox {
        prepared.confine_process()?;
    }
    let (monitor, _kept) = start(prepared)?;
    let timeout = Timeout::default();
    timeout.start(monitor.remote(), info.timeout)?;
    let result = monitor.wait_and_inspect(|vm, exit| {
        hints::explain_exit(vm, info.memory, exit.code().is_some_and(|code| code != 0));
    });
    let exit = result.inspect_err(|error| hints::warn_of_oom(&error.to_string(), info.memory))?;
    Ok(timeout.status_or(status::for_exit(exit)))
}
