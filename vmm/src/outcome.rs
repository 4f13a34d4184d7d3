//! A VM's exit and the end of its serial log, for everyone who waits for the VM.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::error::{Error, Result};
use crate::exit::Exit;

const LOG_BYTES: usize = 8 << 10;
const LOG_LINES: usize = 60;
/// How long to wait for the exit of a guest that has dropped its connections. The exit usually
/// follows at once, and makes a better error than the broken connection.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Outcome {
    result: Mutex<Option<Result<Exit, Arc<Error>>>>,
    ended: Condvar,
    log: Mutex<VecDeque<u8>>,
}

impl Outcome {
    /// Appends serial output, and drops the oldest.
    pub fn log(&self, bytes: &[u8]) {
        let mut log = self.log.lock();
        log.extend(bytes);
        let excess = log.len().saturating_sub(LOG_BYTES);
        log.drain(..excess);
    }

    /// The last lines of the log, made safe to print.
    pub fn log_tail(&self) -> String {
        let text = printable(&String::from_utf8_lossy(self.log.lock().make_contiguous()));
        let lines: Vec<_> = text.trim().lines().collect();
        lines[lines.len().saturating_sub(LOG_LINES)..].join("\n")
    }

    /// Records how the VM ended, and wakes all waiters.
    pub fn set(&self, result: Result<Exit>) {
        *self.result.lock() = Some(result.map_err(Arc::new));
        self.ended.notify_all();
    }

    /// How the VM ended, or `None` if it still runs after `timeout`.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<Exit>> {
        let mut result = self.result.lock();
        self.ended.wait_while_for(&mut result, |result| result.is_none(), timeout);
        result.clone().map(|result| result.map_err(Error::Failed))
    }

    /// The error for a caller whose connection to the VM has broken.
    pub fn disconnect_error(&self) -> Error {
        match self.wait_timeout(EXIT_TIMEOUT) {
            Some(Ok(exit)) => Error::GuestEnded { exit, log: self.log_tail() },
            Some(Err(error)) => error,
            None => Error::GuestSilent { log: self.log_tail() },
        }
    }
}

/// Drops control characters, so that a guest's text can't send escape sequences to a terminal.
pub fn printable(text: &str) -> String {
    let is_safe = |character: &char| matches!(character, '\n' | '\t') || !character.is_control();
    text.chars().filter(is_safe).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_keeps_its_last_lines_without_control_characters() {
        let outcome = Outcome::default();
        (0..10_000).for_each(|line| outcome.log(format!("\x1b]line {line}\r\n").as_bytes()));
        let tail = outcome.log_tail();
        assert!(tail.starts_with("]line 9940\n") && tail.ends_with("\n]line 9999"), "{tail}");
        assert_eq!(outcome.log.lock().len(), LOG_BYTES);
    }
}
