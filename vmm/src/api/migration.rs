//! The bodies of the routes for live migration. Their doc comments are the descriptions in
//! `docs/openapi.json`.

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize, Serializer, ser};

use super::bodies::absolute_utf8;
use crate::error::{Error, Result, invalid};
use crate::migration::{self, Migration, MigrationListener, MigrationTls};
use crate::options;

/// What happens at the timeout.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(inline))]
enum TimeoutStrategy {
    #[default]
    #[serde(rename = "Cancel")]
    Cancel,
    #[serde(rename = "Ignore")]
    Ignore,
}

/// A request to send a migration.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename = "SendMigration")]
pub struct SendMigration {
    /// Where the receiver listens: `unix:PATH` or `tcp:HOST:PORT`.
    #[serde(rename = "destination_url", serialize_with = "absolute_url")]
    destination: String,
    /// Pass open files, taps, sockets and shared memory to a receiver on this host.
    #[serde(rename = "local", default)]
    is_local: bool,
    /// The longest that the guest should be stopped for. By default 300.
    #[serde(rename = "downtime_ms")]
    downtime_ms: Option<NonZeroU64>,
    /// How long to try to meet that downtime. By default 3600.
    #[serde(rename = "timeout_s")]
    timeout_s: Option<NonZeroU64>,
    /// Whether the migration then fails, or finishes with a longer downtime.
    #[serde(rename = "timeout_strategy", default)]
    timeout_strategy: TimeoutStrategy,
    /// Let write locks on shares be read locks during the downtime, instead of waiting for the guest to
    /// have none. Ringlet's own.
    #[serde(rename = "allow_lock_gap", default, skip_serializing_if = "std::ops::Not::not")]
    allows_lock_gap: bool,
    /// A directory with ca-cert.pem, client-cert.pem and client-key.pem, which TCP needs.
    #[serde(rename = "tls_dir", default, serialize_with = "absolute_path")]
    tls_directory: Option<PathBuf>,
    /// With false, TCP goes without TLS. Ringlet's own.
    #[serde(rename = "tls", skip_serializing_if = "Option::is_none")]
    tls: Option<bool>,
}

/// A request to receive a migration.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename = "ReceiveMigration")]
pub struct ReceiveMigration {
    /// Where to listen: `unix:PATH` or `tcp:HOST:PORT`.
    #[serde(rename = "receiver_url", serialize_with = "absolute_url")]
    receiver: String,
    /// A directory with ca-cert.pem, server-cert.pem and server-key.pem, which TCP needs.
    #[serde(rename = "tls_dir", default, serialize_with = "absolute_path")]
    tls_directory: Option<PathBuf>,
    /// With false, TCP goes without TLS. Ringlet's own.
    #[serde(rename = "tls", skip_serializing_if = "Option::is_none")]
    tls: Option<bool>,
}

/// How far a migration has got.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct MigrationProgress {
    /// The pass over memory, from 1. Each sends what the guest wrote during the one before.
    pub round: u32,
    /// The bytes that were sent in all.
    pub sent_bytes: u64,
    /// The bytes that this round has yet to look at.
    pub remaining_bytes: u64,
    /// For how much of the time the vCPUs are held back.
    pub throttle_percent: u32,
    /// The time since the start.
    pub elapsed_ms: u64,
}

impl From<migration::MigrationProgress> for MigrationProgress {
    fn from(progress: migration::MigrationProgress) -> Self {
        Self {
            round: progress.round,
            sent_bytes: progress.sent_bytes,
            remaining_bytes: progress.remaining_bytes,
            throttle_percent: progress.throttle_percent,
            elapsed_ms: progress.elapsed.as_millis() as u64,
        }
    }
}

/// The server has another working directory.
fn absolute_url<S: Serializer>(url: &str, out: S) -> Result<S::Ok, S::Error> {
    let Some(path) = url.strip_prefix("unix:").filter(|path| !path.is_empty()) else {
        return out.serialize_str(url);
    };
    out.serialize_str(&format!(
        "unix:{}",
        absolute_utf8(path.as_ref()).map_err(ser::Error::custom)?
    ))
}

fn absolute_path<S: Serializer>(path: &Option<PathBuf>, out: S) -> Result<S::Ok, S::Error> {
    path.as_deref().map(absolute_utf8).transpose().map_err(ser::Error::custom)?.serialize(out)
}

/// Reads a `key=value` list, in which the address at the start may go without its `key`.
fn parse_list<T: DeserializeOwned>(key: &str, text: &str) -> Result<T> {
    let has_key = text.split_once('=').is_some_and(|(first, _)| !first.contains(':'));
    options::parse(&if has_key { text.into() } else { format!("{key}={text}") })
}

impl FromStr for SendMigration {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse_list("destination_url", text)
    }
}

impl FromStr for ReceiveMigration {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse_list("receiver_url", text)
    }
}

/// `needs_tls` is the process's default.
fn choose_tls(
    directory: Option<&Path>,
    tls: Option<bool>,
    needs_tls: bool,
) -> Result<Option<MigrationTls>> {
    Ok(match (directory, tls) {
        (Some(_), Some(false)) => invalid!("give either tls_dir or tls=off"),
        (Some(directory), _) => Some(MigrationTls::Directory(directory.into())),
        (None, tls) => (!tls.unwrap_or(needs_tls)).then_some(MigrationTls::Off),
    })
}

impl SendMigration {
    pub(super) fn migration(self, needs_tls: bool) -> Result<Migration> {
        let mut migration = Migration::to(self.destination)
            .local(self.is_local)
            .allow_lock_gap(self.allows_lock_gap)
            .finish_at_timeout(self.timeout_strategy == TimeoutStrategy::Ignore);
        migration.tls = choose_tls(self.tls_directory.as_deref(), self.tls, needs_tls)?;
        if let Some(milliseconds) = self.downtime_ms {
            migration.downtime = Duration::from_millis(milliseconds.get());
        }
        if let Some(seconds) = self.timeout_s {
            migration.timeout = Duration::from_secs(seconds.get());
        }
        Ok(migration)
    }
}

impl ReceiveMigration {
    pub(super) fn listen(self, needs_tls: bool) -> Result<MigrationListener> {
        MigrationListener::bind(
            &self.receiver,
            choose_tls(self.tls_directory.as_deref(), self.tls, needs_tls)?,
        )
    }
}
