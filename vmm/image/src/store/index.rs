//! `index.json`, which says what the store has. A file that it doesn't list is left over.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::error::{Context, Error, Result, fail};
use crate::manifest::parse;
use crate::reference::Reference;

/// The version of the whole store.
const VERSION: u32 = 1;

#[derive(Deserialize, Serialize)]
pub struct Index {
    version: u32,
    pub images: BTreeMap<Digest, Record>,
}

#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
pub struct Record {
    pub names: BTreeSet<String>,
    /// The downloaded layers, which are kept for the next pull that has them too.
    pub layers: BTreeSet<Digest>,
    /// In seconds since 1970.
    pub pulled: u64,
}

impl Index {
    pub fn read(path: &Path) -> io::Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }

        let bytes = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Ok(Self { version: VERSION, images: BTreeMap::new() });
            }
            bytes => bytes?,
        };
        let damaged = format_args!("{} is damaged; remove it, and pull again", path.display());
        let Versioned { version } = parse(&bytes).context(damaged)?;
        if version > VERSION {
            fail!(
                "the store has version {version}, and this release knows {VERSION}; upgrade Ringlet"
            );
        }
        parse(&bytes).context(damaged)
    }

    pub fn named(&self, name: &str) -> Option<&Digest> {
        self.images.iter().find(|(_, record)| record.names.contains(name)).map(|(id, _)| id)
    }

    /// The image with this name, or else with this ID.
    pub fn find(&self, reference: &Reference) -> Result<Option<&Digest>> {
        let named = self.named(&reference.to_string());
        let (None, Some(prefix)) = (named, &reference.id_prefix) else { return Ok(named) };
        let mut ids = self.images.keys().filter(|id| id.hex().starts_with(prefix));
        match (ids.next(), ids.next()) {
            (id, None) => Ok(id),
            _ => Err(Error::Ambiguous { prefix: prefix.clone() }),
        }
    }

    /// The files in `blobs` that the images need: their configs and their layers.
    pub fn blobs(&self) -> BTreeSet<&Digest> {
        self.images.iter().flat_map(|(id, record)| record.layers.iter().chain([id])).collect()
    }
}
