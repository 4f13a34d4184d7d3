//! Brings an image into the store.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::sync::OnceLock;
use std::thread;
use std::time::UNIX_EPOCH;

use parking_lot::Mutex;

use super::convert::convert;
use super::directory::Directory;
use super::index::Record;
use crate::digest::Digest;
use crate::error::Context;
use crate::manifest::{Config, Descriptor, parse};
use crate::progress::{Counter, Progress, Report};
use crate::reference::{Location, Reference, Remote};
use crate::registry::Repository;
use crate::source::{LocalImage, Slice};

/// As many as Docker makes.
const PARALLEL_DOWNLOADS: usize = 3;

pub struct Pull<'a> {
    pub directory: &'a Directory,
    pub report: Report<'a>,
}

impl Pull<'_> {
    /// The caller holds the lock for adding.
    pub fn run(&self, reference: &Reference) -> io::Result<(Digest, Record)> {
        let (id, layers) = match &reference.location {
            Location::Remote(remote) => self.add_remote(remote)?,
            Location::Local(format, path) => {
                let image = LocalImage::open(*format, path, &self.directory.drafts())?;
                let id = Digest::of(&image.config);
                if !self.directory.has(&id) {
                    self.add(&image.config, image.layers.len(), || Ok(image.layers))?;
                }
                (id, BTreeSet::new())
            }
        };
        let name = reference.to_string();
        // Each run of an image in a file comes here, and should not wait for the disk.
        if let Some(record) = self.directory.index()?.images.remove(&id)
            && record.names.contains(&name)
            && layers.is_subset(&record.layers)
        {
            return Ok((id, record));
        }
        self.directory.update_index(|index| {
            for record in index.images.values_mut() {
                record.names.remove(&name);
            }
            let pulled = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
            let record =
                index.images.entry(id.clone()).or_insert(Record { pulled, ..Record::default() });
            record.names.insert(name);
            record.layers.extend(layers);
            (id, record.clone())
        })
    }

    /// Returns the image's ID, and those of its layers that the store has.
    fn add_remote(&self, remote: &Remote) -> io::Result<(Digest, BTreeSet<Digest>)> {
        let repository = Repository::new(remote, self.report)?;
        let manifest = repository.manifest()?;
        let id = manifest.config.digest;
        let digests = || manifest.layers.iter().map(|layer| &layer.digest);
        if !self.directory.has(&id) {
            self.add(&repository.config(&id)?, manifest.layers.len(), || {
                self.download(&repository, &manifest.layers)?;
                digests().map(|digest| Slice::open(&self.directory.blob(digest))).collect()
            })?;
        }
        let stored = digests().filter(|digest| self.directory.blob(digest).exists());
        Ok((id, stored.cloned().collect()))
    }

    /// Asks for the `layers` only if the `config` suits this host.
    fn add(
        &self,
        config: &[u8],
        layer_count: usize,
        layers: impl FnOnce() -> io::Result<Vec<Slice>>,
    ) -> io::Result<()> {
        let parsed: Config = parse(config).context("its config")?;
        let diff_ids = parsed.diff_ids(layer_count)?;
        let layers = layers()?;
        let id = Digest::of(config);
        let root = self.directory.draft()?;
        convert(layers, diff_ids, root.as_file(), self.report)?;
        self.directory.add(root, &self.directory.root(&id))?;
        let mut draft = self.directory.draft()?;
        draft.write_all(config)?;
        self.directory.add(draft, &self.directory.blob(&id))
    }

    /// Downloads the layers that the store lacks. The first failure ends the other downloads.
    fn download(&self, repository: &Repository, layers: &[Descriptor]) -> io::Result<()> {
        let missing = layers.iter().filter(|layer| !self.directory.blob(&layer.digest).exists());
        let missing = BTreeMap::from_iter(missing.map(|layer| (&layer.digest, layer)));
        let total = missing.values().map(|layer| layer.size).sum();
        let queue = Mutex::new(missing.into_values());
        let counter = Counter::default();
        let failure = OnceLock::new();
        let received = |len| {
            (self.report)(Progress::Downloading { done: counter.add(len), total });
            failure.get().map_or(Ok(()), |_| Err(io::Error::other("another download has failed")))
        };
        let download = |layer: &Descriptor| {
            let draft = self.directory.draft()?;
            repository.download(layer, draft.as_file(), received)?;
            self.directory.add(draft, &self.directory.blob(&layer.digest))
        };
        let next = || queue.lock().next().filter(|_| failure.get().is_none());
        let work = || {
            while let Some(layer) = next() {
                if let Err(error) =
                    download(layer).context(format_args!("layer {}", layer.digest.short()))
                {
                    let _ = failure.set(error);
                }
            }
        };
        thread::scope(|scope| {
            for _ in 1..PARALLEL_DOWNLOADS {
                // If no thread can start, this one does all the work.
                let _ = thread::Builder::new().spawn_scoped(scope, work);
            }
            work();
        });
        failure.into_inner().map_or(Ok(()), Err)
    }
}
