//! What a guest has changed in its overlay shares, and how the host takes that.
//!
//! The guest only says what it has now. The host alone compares that with its own files, decides what
//! is a conflict, and keeps hidden names out.

mod applied;
mod apply;
mod compare;
mod host;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

pub(super) use applied::Applied;
use host::HostTree;
use ringlet_agent::archive::at;
use ringlet_agent::protocol::Request;
use serde::{Deserialize, Serialize};

use super::directory::Directory;
use super::record::{Record, file_time_now};
use crate::error::{Error, Result, invalid};
use crate::guest::AgentConnection;

/// A path's state on one side. Owners, times and extended attributes don't count.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Version {
    #[serde(rename = "absent")]
    Absent,
    #[serde(rename = "directory")]
    Directory {
        #[serde(rename = "mode")]
        mode: u32,
    },
    #[serde(rename = "file")]
    #[non_exhaustive]
    File {
        #[serde(rename = "mode")]
        mode: u32,
        #[serde(rename = "len")]
        len: u64,
        /// The XXH3-128 of the contents.
        #[serde(rename = "hash")]
        hash: u128,
    },
    #[serde(rename = "symlink")]
    Symlink(OsString),
    /// A device, a FIFO or a socket.
    #[serde(rename = "special")]
    Special,
}

/// What applying a [`Change`] does on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum ChangeKind {
    Added,
    Modified,
    Deleted,
}

/// A path that differs between the guest and the host.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Change {
    /// The shared directory on the host.
    pub directory: PathBuf,
    /// The path in that directory.
    pub path: PathBuf,
    /// What the host has.
    pub host: Version,
    /// What the guest has.
    pub guest: Version,
    /// Whether the host's version may be one that the guest never saw, and that would be lost.
    pub is_conflict: bool,
    /// The index of its overlay.
    overlay: usize,
    /// Where the spool has the guest's contents.
    offset: u64,
}

impl Change {
    /// What applying it does.
    pub fn kind(&self) -> ChangeKind {
        match (&self.host, &self.guest) {
            (Version::Absent, _) => ChangeKind::Added,
            (_, Version::Absent) => ChangeKind::Deleted,
            _ => ChangeKind::Modified,
        }
    }
}

struct Overlay {
    /// The share's id.
    id: String,
    host: HostTree,
}

/// A machine's [changes](super::Machine::changes) at one moment, with the contents that the guest had.
pub struct Changes {
    machine: Directory,
    overlays: Vec<Overlay>,
    /// Each directory comes before its entries.
    list: Vec<Change>,
    /// A temporary file with the guest's contents, one after another.
    spool: File,
    /// The most that the guest may send.
    max_len: u64,
    /// The record of earlier applications, as it will be after this one.
    applied: Applied,
    fetched_at: Duration,
}

impl Changes {
    pub(super) fn new(machine: &Directory) -> Result<Self> {
        let record = Record::read(machine)?;
        let mut overlays = Vec::new();
        for share in record.config.shares.iter().filter(|share| share.is_overlay) {
            overlays.push(Overlay { id: share.id.clone(), host: HostTree::open(share)? });
        }
        if overlays.is_empty() {
            invalid!("the machine {:?} has no share with the option `overlay`", machine.name);
        }
        Ok(Self {
            machine: machine.clone(),
            overlays,
            list: Vec::new(),
            spool: tempfile::tempfile_in(&machine.path).map_err(machine.error("compare"))?,
            max_len: record.config.scratch_disk().map_or(0, |disk| disk.size),
            applied: Applied::read(machine)?,
            fetched_at: file_time_now(),
        })
    }

    pub(super) fn fetch(&mut self, connect: &dyn Fn() -> Result<AgentConnection>) -> Result<()> {
        for index in 0..self.overlays.len() {
            let agent = connect()?;
            agent.send(&Request::PackChanges(self.overlays[index].id.clone()))?;
            self.compare(index, &agent.socket).map_err(|error| {
                match agent.transfer_error(error) {
                    Error::Copy { source } => self.machine.error("compare")(source),
                    other => other,
                }
            })?;
        }
        Ok(())
    }

    /// The changes, by share and path.
    pub fn list(&self) -> &[Change] {
        &self.list
    }

    /// The contents of a change's regular file on the host and in the guest. Each is empty on a side that
    /// has no such file.
    pub fn contents(&self, change: &Change) -> Result<[Vec<u8>; 2]> {
        let read = || {
            let [mut host, mut guest] = [Vec::new(), Vec::new()];
            if let Version::File { .. } = change.host {
                self.overlays[change.overlay]
                    .host
                    .open_file(&change.path)?
                    .read_to_end(&mut host)?;
            }
            if let Version::File { len, .. } = change.guest {
                guest.resize(len as usize, 0);
                self.spool.read_exact_at(&mut guest, change.offset)?;
            }
            Ok([host, guest])
        };
        read().map_err(at(&change.path)).map_err(self.machine.error("compare"))
    }

    fn spool_len(&self) -> io::Result<u64> {
        (&self.spool).stream_position()
    }
}
