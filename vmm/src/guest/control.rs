//! The agent's control connection.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use ringlet_agent::protocol::{self, Greeting, Quiesce};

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
    /// Waits for a guest with `cpus` to boot and mount its file systems.
    pub fn await_ready(connection: UnixStream, cpus: u8, ending: Arc<Ending>) -> Result<Self> {
        let limit = |timeout| connection.set_read_timeout(timeout).doing("wait for the guest");
        limit(Some(BOOT_TIMEOUT + BOOT_TIMEOUT_PER_CPU * cpus.into()))?;
        let greeting: Greeting =
            protocol::receive(&connection).map_err(|error| match error.kind() {
                io::ErrorKind::WouldBlock => Error::GuestSilent { log: ending.log_tail() },
                _ => ending.explain(),
            })?;
        greeting.map_err(|reason| Error::Guest(printable(&reason)))?;
        // Writing out the guest's data takes as long as the host's disks do.
        limit(None)?;
        Ok(Self { connection, ending })
    }

    /// Has the guest end its processes and write out their data.
    pub fn quiesce(&self) -> Result<()> {
        protocol::send(&self.connection, &Quiesce)
            .and_then(|()| protocol::receive(&self.connection))
            .map(|Quiesce| ())
            .map_err(|_| self.ending.explain())
    }
}
