//! The messages of a live migration. `docs/migration.md` describes the stream around them.

use std::collections::BTreeMap;
use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::arch;
use crate::fs::LockDescription;
use crate::machine::Machine;
use crate::snapshot::Placement;

/// The version of the stream that this release sends. It receives every earlier one.
///
/// A new key needs only `#[serde(default)]`, unless an older release must not ignore it.
pub const VERSION: u32 = 1;

/// The sender's first message, which describes a VM whose config has the type `C`.
#[derive(Deserialize, Serialize)]
pub struct Offer<C> {
    /// The guest's architecture, as `uname -m` names it.
    #[serde(rename = "arch")]
    pub arch: String,
    /// The VM's config, which stays as it is during the migration.
    #[serde(rename = "config")]
    pub config: C,
    /// Where the guest knows its devices to be.
    #[serde(rename = "placement")]
    pub placement: Placement,
    /// Lets the receiver refuse an unsuitable guest before its memory is sent. A local migration has none.
    #[serde(rename = "processor")]
    pub processor: Option<arch::Processor>,
    /// The protocol version of the agent in the guest, if it has one.
    #[serde(rename = "agent_version")]
    pub agent_version: u32,
    /// The id and the length of each temporary image whose contents are in the stream.
    #[serde(rename = "images")]
    pub images: Vec<(String, u64)>,
    /// What each file descriptor of a local migration is, in the order in which they follow.
    #[serde(rename = "fds")]
    pub fds: Vec<FdRole>,
}

/// What a file descriptor is.
#[derive(Clone, Deserialize, Serialize)]
pub enum FdRole {
    /// The memfd with guest RAM.
    #[serde(rename = "ram")]
    Ram,
    /// The image of the device with this id.
    #[serde(rename = "image")]
    Image(String),
    /// The next queue of the tap of the device with this id.
    #[serde(rename = "tap")]
    Tap(String),
    /// A Unix socket that listens at this absolute path.
    #[serde(rename = "listener")]
    Listener(OsString),
    /// The connection to the daemon of the device with this id.
    #[serde(rename = "daemon")]
    Daemon(String, Daemon),
}

/// What a vhost-user daemon has told its frontend.
#[derive(Clone, Deserialize, Serialize)]
pub struct Daemon {
    /// The features that the guest may have.
    #[serde(rename = "features")]
    pub features: u64,
    /// The configuration space.
    #[serde(rename = "config", with = "serde_bytes")]
    pub config: Vec<u8>,
    /// The size of each shared memory region, by id.
    #[serde(rename = "regions")]
    pub regions: BTreeMap<u8, u64>,
}

/// The receiver's answer to an [`Offer`] that it can take.
#[derive(Deserialize, Serialize)]
pub struct Acceptance {
    /// The receiver's wall clock, in nanoseconds since 1970.
    #[serde(rename = "wall_time")]
    pub wall_time: u64,
}

/// The sender's last data, from a VM that has stopped.
#[derive(Deserialize, Serialize)]
pub struct FinalState {
    /// The vCPUs and the devices. The time at which they were saved is by the receiver's clock.
    #[serde(rename = "machine")]
    pub machine: Machine,
    /// Whether a user had paused the VM.
    #[serde(rename = "is_paused")]
    pub is_paused: bool,
    /// The id of a share and what it locks, for each of the file descriptors that follow.
    #[serde(rename = "lock_fds", default)]
    pub lock_fds: Vec<(String, LockDescription)>,
}
