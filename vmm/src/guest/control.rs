//! The agent's control connection.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use ringlet_agent::protocol::{self, Done, Greeting, Request};

use crate::ending::{Ending, printable};
use crate::error::Doing;
use crate::{Error, Result};

/// Generous, since a guest on an emulated host is a hundred times slower than on hardware.
const BOOT_TIMEOUT: Duration = Duration::from_secs(180);
const BOOT_TIMEOUT_PER_CPU: Duration = Duration::from_secs(2);

pub struct Control {
    connection: UnixStream,
    ending: Arc<Ending>,
}

impl Control {
    /// Any connection to the agent will do.
    pub fn new(connection: UnixStream, ending: Arc<Ending>) -> Self {
        Self { connection, ending }
    }

    /// Waits for a guest with `cpus` to boot and mount its file systems.
    pub fn await_ready(connection: UnixStream, cpus: u8, ending: Arc<Ending>) -> Result<Self> {
        let limit = BOOT_TIMEOUT + BOOT_TIMEOUT_PER_CPU * cpus.into();
        connection.set_read_timeout(Some(limit)).doing("wait for the guest")?;
        let greeting: Greeting =
            protocol::receive(&connection).map_err(|error| match error.kind() {
                io::ErrorKind::WouldBlock => Error::GuestSilent { log: ending.log_tail() },
                _ => ending.explain(),
            })?;
        greeting.map_err(|reason| Error::Guest(printable(&reason)))?;
        let control = Self::new(connection, ending);
        // Linux loses the time that it takes to start its timers.
        control.ask(&Request::SetTime(UNIX_EPOCH.elapsed().unwrap_or_default()))?;
        // Writing out the guest's data takes as long as the host's disks do.
        control.connection.set_read_timeout(None).doing("wait for the guest")?;
        Ok(control)
    }

    /// Has the guest end its processes and write out their data.
    pub fn quiesce(&self) -> Result<()> {
        self.ask(&Request::Quiesce)
    }

    fn ask(&self, request: &Request) -> Result<()> {
        protocol::send(&self.connection, request)
            .and_then(|()| protocol::receive(&self.connection))
            .map(|Done| ())
            .map_err(|_| self.ending.explain())
    }
}
