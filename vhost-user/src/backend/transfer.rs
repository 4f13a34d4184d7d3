//! Copies a device's state to or from the front end, while its messages go on.

use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::mpsc;

use ringlet_sys::threads;

use crate::MAX_STATE;
use crate::frontend::ANSWER_LIMIT;

/// A copy under way, on a thread that ends when the front end closes its end.
pub(super) struct Transfer(mpsc::Receiver<io::Result<Option<Vec<u8>>>>);

impl Transfer {
    fn start(
        copy: impl FnOnce() -> io::Result<Option<Vec<u8>>> + Send + 'static,
    ) -> io::Result<Self> {
        let (sender, outcome) = mpsc::channel();
        threads::spawn("device-state", move || sender.send(copy()))?;
        Ok(Self(outcome))
    }

    pub(super) fn send(state: Vec<u8>, mut channel: File) -> io::Result<Self> {
        Self::start(move || channel.write_all(&state).map(|()| None))
    }

    pub(super) fn receive(channel: File) -> io::Result<Self> {
        let mut state = Vec::new();
        Self::start(move || channel.take(MAX_STATE).read_to_end(&mut state).map(|_| Some(state)))
    }

    /// Returns the state, if that was received.
    pub(super) fn finish(self) -> io::Result<Option<Vec<u8>>> {
        self.0.recv_timeout(ANSWER_LIMIT).map_err(|_| io::ErrorKind::TimedOut)?
    }
}
