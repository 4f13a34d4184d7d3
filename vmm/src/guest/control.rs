//! The agent's control connection.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use ringlet_agent::protocol::{self, Done, Greeting, Request};

use crate::error::{Context, Error, Result};
use crate::outcome::{Outcome, printable};

/// Generous, since a guest on an emulated host is a hundred times slower than on hardware.
const BOOT_TIMEOUT: Duration = Duration::from_secs(180);
const BOOT_TIMEOUT_PER_CPU: Duration = Duration::from_secs(2);

pub struct Control {
    connection: UnixStream,
    outcome: Arc<Outcome>,
}

impl Control {
    /// Any connection to the agent will do.
    pub fn new(connection: UnixStream, outcome: Arc<Outcome>) -> Self {
        Self { connection, outcome }
    }

    /// Waits for a guest with `cpus` to boot and mount its file systems.
    pub fn wait_for_boot(connection: UnixStream, cpus: u8, outcome: Arc<Outcome>) -> Result<Self> {
        let timeout = BOOT_TIMEOUT + BOOT_TIMEOUT_PER_CPU * cpus.into();
        connection.set_read_timeout(Some(timeout)).context("wait for the guest")?;
        let greeting: Greeting =
            protocol::receive(&connection).map_err(|error| match error.kind() {
                io::ErrorKind::WouldBlock => Error::GuestSilent { log: outcome.log_tail() },
                _ => outcome.disconnect_error(),
            })?;
        greeting.map_err(|reason| Error::Guest(printable(&reason)))?;
        let control = Self::new(connection, outcome);
        // The guest's clock lags by the time that Linux took to start its timers.
        control.ask(&Request::SetTime(UNIX_EPOCH.elapsed().unwrap_or_default()))?;
        // Writing out the guest's data takes as long as the host's disks do.
        control.connection.set_read_timeout(None).context("wait for the guest")?;
        Ok(control)
    }

    /// Has the guest kill its processes and write out their data.
    pub fn quiesce(&self) -> Result<()> {
        self.ask(&Request::Quiesce)
    }

    fn ask(&self, request: &Request) -> Result<()> {
        protocol::send(&self.connection, request)
            .and_then(|()| protocol::receive(&self.connection))
            .map(|Done| ())
            .map_err(|_| self.outcome.disconnect_error())
    }
}
