//! Gives a command in a guest this process's terminal, signals and exit status.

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

use crate::status;
use crate::terminal::{self, RawMode};

/// The signals that are sent to end a process, and that can be caught.
pub const TERMINATION_SIGNALS: [i32; 8] =
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGPWR];

/// The rows and columns of a pseudo-terminal that stands for no real one.
const DEFAULT_SIZE: (u16, u16) = (24, 80);

pub fn command(argv: &[OsString]) -> Command {
    let mut command = Command::new(&argv[0]);
    command.args(&argv[1..]);
    command
}

/// Puts a command on this process's streams. It gets a pseudo-terminal if standard output is a
/// terminal, or if it `wants_terminal`.
pub fn attach(command: &mut Command, wants_terminal: bool) {
    if let Some((rows, columns)) = terminal::size().or(wants_terminal.then_some(DEFAULT_SIZE)) {
        command.terminal(rows, columns);
        if let Some(term) = env::var_os("TERM").or(wants_terminal.then(|| "xterm".into())) {
            command.env("TERM", term);
        }
    }
    if terminal::is_in_background() {
        command.stdin(Stdio::null());
    }
}

/// Boots a guest, runs a command in it, and returns the guest and the status to exit with.
///
/// Signals go to the command. Before it has started and after it has exited, they end this process.
pub fn run<G>(
    boot: impl FnOnce() -> ringlet::Result<G>,
    spawn: impl FnOnce(&mut G) -> Result<Child>,
) -> Result<(G, u8)> {
    let remote = Arc::new(Mutex::new(None));
    forward_signals(remote.clone())?;
    let mut guest = boot()?;

    // The lock makes a signal that arrives during the spawn wait for the command.
    let mut locked_remote = remote.lock();
    let _raw_mode = match terminal::size() {
        Some(_) => Some(RawMode::enter().context("can't use the terminal")?),
        None => None,
    };
    let mut child = spawn(&mut guest)?;
    // The terminal may have been resized during the boot.
    forward(SIGWINCH, Some(locked_remote.insert(child.remote())));
    drop(locked_remote);

    let exit = child.wait()?;
    let status = match (exit.code(), exit.signal()) {
        (Some(code), _) => code as u8,
        (None, Some(signal)) => status::for_signal(signal),
        (None, None) => status::OWN_FAILURE,
    };
    Ok((guest, status))
}

fn forward_signals(command: Arc<Mutex<Option<Remote>>>) -> Result<()> {
    let mut signals = Signals::new(TERMINATION_SIGNALS.iter().chain(&[SIGWINCH]))
        .context("can't catch signals")?;
    threads::spawn("signals", move || {
        for signal in signals.forever() {
            forward(signal, command.lock().as_ref());
        }
    })
    .context("can't start a thread")?;
    Ok(())
}

fn forward(signal: i32, command: Option<&Remote>) {
    match (signal, command.filter(|command| !command.has_exited())) {
        (SIGWINCH, Some(command)) => {
            if let Some((rows, columns)) = terminal::size() {
                command.resize(rows, columns);
            }
        }
        (SIGWINCH, None) => {}
        // These come from the keyboard, which signals a whole process group.
        (SIGINT | SIGQUIT, Some(command)) => command.signal_group(signal),
        (_, Some(command)) => command.signal(signal),
        (_, None) => {
            terminal::restore();
            std::process::exit(status::for_signal(signal).into());
        }
    }
}
