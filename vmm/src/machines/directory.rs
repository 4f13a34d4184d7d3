//! A machine's directory. `docs/machines.md` describes its files.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use crate::error::Error;

pub const RECORD: &str = "machine";
pub const DISK: &str = "disk";
pub const IMAGE: &str = "image";
pub const LOCK: &str = "lock";
pub const SOCKET: &str = "socket";
/// Written at each start. Its mtime is the time of that start.
pub const STARTED: &str = "started";
/// How the last run ended: a wait status, or the text of an error.
pub const EXIT: &str = "exit";
pub const APPLIED: &str = "applied";
/// Where the monitor puts a snapshot and a copy of the disk for a fork, and where the fork has them.
pub const FORK_DRAFT: &str = "fork";
pub const FORK_MEMORY: &str = "memory";
/// Starts the names of directories in the store that are not, or no longer, machines.
pub const DRAFT_PREFIX: &str = ".draft";

#[derive(Clone, Debug)]
pub struct Directory {
    pub name: String,
    /// Absolute.
    pub path: PathBuf,
}

impl Directory {
    pub fn file(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    pub fn store(&self) -> &Path {
        self.path.parent().expect("a machine is in a store")
    }

    /// For `map_err`. `task` completes the message "can't ... the machine".
    pub fn error(&self, task: &'static str) -> impl Fn(io::Error) -> Error {
        move |source| Error::Machine { name: self.name.clone(), task, source }
    }

    /// Calls `bind_or_connect` with a path to the socket that is short enough for its address.
    pub fn with_socket<T>(
        &self,
        bind_or_connect: impl FnOnce(PathBuf) -> io::Result<T>,
    ) -> io::Result<T> {
        let directory = File::open(&self.path)?;
        bind_or_connect(format!("/proc/self/fd/{}/{SOCKET}", directory.as_raw_fd()).into())
    }

    /// Replaces a file, so that a crash leaves either version whole.
    pub fn write(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        let mut draft = tempfile::NamedTempFile::new_in(&self.path)?;
        draft.write_all(contents)?;
        draft.as_file().sync_all()?;
        draft.persist(self.file(name))?;
        File::open(&self.path)?.sync_all()
    }

    /// Like [`remove`](Self::remove), for a process that may not change the store's own directory.
    pub fn empty(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                fs::remove_dir_all(entry.path())?;
            } else if entry.file_name() != RECORD && entry.file_name() != LOCK {
                fs::remove_file(entry.path())?;
            }
        }
        [RECORD, LOCK].into_iter().try_for_each(|name| fs::remove_file(self.file(name)))
    }

    /// The name is free at once, and a crash leaves only a draft.
    pub fn remove(&self) -> io::Result<()> {
        let random = u64::from_ne_bytes(crate::random::bytes()?);
        let draft = self.store().join(format!("{DRAFT_PREFIX}{random:x}"));
        fs::rename(&self.path, &draft)?;
        match fs::remove_dir_all(draft) {
            // Another process has cleaned up after this one.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }
}
