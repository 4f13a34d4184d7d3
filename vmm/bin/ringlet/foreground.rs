//! Makes a command in a guest behave like this process: its terminal, signals and exit status.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;

use anyhow::{Context, Result};
use libc::{SIGALRM, SIGHUP, SIGINT, SIGPWR, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
use parking_lot::Mutex;
use ringlet::{Child, Command, Remote, Stdio};
use ringlet_sys::threads;
use signal_hook::iterator::Signals;

use crate::terminal::{self, RawMode};

/// The signals that are sent to end a process, and that it can catch.
pub const ENDING_SIGNALS: [i32; 8] =
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGPWR];

pub fn status_for(signal: i32) -> u8 {
    128 + signal as u8
}

/// A command on this process's streams, with a terminal if its output is one.
pub fn command(words: &[OsString]) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    if let Some((rows, columns)) = terminal::size() {
        command.terminal(rows, columns).envs(env::var_os("TERM").map(|term| ("TERM", term)));
    }
    if terminal::is_in_background() {
        command.stdin(Stdio::null());
    }
    command
}

/// Boots a guest, runs a command in it, and returns the guest and the status to exit with.
///
/// Signals go to the command. Before it has started and after it has exited, they end this process.
pub fn run<G>(
    boot: impl FnOnce() -> ringlet::Result<G>,
    spawn: impl FnOnce(&mut G) -> ringlet::Result<Child>,
) -> Result<(G, u8)> {
    let target = Arc::new(Mutex::new(None));
    let mut signals =
        Signals::new(ENDING_SIGNALS.iter().chain(&[SIGWINCH])).context("can't catch signals")?;
    let receiver = target.clone();
    threads::spawn("signals", move || {
        signals.forever().for_each(|signal| forward(signal, receiver.lock().as_ref()))
    })
    .context("can't start a thread")?;

    let mut guest = boot()?;
    // A signal that comes while the command is starting waits for it.
    let mut starting = target.lock();
    let _raw =
        terminal::size().map(|_| RawMode::enter()).transpose().context("can't use the terminal")?;
    let mut child = spawn(&mut guest)?;
    // A resize during the boot had nobody to go to.
    forward(SIGWINCH, Some(starting.insert(child.remote())));
    drop(starting);

    let status = child.wait()?;
    let code = status.code().map(|code| code as u8).or(status.signal().map(status_for));
    Ok((guest, code.unwrap_or(crate::OWN_FAILURE)))
}

fn forward(signal: i32, command: Option<&Remote>) {
    match (signal, command.filter(|command| !command.has_exited())) {
        (SIGWINCH, command) => {
            if let Some((command, (rows, columns))) = command.zip(terminal::size()) {
                command.resize(rows, columns);
            }
        }
        // These come from the keyboard, which signals a whole job.
        (SIGINT | SIGQUIT, Some(command)) => command.signal_group(signal),
        (_, Some(command)) => command.signal(signal),
        (_, None) => {
            terminal::restore();
            std::process::exit(status_for(signal).into());
        }
    }
}
