//! Gives a command in a guest this process's terminal, signals and exit status.

use std::env;
use std::ffi::OsString;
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
pub fn run<G>(
    boot: impl FnOnce() -> ringlet::Result<G>,
    spawn: impl FnOnce(&mut G) -> Result<Child>,
) -> Result<(G, u8)> {
    let foreground = Foreground::catch_signals()?;
    let mut guest = boot()?;
    let (mut child, _raw_mode) = foreground.hand_over(|| spawn(&mut guest), Child::remote)?;
    Ok((guest, status::for_exit(child.wait()?)))
}

/// Signals go to the command. Before it has started and after it has exited, they end this process.
pub struct Foreground(Arc<Mutex<SignalTarget>>);

#[derive(Default)]
struct SignalTarget {
    command: Option<Remote>,
    ignores_late_signals: bool,
}

impl Foreground {
    pub fn catch_signals() -> Result<Self> {
        let target = Arc::<Mutex<SignalTarget>>::default();
        let mut signals = Signals::new(TERMINATION_SIGNALS.iter().chain(&[SIGWINCH]))
            .context("can't catch signals")?;
        let shared = target.clone();
        let forward = move || signals.forever().for_each(|signal| shared.lock().deliver(signal));
        threads::spawn("signals", forward).context("can't start a thread")?;
        Ok(Self(target))
    }

    /// Ignores the signals that come after the command has exited.
    pub fn never_exit_afterwards(self) -> Self {
        self.0.lock().ignores_late_signals = true;
        self
    }

    /// Gives the terminal and the signals to the command that `spawn` starts.
    pub fn hand_over<C>(
        &self,
        spawn: impl FnOnce() -> Result<C>,
        remote: fn(&C) -> Remote,
    ) -> Result<(C, Option<RawMode>)> {
        // The lock makes a signal that arrives during the spawn wait for the command.
        let mut target = self.0.lock();
        let raw_mode = terminal::size().map(|_| RawMode::enter()).transpose();
        let raw_mode = raw_mode.context("can't use the terminal")?;
        let command = spawn()?;
        target.command = Some(remote(&command));
        // The terminal may have been resized during the boot.
        target.deliver(SIGWINCH);
        Ok((command, raw_mode))
    }
}

impl SignalTarget {
    fn deliver(&self, signal: i32) {
        let is_reachable = |command: &&Remote| self.ignores_late_signals || !command.has_exited();
        match (signal, self.command.as_ref().filter(is_reachable)) {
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
}
