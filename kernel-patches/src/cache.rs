//! Where kernels are kept.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{env, io};

use crate::{At, Error, Result};

/// `$RINGLET_CACHE_DIR`, or `ringlet` in the user's cache directory.
pub fn directory() -> Result<PathBuf> {
    let variable = |name| env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
    let directory = variable("RINGLET_CACHE_DIR")
        .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("ringlet")))
        .or_else(|| Some(env::home_dir()?.join(".cache/ringlet")))
        .ok_or(Error::NoCache)?;
    std::path::absolute(&directory).at(&directory)
}

/// An empty directory in the cache that one process uses at a time. Results are renamed out of it,
/// so an interrupted job leaves nothing half done, and the next job clears its remains.
pub(crate) struct Workspace {
    path: PathBuf,
    _lock: File,
}

impl Workspace {
    pub(crate) fn acquire(cache: &Path, job: &str) -> Result<Self> {
        fs::create_dir_all(cache).at(cache)?;
        let lock_path = cache.join(format!("{job}.lock"));
        let lock = File::create(&lock_path).at(&lock_path)?;
        if lock.try_lock().is_err() {
            tracing::info!("waiting for another process to finish its kernel {job}");
            lock.lock().at(&lock_path)?;
        }
        let path = cache.join(format!("{job}.partial"));
        remove(&path)?;
        fs::create_dir(&path).at(&path)?;
        Ok(Self { path, _lock: lock })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        let _ = remove(&self.path);
    }
}

fn remove(directory: &Path) -> Result<()> {
    match fs::remove_dir_all(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.at(directory),
    }
}
