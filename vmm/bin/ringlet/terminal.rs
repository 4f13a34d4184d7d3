//! The terminal that `ringlet` was started on.

use std::io::{self, stdin, stdout};

use parking_lot::Mutex;
use rustix::termios::{self, OptionalActions, Termios};

/// The modes to go back to. Global, like the terminal, so that any thread can restore them.
static SAVED: Mutex<Option<Termios>> = Mutex::new(None);

/// The rows and columns of standard output, if it is a terminal.
pub fn size() -> Option<(u16, u16)> {
    termios::tcgetwinsize(stdout()).ok().map(|size| (size.ws_row, size.ws_col))
}

/// Whether standard input is a terminal that another job has. Touching it would stop this one.
pub fn is_in_background() -> bool {
    termios::tcgetpgrp(stdin()).is_ok_and(|owner| owner != rustix::process::getpgrp())
}

pub fn is_raw() -> bool {
    SAVED.lock().is_some()
}

/// Passes every key on standard input through as it is typed, until dropped.
pub struct RawMode(());

impl RawMode {
    /// Does nothing unless standard input is a terminal in the foreground.
    pub fn enter() -> io::Result<Self> {
        if let Ok(usual) = termios::tcgetattr(stdin())
            && !is_in_background()
        {
            let mut raw = usual.clone();
            raw.make_raw();
            *SAVED.lock() = Some(usual);
            termios::tcsetattr(stdin(), OptionalActions::Now, &raw)?;
        }
        Ok(Self(()))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        restore();
    }
}

pub fn restore() {
    if let Some(usual) = SAVED.lock().take() {
        // This fails only if the terminal is gone.
        let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &usual);
    }
}
