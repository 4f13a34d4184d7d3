//! `--timeout`, which holds whatever the guest does.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{process, thread};

use anyhow::{Context, Result};
use ringlet::Remote;
use ringlet_sys::threads;

use crate::{status, terminal};

/// How long a guest has to end the command and write out its data.
const GRACE: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
pub struct Timeout(Arc<AtomicBool>);

impl Timeout {
    /// Kills the `command` after the `limit`, and this process if it lasts much longer.
    pub fn start(&self, command: Remote, limit: Option<Duration>) -> Result<()> {
        let Some(limit) = limit else { return Ok(()) };
        let has_expired = self.0.clone();
        let watch = move || {
            thread::sleep(limit);
            // A guest may claim that the command has exited, and then never finish.
            if !command.has_exited() {
                has_expired.store(true, Relaxed);
                tracing::warn!("the command has run for {limit:?}, which is its --timeout");
                // This blocks if the guest has stopped reading.
                let _ = threads::spawn("timeout", move || command.signal(libc::SIGKILL));
            }
            thread::sleep(GRACE);
            tracing::warn!(
                "gave up on the guest, which hadn't ended {GRACE:?} after the --timeout"
            );
            terminal::restore();
            process::exit(status::TIMED_OUT.into());
        };
        threads::spawn("timeout", watch).map(drop).context("can't start a thread")
    }

    /// The status to exit with, given the command's own.
    pub fn status_or(&self, own: u8) -> u8 {
        if self.0.load(Relaxed) { status::TIMED_OUT } else { own }
    }
}
