//! How a guest ended, and its last words.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::{Error, Result};

const LOG_BYTES: usize = 8 << 10;
const LOG_LINES: usize = 60;
/// A guest that has dropped its connections is usually about to end, and will then say why.
const GRACE: Duration = Duration::from_secs(10);

/// How a VM ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Exit {
    /// The guest powered off.
    PowerOff,
    /// The guest asked for a reset. Only a VM with its own init boots again instead.
    Reset,
    /// The guest's kernel panicked.
    Panic,
    /// A processor faulted while it handled a double fault.
    TripleFault,
    /// The host stopped the VM.
    Stopped,
}

impl fmt::Display for Exit {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::PowerOff => "the guest powered off",
            Self::Reset => "the guest rebooted",
            Self::Panic => "the guest's kernel panicked",
            Self::TripleFault => "the guest crashed with a triple fault",
            Self::Stopped => "the VM was stopped",
        })
    }
}

/// Shared by a guest's threads and by everyone who waits for it.
#[derive(Default)]
pub(crate) struct Ending {
    outcome: Mutex<Option<Result<Exit, Arc<Error>>>>,
    ended: Condvar,
    log: Mutex<VecDeque<u8>>,
}

impl Ending {
    pub(crate) fn log(&self, bytes: &[u8]) {
        let mut log = self.log.lock();
        log.extend(bytes);
        let excess = log.len().saturating_sub(LOG_BYTES);
        log.drain(..excess);
    }

    /// The last lines of the log, made safe to print.
    pub(crate) fn log_tail(&self) -> String {
        let text = printable(&String::from_utf8_lossy(self.log.lock().make_contiguous()));
        let lines: Vec<_> = text.trim().lines().collect();
        lines[lines.len().saturating_sub(LOG_LINES)..].join("\n")
    }

    pub(crate) fn end(&self, outcome: Result<Exit>) {
        *self.outcome.lock() = Some(outcome.map_err(Arc::new));
        self.ended.notify_all();
    }

    /// The outcome, unless the guest still runs after `timeout`.
    pub(crate) fn wait_within(&self, timeout: Duration) -> Option<Result<Exit>> {
        let mut outcome = self.outcome.lock();
        self.ended.wait_while_for(&mut outcome, |it| it.is_none(), timeout);
        outcome.clone().map(|outcome| outcome.map_err(Error::Failed))
    }

    /// The error for a caller whose connection with the guest has broken.
    pub(crate) fn explain(&self) -> Error {
        match self.wait_within(GRACE) {
            Some(Ok(exit)) => Error::GuestEnded { exit, log: self.log_tail() },
            Some(Err(error)) => error,
            None => Error::GuestSilent { log: self.log_tail() },
        }
    }
}

/// Drops the control characters with which a guest's text could command the user's terminal.
pub(crate) fn printable(text: &str) -> String {
    text.chars().filter(|&it| matches!(it, '\n' | '\t') || !it.is_control()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_keeps_its_last_lines_without_control_characters() {
        let ending = Ending::default();
        (0..10_000).for_each(|line| ending.log(format!("\x1b]line {line}\r\n").as_bytes()));
        let tail = ending.log_tail();
        assert!(tail.starts_with("]line 9940\n") && tail.ends_with("\n]line 9999"), "{tail}");
        assert_eq!(ending.log.lock().len(), LOG_BYTES);
    }
}
