//! Signals, on their way from the host to a command.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use libc::{SIGALRM, SIGHUP, SIGINT, SIGPWR, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
use ringlet::Remote;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};
use signal_hook::iterator::Signals;

use crate::console;

/// In the order of their numbers, from 1.
const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD \
    CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
const FORWARDED: [i32; 9] =
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGPWR, SIGWINCH];

pub fn parse(text: &str) -> Result<i32, &'static str> {
    let name = text.to_ascii_uppercase();
    let name = name.strip_prefix("SIG").unwrap_or(&name);
    let named = (1..).zip(NAMES.split(' ')).find(|it| it.1 == name).map(|it| it.0);
    (named.or(text.parse().ok()).filter(|it| (0..=64).contains(it)))
        .ok_or("write a name like TERM, or a number up to 64")
}

/// What a signal on the host means for its command.
#[derive(Deserialize, Serialize)]
pub enum Notice {
    Signal(i32),
    Size(u16, u16),
}

impl Notice {
    pub fn of(signal: i32) -> Self {
        let (rows, columns) = console::size(io::stdout());
        if signal == SIGWINCH { Self::Size(rows, columns) } else { Self::Signal(signal) }
    }

    pub fn give(self, command: &Remote) {
        match self {
            Self::Signal(signal) => command.signal(signal),
            Self::Size(rows, columns) => command.resize(rows, columns),
        }
    }
}

/// Keeps signals until there is somebody to take them.
pub struct Catcher(Signals);

impl Catcher {
    pub fn new() -> io::Result<Self> {
        Signals::new(FORWARDED).map(Self)
    }

    pub fn add(&self, signal: i32) -> io::Result<()> {
        self.0.add_signal(signal)
    }

    /// Those that have come. It may return early, with none.
    pub fn wait(&mut self) -> impl Iterator<Item = i32> {
        self.0.wait()
    }

    pub fn forward(mut self, take: impl FnMut(i32) + Send + 'static) -> anyhow::Result<()> {
        crate::fork::spawn_thread("signals", move || self.0.forever().for_each(take))
    }
}

/// A process of the host, whose id can't pass to another meanwhile.
pub struct Target(OwnedFd);

impl Target {
    pub fn open(pid: i32) -> io::Result<Self> {
        Ok(Self(pidfd_open(
            Pid::from_raw(pid).ok_or(io::ErrorKind::NotFound)?,
            PidfdFlags::empty(),
        )?))
    }

    /// Real-time signals are left out, and so is 0.
    pub fn signal(&self, number: i32) -> io::Result<()> {
        Ok(Signal::from_named_raw(number).map_or(Ok(()), |it| pidfd_send_signal(&self.0, it))?)
    }

    fn exits_within(&self, limit: Option<&Timespec>) -> io::Result<bool> {
        let wait = || poll(&mut [PollFd::new(&self.0, PollFlags::IN)], limit);
        Ok(rustix::io::retry_on_intr(wait)? > 0)
    }

    pub fn await_exit(&self) -> io::Result<()> {
        self.exits_within(None).map(drop)
    }

    pub fn has_exited(&self) -> io::Result<bool> {
        self.exits_within(Some(&Timespec::default()))
    }
}

impl AsFd for Target {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
