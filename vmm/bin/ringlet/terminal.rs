//! The terminal that `ringlet` was started on.

use std::io::{self, stdin, stdout};

use parking_lot::Mutex;
use rustix::termios::{self, OptionalActions, Termios};

/// The terminal's modes from before raw mode. This is global, so that any thread can restore them.
static SAVED_MODES: Mutex<Option<Termios>> = Mutex::new(None);

/// The rows and columns of standard output, if it is a terminal.
pub fn size() -> Option<(u16, u16)> {
    termios::tcgetwinsize(stdout()).ok().map(|size| (size.ws_row, size.ws_col))
}

/// Whether standard input is a terminal with another job in the foreground. Reading that terminal or
/// setting its modes would then stop this process, with SIGTTIN or SIGTTOU.
pub fn is_in_background() -> bool {
    termios::tcgetpgrp(stdin()).is_ok_and(|foreground| foreground != rustix::process::getpgrp())
}

pub fn is_raw() -> bool {
    SAVED_MODES.lock().is_some()
}

/// Keeps standard input in raw mode until it is dropped.
pub struct RawMode(());

impl RawMode {
    /// Does nothing unless standard input is a terminal, and this process is in the foreground.
    pub fn enter() -> io::Result<Self> {
        if let Ok(modes) = termios::tcgetattr(stdin())
            && !is_in_background()
        {
            let mut raw = modes.clone();
            raw.make_raw();
            *SAVED_MODES.lock() = Some(modes);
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

/// Leaves raw mode, if the terminal is in it.
pub fn restore() {
    if let Some(modes) = SAVED_MODES.lock().take() {
        // This fails only if the terminal is gone.
        let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &modes);
    }
}
