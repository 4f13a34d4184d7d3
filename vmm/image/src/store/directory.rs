//! The store's files and locks. `docs/images.md` describes them.
//!
//! A file gets its name only once it is complete and on the disk, and the index names it after that.
//! So a reader needs no lock, and a crash leaves nothing but unlisted files.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::index::Index;
use crate::digest::Digest;

const INDEX: &str = "index.json";
pub const BLOBS: &str = "blobs";
pub const ROOTS: &str = "roots";
const DRAFTS: &str = "tmp";

#[derive(Clone, Debug)]
pub struct Directory(pub PathBuf);

impl Directory {
    pub fn blob(&self, digest: &Digest) -> PathBuf {
        self.0.join(BLOBS).join(digest.hex())
    }

    pub fn root(&self, id: &Digest) -> PathBuf {
        self.0.join(ROOTS).join(id.hex()).with_extension("erofs")
    }

    /// Whether an image's files are there, listed or not.
    pub fn has(&self, id: &Digest) -> bool {
        self.root(id).exists() && self.blob(id).exists()
    }

    pub fn drafts(&self) -> PathBuf {
        self.0.join(DRAFTS)
    }

    pub fn index(&self) -> io::Result<Index> {
        Index::read(&self.0.join(INDEX))
    }

    /// Images may be private, so only the user can enter the store.
    fn open_lock(&self, name: &str) -> io::Result<File> {
        for directory in [BLOBS, ROOTS, DRAFTS] {
            DirBuilder::new().recursive(true).mode(0o700).create(self.0.join(directory))?;
        }
        File::options().read(true).append(true).create(true).open(self.0.join(name))
    }

    /// Keeps files from being removed. If no other pull runs, this removes the drafts of killed ones.
    pub fn lock_for_adding(&self) -> io::Result<File> {
        let lock = self.open_lock("lock")?;
        if lock.try_lock().is_ok() {
            self.remove_drafts()?;
        }
        lock.lock_shared()?;
        Ok(lock)
    }

    /// Waits for all pulls to end, and keeps new ones from starting.
    pub fn lock_for_removing(&self) -> io::Result<File> {
        let lock = self.open_lock("lock")?;
        if lock.try_lock().is_err() {
            tracing::info!("waiting for another process to finish with the images");
            lock.lock()?;
        }
        self.remove_drafts()?;
        Ok(lock)
    }

    fn remove_drafts(&self) -> io::Result<()> {
        fs::read_dir(self.drafts())?.try_for_each(|entry| fs::remove_file(entry?.path()))
    }

    pub fn draft(&self) -> io::Result<NamedTempFile> {
        NamedTempFile::new_in(self.drafts())
    }

    /// Gives a draft its name. If another pull was first, its file stays, since VMs may share it by now.
    pub fn add(&self, draft: NamedTempFile, path: &Path) -> io::Result<()> {
        draft.as_file().sync_all()?;
        match draft.persist_noclobber(path) {
            Err(failure) if failure.error.kind() != io::ErrorKind::AlreadyExists => {
                Err(failure.error)
            }
            _ => File::open(path.parent().expect("it is in the store"))?.sync_all(),
        }
    }

    /// The caller has one of the two locks.
    pub fn update_index<T>(&self, change: impl FnOnce(&mut Index) -> T) -> io::Result<T> {
        let lock = self.open_lock("index.lock")?;
        lock.lock()?;
        let mut index = self.index()?;
        let result = change(&mut index);
        let mut draft = self.draft()?;
        draft.write_all(&serde_json::to_vec_pretty(&index)?)?;
        draft.as_file().sync_all()?;
        draft.persist(self.0.join(INDEX))?;
        File::open(&self.0)?.sync_all()?;
        Ok(result)
    }
}
