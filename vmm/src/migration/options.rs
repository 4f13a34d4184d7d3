//! What a user chooses for a migration, and learns of it.

#[cfg(feature = "migration-tls")]
use std::path::PathBuf;
use std::time::Duration;

/// Whether a migration over TCP is protected. There is no default, since the stream has the guest's secrets,
/// and names the files that the receiver opens.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum MigrationTls {
    /// Mutual TLS, with the PEM files in this directory: `ca-cert.pem`, and `client-cert.pem` and
    /// `client-key.pem` for a sender, or `server-cert.pem` and `server-key.pem` for a receiver.
    #[cfg(feature = "migration-tls")]
    Directory(PathBuf),
    /// Plain TCP, for a network that only trusted hosts can reach.
    Off,
}

/// Where and how to [migrate](crate::Vm::migrate) a VM.
#[derive(Clone, Debug)]
#[must_use]
pub struct Migration {
    pub(crate) destination: String,
    pub(crate) tls: Option<MigrationTls>,
    pub(crate) is_local: bool,
    pub(crate) downtime: Duration,
    pub(crate) timeout: Duration,
    pub(crate) finishes_at_timeout: bool,
    pub(crate) allows_lock_gap: bool,
}

impl Migration {
    pub(crate) const DEFAULT_DOWNTIME: Duration = Duration::from_millis(300);
    pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3600);

    /// A migration to the [listener](crate::MigrationListener) at `unix:PATH` or `tcp:HOST:PORT`.
    pub fn to(destination: impl Into<String>) -> Self {
        Self {
            destination: destination.into(),
            tls: None,
            is_local: false,
            downtime: Self::DEFAULT_DOWNTIME,
            timeout: Self::DEFAULT_TIMEOUT,
            finishes_at_timeout: false,
            allows_lock_gap: false,
        }
    }

    /// A migration over TCP needs this.
    pub fn tls(self, tls: MigrationTls) -> Self {
        Self { tls: Some(tls), ..self }
    }

    /// Passes open files, taps and sockets to a receiver on this host, and guest RAM too if that is
    /// [shared](crate::VmBuilder::shared_memory). The destination must be a Unix socket.
    pub fn local(self, is_local: bool) -> Self {
        Self { is_local, ..self }
    }

    /// The longest that the guest should be stopped for, by default 300 ms. A guest that writes too fast
    /// for that is slowed down.
    pub fn downtime(self, downtime: Duration) -> Self {
        Self { downtime, ..self }
    }

    /// How long to try to meet the downtime, by default an hour.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// At the timeout, stops the guest for as long as the rest takes, instead of giving up.
    pub fn finish_at_timeout(self, finishes_at_timeout: bool) -> Self {
        Self { finishes_at_timeout, ..self }
    }

    /// Lets the guest's write locks on shares be read locks during the downtime, so that another program
    /// could read what the guest has half written. Without this, a migration over TCP needs a moment at
    /// which the guest has no write lock.
    pub fn allow_lock_gap(self, allows_lock_gap: bool) -> Self {
        Self { allows_lock_gap, ..self }
    }
}

/// How far a migration has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MigrationProgress {
    /// The pass over memory, from 1. Each sends what the guest wrote during the one before.
    pub round: u32,
    /// The bytes of memory and of temporary disks that were sent in all.
    pub sent_bytes: u64,
    /// The bytes that this round has yet to look at.
    pub remaining_bytes: u64,
    /// For how much of the time the vCPUs are held back.
    pub throttle_percent: u32,
    /// The time since the start.
    pub elapsed: Duration,
    /// For how long the guest was stopped, once it runs at the receiver.
    pub downtime: Option<Duration>,
}
