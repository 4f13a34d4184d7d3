//! The cache directory, where built and downloaded kernels are kept.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{env, io};

use crate::{Error, Result, WithPath};

/// `$RINGLET_CACHE_DIR`, or `ringlet` in the user's cache directory.
pub fn directory() -> Result<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let directory = variable("RINGLET_CACHE_DIR")
        .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("ringlet")))
        .or_else(|| Some(env::home_dir()?.join(".cache/ringlet")))
        .ok_or(Error::NoCache)?;
    std::path::absolute(&directory).with_path(&directory)
}

/// An empty directory in the cache, locked for one process. A job renames its finished results out
/// of the directory, so the cache never shows partial results. The next job deletes what an
/// interrupted job has left.
pub(crate) struct Workspace {
    path: PathBuf,
    _lock: File,
}

impl Workspace {
    /// Waits until no other process has the workspace of this `job`.
    pub(crate) fn acquire(cache: &Path, job: &str) -> Result<Self> {
        fs::create_dir_all(cache).with_path(cache)?;
        let lock_path = cache.join(format!("{job}.lock"));
        let lock = File::create(&lock_path).with_path(&lock_path)?;
        if lock.try_lock().is_err() {
            tracing::info!("waiting for another process to finish its kernel {job}");
            lock.lock().with_path(&lock_path)?;
        }
        let path = cache.join(format!("{job}.partial"));
        remove(&path)?;
        fs::create_dir(&path).with_path(&path)?;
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
        result => result.with_path(directory),
    }
}
