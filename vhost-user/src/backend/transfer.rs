//! Copies a device's state to or from the frontend, on a thread, so that messages are still handled
//! meanwhile.

use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::mpsc;

use ringlet_sys::threads;

use crate::protocol::{MAX_STATE, REPLY_TIMEOUT};

/// A transfer in progress. Its thread ends at the latest when the frontend closes the channel.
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

    /// Waits for the transfer. Returns the state if this side received it.
    pub(super) fn finish(self) -> io::Result<Option<Vec<u8>>> {
        self.0.recv_timeout(REPLY_TIMEOUT).map_err(|_| io::ErrorKind::TimedOut)?
    }
}
