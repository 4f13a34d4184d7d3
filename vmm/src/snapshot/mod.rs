//! Writes and reads snapshots. The schema of their state is in the crate `ringlet-state`.

mod areas;
mod chain;
mod disks;
mod file;
mod format1;
mod image_times;
pub mod images;
mod pages;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fmt, io};

pub use areas::{Area, areas, overlap};
use chain::Chain;
use file::Draft;
use ringlet_state::snapshot::{self as saved, ArchTag, Id, Pages, Parent, Placement, StoredImage};
use ringlet_state::{decode, encode};
use ringlet_virtqueue::Memory;
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::arch;
use crate::config::{MemoryConfig, VmConfig};
use crate::error::{Error, Result};
use crate::memory::{self, PmemRange};
use crate::random;

/// Each layer costs a file descriptor and some time at each restore.
const MAX_LAYERS: usize = 128;

pub type SavedVm = saved::Vm<VmConfig>;

/// What a reader wants of the VM in a snapshot's state.
pub trait Decode: DeserializeOwned {
    fn decode(file: &file::Opened) -> io::Result<saved::Snapshot<Self>> {
        decode_state(&file.state)
    }
}

impl Decode for IgnoredAny {}

impl Decode for SavedVm {
    fn decode(file: &file::Opened) -> io::Result<saved::Snapshot<Self>> {
        match file.format {
            ..=2 => decode_state(&file.state).map(format1::convert),
            3.. => decode_state(&file.state),
        }
    }
}

pub fn check_arch(saved: &str) -> io::Result<()> {
    if saved != arch::NAME {
        return Err(io::Error::other(format!(
            "its guest is {}, and this host {}; restore it on a host like the one that saved it",
            saved.escape_debug(),
            arch::NAME
        )));
    }
    Ok(())
}

fn decode_state<V: DeserializeOwned>(bytes: &[u8]) -> io::Result<saved::Snapshot<V>> {
    match decode::<saved::Snapshot<V>>(bytes) {
        Ok(state) => check_arch(&state.arch).map(|()| state),
        // Another architecture has other keys, so the architecture is the cause to report.
        Err(error) => check_arch(&decode::<ArchTag>(bytes)?.arch).and(Err(error)),
    }
}

/// A snapshot whose checksums are right. It stays usable even if its file is replaced or removed.
pub struct Snapshot<V = SavedVm> {
    pub directory: PathBuf,
    pub vm: V,
    id: Id,
    /// The mtime of its file.
    written_at: SystemTime,
    /// Its own directory and those of its ancestors, without symbolic links.
    lineage: Vec<PathBuf>,
    chain: Chain,
    /// The images in its file, by device id, and the part of the file that has them.
    images: BTreeMap<String, StoredImage>,
    image_area: Range<u64>,
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_tuple("Snapshot").field(&self.directory).finish()
    }
}

impl<V: Decode> Snapshot<V> {
    pub fn open(directory: &Path) -> Result<Self> {
        Self::read(directory).map_err(Error::restoring(directory))
    }

    fn read(directory: &Path) -> io::Result<Self> {
        let opened = file::open(directory)?;
        let saved::Snapshot { id, mut parent, pages, images, vm, .. } = V::decode(&opened)?;
        let written_at = opened.file.metadata()?.modified()?;
        let image_area = opened.end_of_pages..opened.end_of_images;
        let mut layers = vec![(opened, pages)];
        let mut lineage = vec![directory.canonicalize()?];
        while let Some(Parent { id, path }) = parent {
            if layers.len() == MAX_LAYERS {
                return Err(file::damaged("it has too many ancestors"));
            }
            let path = lineage[lineage.len() - 1].join(path);
            let in_parent = |error: io::Error| {
                let cause = format!("it builds on the snapshot in {}, but {error}", path.display());
                io::Error::new(error.kind(), cause)
            };
            let opened = file::open(&path).map_err(in_parent)?;
            let state = decode_state::<IgnoredAny>(&opened.state).map_err(in_parent)?;
            if state.id != id {
                return Err(in_parent(io::Error::other("another has replaced that; put it back")));
            }
            lineage.push(path.canonicalize()?);
            layers.push((opened, state.pages));
            parent = state.parent;
        }
        let mut chain = Chain::default();
        for (opened, pages) in layers.into_iter().rev() {
            chain.push(opened, &pages)?;
        }
        Ok(Self {
            directory: directory.into(),
            vm,
            id,
            written_at,
            lineage,
            chain,
            images,
            image_area,
        })
    }
}

impl Snapshot {
    /// The saved config, without the file descriptors that it may have had.
    pub fn config(&self) -> VmConfig {
        self.vm.config.clone()
    }

    pub fn placement(&self) -> Placement {
        self.vm.placement.clone()
    }
}

impl<V> Snapshot<V> {
    /// Allocates and fills guest RAM, and puts back what the guest wrote to `pmem` that discards writes.
    pub fn memory(&self, config: &MemoryConfig, pmem: &[PmemRange]) -> Result<Memory> {
        let mappable = config.usable_ranges().filter(|_| !config.is_file_backed());
        let overlays = self.chain.overlays(mappable);
        let memory = memory::allocate(config, &overlays)?;
        let filled = self.chain.fill(&areas(&memory, pmem), &overlays);
        filled.map(|()| memory).map_err(Error::restoring(&self.directory))
    }
}

/// Writes a snapshot. Only [`add_memory`](Self::add_memory) needs the VM to be paused.
pub struct Writer {
    draft: Draft,
    parent: Option<Parent>,
    ancestors: Chain,
    pages: Pages,
    images: BTreeMap<String, StoredImage>,
    /// Whether the snapshot must survive a crash of the host.
    pub is_lasting: bool,
}

/// The relative path from one canonical directory to another.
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
        let parent = parent.map(open).transpose()?;
        let full = Self {
            draft: Draft::begin(directory)?,
            parent: None,
            ancestors: Chain::default(),
            pages: Pages::default(),
            images: BTreeMap::new(),
            is_lasting: true,
        };
        let Some(Snapshot { id, lineage, chain, .. }) = parent else { return Ok(full) };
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
        Ok(Self { parent, ancestors: chain, ..full })
    }

    pub fn add_memory(&mut self, memory: &Memory, pmem: &[PmemRange]) -> io::Result<()> {
        self.pages = pages::write(&mut self.draft, &areas(memory, pmem), &self.ancestors)?;
        Ok(())
    }

    pub fn has_image(&self, id: &str) -> bool {
        self.images.contains_key(id)
    }

    pub fn commit(self, vm: impl Serialize) -> io::Result<()> {
        let Self { draft, parent, pages, images, is_lasting, .. } = self;
        let id = random::bytes()?;
        let state = saved::Snapshot { arch: arch::NAME.into(), id, parent, pages, images, vm };
        draft.commit(&encode(&state), is_lasting)
    }
}
