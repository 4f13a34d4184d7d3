//! The images that a user has pulled.

mod convert;
mod directory;
mod index;
mod pull;

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use directory::{BLOBS, Directory, ROOTS};
use index::{Index, Record};
use pull::Pull;
use ringlet_sys::sigxfsz;

use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::image::Image;
use crate::manifest::{Config, parse};
use crate::progress::Progress;
use crate::reference::{Location, Reference};

/// A directory of images. Any number of threads and processes may use it at once.
#[derive(Clone, Debug)]
pub struct Store(Directory);

fn disk_usage(path: &Path) -> u64 {
    path.metadata().map_or(0, |metadata| metadata.blocks() * 512)
}

/// Returns the bytes that the files took.
fn remove_files(paths: impl IntoIterator<Item = PathBuf>) -> io::Result<u64> {
    let mut freed = 0;
    for path in paths.into_iter().filter(|path| path.exists()) {
        // A machine keeps its image's root through a hard link.
        freed += if path.metadata()?.nlink() == 1 { disk_usage(&path) } else { 0 };
        fs::remove_file(path)?;
    }
    Ok(freed)
}

impl Store {
    /// The store that `ringlet` uses: `images` in `$RINGLET_DATA_DIR`, or else in `ringlet` in the
    /// user's data directory.
    pub fn for_user() -> Result<Self> {
        Ok(Self::new(ringlet_sys::data_directory().ok_or(Error::NoDirectory)?.join("images")))
    }

    /// The store in `directory`, which the first pull creates.
    pub fn new(directory: impl Into<PathBuf>) -> Self {
        Self(Directory(directory.into()))
    }

    fn error(&self) -> impl Fn(io::Error) -> Error {
        |source| Error::Store { directory: self.0.0.clone(), source }
    }

    fn index(&self) -> Result<Index> {
        self.0.index().map_err(self.error())
    }

    fn image(&self, id: &Digest, record: &Record) -> Result<Image> {
        let config = fs::read(self.0.blob(id)).and_then(|bytes| parse::<Config>(&bytes));
        let damaged =
            format_args!("the image {} is damaged; remove it, and pull it again", id.short());
        let config = config.context(damaged).map_err(self.error())?;
        let path = self.0.root(id);
        let layers: u64 = record.layers.iter().map(|layer| disk_usage(&self.0.blob(layer))).sum();
        Ok(Image {
            id: id.hex().into(),
            names: record.names.iter().cloned().collect(),
            size: disk_usage(&path) + layers,
            path,
            pulled: UNIX_EPOCH
                .checked_add(Duration::from_secs(record.pulled))
                .unwrap_or(UNIX_EPOCH),
            defaults: config.defaults,
        })
    }

    /// All images, the last pulled first.
    pub fn list(&self) -> Result<Vec<Image>> {
        let index = self.index()?;
        let images = index.images.iter().map(|(id, record)| self.image(id, record));
        let mut images = images.collect::<Result<Vec<_>>>()?;
        images.sort_by_key(|image| std::cmp::Reverse(image.pulled));
        Ok(images)
    }

    /// The stored image with this name or ID.
    pub fn find(&self, reference: &Reference) -> Result<Option<Image>> {
        let index = self.index()?;
        index.find(reference)?.map(|id| self.image(id, &index.images[id])).transpose()
    }

    /// The image to run. A registry is asked only if the store lacks the image. A file or directory is
    /// always looked at, and is converted again if it has another image by now.
    pub fn get(&self, reference: &Reference, progress: impl Fn(Progress) + Sync) -> Result<Image> {
        let index = self.index()?;
        if let Location::Remote(_) = reference.location
            && let Some(id) = index.find(reference)?.filter(|id| self.0.has(id))
        {
            return self.image(id, &index.images[id]);
        }
        self.pull(reference, progress)
    }

    /// Fetches the image that `reference` names now, unless the store has that, and gives it the name.
    /// `progress` is called often, and from several threads.
    pub fn pull(&self, reference: &Reference, progress: impl Fn(Progress) + Sync) -> Result<Image> {
        self.index()?;
        let _lock = self.0.lock_for_adding().map_err(self.error())?;
        let pull = Pull { directory: &self.0, report: &progress };
        let (id, record) = sigxfsz::blocked_during(|| pull.run(reference)).map_err(|source| {
            match source.kind() {
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
                    Error::Full { directory: self.0.0.clone(), source }
                }
                _ => Error::Pull { name: reference.to_string(), source },
            }
        })?;
        self.image(&id, &record)
    }

    /// Removes a name, and with its last name the image. An ID removes the image with all its names.
    /// VMs that use the image keep running. Returns the bytes freed.
    pub fn remove(&self, reference: &Reference) -> Result<u64> {
        let _lock = self.0.lock_for_removing().map_err(self.error())?;
        let name = reference.to_string();
        let index = self.index()?;
        let Some(id) = index.find(reference)? else {
            return Err(Error::Unknown { name: reference.id_prefix.clone().unwrap_or(name) });
        };
        let names = &index.images[id].names;
        let removed = if names.len() > 1 && names.contains(&name) {
            let forget = |index: &mut Index| {
                index.images.entry(id.clone()).or_default().names.remove(&name);
                0
            };
            self.0.update_index(forget)
        } else {
            self.remove_images(|other, _| other == id)
        };
        removed.map_err(self.error())
    }

    /// Removes the images that have no name left, or with `all` every image, and the layers of
    /// unfinished pulls. Returns the bytes freed.
    pub fn prune(&self, all: bool) -> Result<u64> {
        let _lock = self.0.lock_for_removing().map_err(self.error())?;
        let prune = || {
            // On a full disk, this may make the room for the new index.
            let freed = self.remove_unlisted()?;
            Ok(freed + self.remove_images(|_, record| all || record.names.is_empty())?)
        };
        prune().map_err(self.error())
    }

    fn files_of(&self, index: &Index) -> BTreeSet<PathBuf> {
        let blobs = index.blobs().into_iter().map(|digest| self.0.blob(digest));
        blobs.chain(index.images.keys().map(|id| self.0.root(id))).collect()
    }

    fn remove_unlisted(&self) -> io::Result<u64> {
        let listed = self.files_of(&self.0.index()?);
        let entries =
            fs::read_dir(self.0.0.join(BLOBS))?.chain(fs::read_dir(self.0.0.join(ROOTS))?);
        let paths = entries.map(|entry| Ok(entry?.path())).collect::<io::Result<BTreeSet<_>>>()?;
        remove_files(&paths - &listed)
    }

    fn remove_images(&self, is_removed: impl Fn(&Digest, &Record) -> bool) -> io::Result<u64> {
        let remove = |index: &mut Index| index.images.retain(|id, record| !is_removed(id, record));
        let mut index = self.0.index()?;
        let before = self.files_of(&index);
        remove(&mut index);
        let unused = &before - &self.files_of(&index);
        let is_full = |error: &io::Error| {
            matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
        };
        match self.0.update_index(remove) {
            Ok(()) => remove_files(unused),
            // The files must go first, to make room for the new index.
            Err(error) if is_full(&error) => {
                let freed = remove_files(unused)?;
                self.0.update_index(remove).map(|()| freed)
            }
            Err(error) => Err(error),
        }
    }
}
