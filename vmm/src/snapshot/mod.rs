//! A VM in a directory, to go on from later, any number of times.
//!
//! Every type that is encoded here is a part of the format, and so are its fields' names. A new
//! field needs `#[serde(default)]`, and one that an older Ringlet mustn't ignore a new version.

mod areas;
mod chain;
mod file;
mod image_times;
pub mod images;
mod pages;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fmt, io};

pub use areas::areas;
use chain::Chain;
use file::Draft;
use pages::Pages;
use ringlet_state::{decode, encode};
use ringlet_virtqueue::Memory;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::config::{MemoryConfig, SavedConfig};
use crate::machine::{self, MachineState, PmemRange, layout};
use crate::{Error, Result, random};

/// Each layer takes a descriptor and some time at each restore.
const MAX_LAYERS: usize = 128;

type Id = [u8; 16];

#[derive(Deserialize, Serialize)]
struct State<V> {
    id: Id,
    parent: Option<Parent>,
    pages: Pages,
    vm: V,
}

#[derive(Deserialize, Serialize)]
struct Parent {
    id: Id,
    /// From the child's directory, so that the two can move together.
    path: OsString,
}

#[derive(Deserialize, Serialize)]
pub struct SavedVm {
    pub config: SavedConfig,
    pub machine: MachineState,
    /// Format 1 has none.
    #[serde(default)]
    pub images: Option<images::Fingerprints>,
}

/// A snapshot that has been found sound. It stays usable even if it is replaced or removed.
pub struct Snapshot<V = SavedVm> {
    pub directory: PathBuf,
    pub vm: V,
    id: Id,
    /// The mtime of its file.
    written_at: SystemTime,
    /// Its own directory and those of its ancestors, without symbolic links.
    lineage: Vec<PathBuf>,
    chain: Chain,
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_tuple("Snapshot").field(&self.directory).finish()
    }
}

impl<V: DeserializeOwned> Snapshot<V> {
    pub fn open(directory: &Path) -> Result<Self> {
        Self::read(directory).map_err(Error::restoring(directory))
    }

    fn read(directory: &Path) -> io::Result<Self> {
        let opened = file::open(directory)?;
        let State { id, mut parent, pages, vm } = decode(&opened.state)?;
        let written_at = opened.file.metadata()?.modified()?;
        let (mut layers, mut lineage) = (vec![(opened, pages)], vec![directory.canonicalize()?]);
        while let Some(Parent { id, path }) = parent {
            if layers.len() == MAX_LAYERS {
                return Err(file::damaged("it has too many ancestors"));
            }
            let path = lineage[lineage.len() - 1].join(path);
            let blame = |error: io::Error| {
                let cause = format!("it builds on the snapshot in {}, but {error}", path.display());
                io::Error::new(error.kind(), cause)
            };
            let opened = file::open(&path).map_err(blame)?;
            let state: State<IgnoredAny> = decode(&opened.state).map_err(blame)?;
            if state.id != id {
                return Err(blame(io::Error::other("another has replaced that; put it back")));
            }
            lineage.push(path.canonicalize()?);
            layers.push((opened, state.pages));
            parent = state.parent;
        }
        let mut chain = Chain::default();
        layers.into_iter().rev().try_for_each(|(opened, pages)| chain.push(opened, &pages))?;
        Ok(Self { directory: directory.into(), vm, id, written_at, lineage, chain })
    }
}

impl<V> Snapshot<V> {
    /// Makes the guest's RAM, and puts back what it wrote to `pmem`.
    pub fn memory(&self, config: &MemoryConfig, pmem: &[PmemRange]) -> Result<Memory> {
        let mappable = layout::ram(config.size).filter(|_| !config.is_in_a_file());
        let overlays = self.chain.overlays(mappable);
        let memory = machine::allocate(config, &overlays)?;
        let filled = self.chain.fill(&areas(&memory, pmem), &overlays);
        filled.map(|()| memory).map_err(Error::restoring(&self.directory))
    }
}

/// A snapshot in the making. Only [`add_memory`](Self::add_memory) needs the VM to stand still.
pub struct Writer {
    draft: Draft,
    parent: Option<Parent>,
    ancestors: Chain,
    pages: Pages,
}

/// The way from one directory to another. Neither has a symbolic link in it.
fn relative(from: &Path, to: &Path) -> PathBuf {
    let common = from.iter().zip(to).take_while(|(one, other)| one == other).count();
    from.iter().skip(common).map(|_| "..".as_ref()).chain(to.iter().skip(common)).collect()
}

impl Writer {
    pub fn begin(directory: &Path, parent: Option<&Path>) -> io::Result<Self> {
        let open = |path: &Path| {
            Snapshot::<IgnoredAny>::read(path).map_err(|error| {
                let cause = format!("can't build on the snapshot in {}: {error}", path.display());
                io::Error::new(error.kind(), cause)
            })
        };
        let (parent, pages) = (parent.map(open).transpose()?, Pages::default());
        let draft = Draft::begin(directory)?;
        let Some(Snapshot { id, lineage, chain, .. }) = parent else {
            return Ok(Self { draft, parent: None, ancestors: Chain::default(), pages });
        };
        let directory = directory.canonicalize()?;
        if lineage.contains(&directory) {
            let cause = "the diff would replace a snapshot that it builds on; put it elsewhere";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, cause));
        }
        if lineage.len() == MAX_LAYERS {
            let cause =
                format!("at most {} diffs follow a full snapshot; take one", MAX_LAYERS - 1);
            return Err(io::Error::new(io::ErrorKind::InvalidInput, cause));
        }
        let parent = Some(Parent { id, path: relative(&directory, &lineage[0]).into() });
        Ok(Self { draft, parent, ancestors: chain, pages })
    }

    pub fn add_memory(&mut self, memory: &Memory, pmem: &[PmemRange]) -> io::Result<()> {
        self.pages = pages::write(&mut self.draft, &areas(memory, pmem), &self.ancestors)?;
        Ok(())
    }

    pub fn commit(self, vm: impl Serialize) -> io::Result<()> {
        let Self { draft, parent, pages, .. } = self;
        draft.commit(&encode(&State { id: random::bytes()?, parent, pages, vm }))
    }
}
