//! The size of the console's terminal.

use std::fs::File;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::termios::tcgetwinsize;

use crate::runtime::{LiveConfig, Notify};

/// The size that a guest's console has, which follows a terminal of the host.
pub struct TerminalSize {
    terminal: Option<Arc<File>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    columns_and_rows: [u16; 2],
    notify: Option<Notify>,
    has_driver: bool,
}

impl TerminalSize {
    /// Without a `terminal`, the size stays unknown.
    pub fn new(terminal: Option<Arc<File>>) -> Arc<Self> {
        Arc::new(Self { terminal, state: Mutex::default() })
    }

    /// Linux reads the size only after an interrupt, so the first [`refresh`](Self::refresh) must find a change.
    pub(super) fn start(&self) {
        let mut state = self.state.lock();
        state.has_driver = true;
        state.columns_and_rows = [0; 2];
    }

    /// Reads the terminal's size, and tells the guest if it has changed.
    pub fn refresh(&self) {
        let Some(Ok(size)) = self.terminal.as_ref().map(tcgetwinsize) else { return };
        let mut state = self.state.lock();
        let new = [size.ws_col, size.ws_row];
        if std::mem::replace(&mut state.columns_and_rows, new) != new
            && state.has_driver
            && let Some(notify) = &state.notify
        {
            notify();
        }
    }
}

impl LiveConfig for TerminalSize {
    fn read(&self) -> Vec<u8> {
        self.state.lock().columns_and_rows.map(u16::to_le_bytes).concat()
    }

    fn reset(&self, notify: Notify) {
        *self.state.lock() = State { notify: Some(notify), ..Default::default() };
    }
}
