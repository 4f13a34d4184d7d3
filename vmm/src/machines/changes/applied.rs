//! The record of what the host has taken from a machine's overlays.
//!
//! The guest keeps its own version of a file after that. Without this record, each later edit on the
//! host would look like a change that the guest wants undone.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;
use std::{fs, io};

use ringlet_state::{decode, encode};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::Version;
use crate::error::Result;
use crate::machines::directory::{APPLIED, Directory};
use crate::machines::record::Record;

#[derive(Default, Deserialize, Serialize)]
pub struct Applied {
    /// The guest has seen each file of the host whose ctime is before this, unless `versions` has it.
    #[serde(rename = "since")]
    pub(super) since: Duration,
    /// By share id and path, the guest's version at the last application.
    #[serde(rename = "versions")]
    pub(super) versions: BTreeMap<String, BTreeMap<ByteBuf, Version>>,
    /// By share id, the directories in which the guest no longer saw the host's files at that time.
    #[serde(rename = "detached", default)]
    pub(super) detached: BTreeMap<String, BTreeSet<ByteBuf>>,
}

impl Applied {
    pub fn read(machine: &Directory) -> Result<Self> {
        match fs::read(machine.file(APPLIED)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Ok(Self { since: Record::read(machine)?.created, ..Self::default() })
            }
            bytes => bytes.and_then(|bytes| decode(&bytes)).map_err(machine.error("read")),
        }
    }

    pub fn write(&self, machine: &Directory) -> io::Result<()> {
        machine.write(APPLIED, &encode(self))
    }
}
