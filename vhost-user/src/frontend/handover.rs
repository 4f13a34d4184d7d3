//! Hands a daemon's connection to another VMM process, for a local migration.
//!
//! The daemon stays connected and keeps its state. Only one of the two processes speaks to it at a time,
//! and the receiver says nothing until the guest is its own. So a receiver that dies leaves no
//! conversation half finished.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use ringlet_devices::Handover;
use ringlet_state::migration as saved;

use super::connection::Connection;
use super::{Kind, Remote, Shared};

/// The daemon behind a [`Remote`].
#[derive(Clone)]
pub struct Daemon(Arc<Shared>);

impl Daemon {
    /// Fails unless the daemon can mark its writes in a dirty log.
    pub fn check_logs_writes(&self) -> io::Result<()> {
        let state = self.0.state.lock();
        let checked = state.connection().and_then(|connection| {
            let cause =
                "it has no dirty log; use one of Ringlet's daemons, or migrate with local=on";
            if connection.logs_writes() { Ok(()) } else { Err(io::Error::other(cause)) }
        });
        checked.map_err(|error| self.0.with_context(error))
    }

    /// The arguments for [`Remote::inherit`]. Until [`end_lending`](Self::end_lending), the daemon keeps
    /// its state to itself when the device is suspended.
    pub fn lend(&self) -> io::Result<(OwnedFd, saved::Daemon)> {
        let mut state = self.0.state.lock();
        let connection = state.connection().map_err(|error| self.0.with_context(error))?;
        let socket = connection.socket.try_clone()?;
        state.is_lent = true;
        let description = &self.0.description;
        let daemon = saved::Daemon {
            features: description.features,
            config: description.config.clone(),
            regions: description.regions.iter().map(|region| (region.id, region.size)).collect(),
        };
        Ok((socket.into(), daemon))
    }

    /// Fails if the connection that was [lent](Self::lend) has since been closed.
    pub fn check_still_lent(&self) -> io::Result<()> {
        let restarted = || self.0.with_context(io::Error::other("it has restarted; try again"));
        self.0.state.lock().is_lent.then_some(()).ok_or_else(restarted)
    }

    /// See [`lend`](Self::lend).
    pub fn end_lending(&self) {
        self.0.state.lock().is_lent = false;
    }
}

impl Remote {
    /// Like [`connect`](Self::connect), with another process's connection. The device starts
    /// [released](Handover::release).
    pub fn inherit(
        path: &Path,
        kind: Kind,
        (socket, daemon): (OwnedFd, saved::Daemon),
        on_loss: impl FnOnce(io::Error) + Send + 'static,
    ) -> io::Result<Self> {
        let connection = Connection::new(socket.into(), kind.queues())?;
        let description = kind.describe_from(daemon)?;
        let remote = Self::new(path, kind, description, connection, on_loss)?;
        let mut state = remote.shared.state.lock();
        state.is_released = true;
        state.is_inherited = true;
        drop(state);
        Ok(remote)
    }

    /// The daemon, for a migration.
    pub fn daemon(&self) -> Daemon {
        Daemon(self.shared.clone())
    }
}

impl Handover for Remote {
    fn release(&self) -> io::Result<()> {
        self.shared.state.lock().is_released = true;
        Ok(())
    }

    fn acquire(&self) -> io::Result<()> {
        self.shared.acquire().map_err(|error| self.shared.with_context(error))
    }
}

impl Shared {
    /// Takes the connection back, or for the first time.
    fn acquire(&self) -> io::Result<()> {
        let mut state = self.state.lock();
        state.is_released = false;
        if !std::mem::take(&mut state.is_inherited) {
            return Ok(());
        }
        if let Some(connection) = &mut state.connection {
            connection.negotiate()?;
        }
        if state.session.is_none() {
            return Ok(());
        }
        state.send(|daemon, active| {
            daemon.send_features_and_memory(&active.activation, 0)?;
            match active.activation.saved.take() {
                Some(saved) if self.has_regions() => self.load(daemon, &saved.contents),
                _ => Ok(()),
            }
        })
    }

    /// A daemon maps its files into a new process's regions only when it loads its state.
    pub(super) fn has_regions(&self) -> bool {
        !self.description.regions.is_empty()
    }
}
