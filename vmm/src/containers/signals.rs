//! Forwards signals from the host to a process in the guest.

use std::io;

use anyhow::Result;
use libc::{SIGALRM, SIGHUP, SIGINT, SIGPWR, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
use serde::{Deserialize, Serialize};
use signal_hook::iterator::Signals;

use super::{console, threads};
use crate::Remote;

const FORWARDED: [i32; 9] =
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGPWR, SIGWINCH];

/// What a signal on the host means for the process in the guest.
#[derive(Deserialize, Serialize)]
pub enum ProcessEvent {
    Signal(i32),
    /// The terminal's new rows and columns.
    Size(u16, u16),
}

impl ProcessEvent {
    pub fn from_signal(signal: i32) -> Self {
        if signal != SIGWINCH {
            return Self::Signal(signal);
        }
        let (rows, columns) = console::window_size(io::stdout());
        Self::Size(rows, columns)
    }

    pub fn deliver(self, process: &Remote) {
        match self {
            Self::Signal(signal) => process.signal(signal),
            Self::Size(rows, columns) => process.resize(rows, columns),
        }
    }
}

/// Catches the signals that are forwarded, and keeps them pending until they are read.
pub struct SignalCatcher(Signals);

impl SignalCatcher {
    pub fn new() -> io::Result<Self> {
        Signals::new(FORWARDED).map(Self)
    }

    pub fn add(&self, signal: i32) -> io::Result<()> {
        self.0.add_signal(signal)
    }

    /// Waits for pending signals. A spurious wakeup returns none.
    pub fn wait(&mut self) -> impl Iterator<Item = i32> {
        self.0.wait()
    }

    /// Calls `handler` for each signal, on a new thread.
    pub fn forward(mut self, handler: impl FnMut(i32) + Send + 'static) -> Result<()> {
        threads::spawn("signals", move || self.0.forever().for_each(handler))
    }
}
