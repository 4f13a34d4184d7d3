//! The lock that lets one process at a time use a machine's disk.
//!
//! Its holder has an exclusive `flock`. Others take a shared one for a moment, to find out whether there
//! is a holder or to wait for it.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use super::directory::{Directory, FORK_MEMORY, LOCK, STARTED};

const RETRY_INTERVAL: Duration = Duration::from_millis(1);

/// The sole right to start or to remove a machine. Dropping it gives that up.
///
/// A machine that was just created or forked is removed again if its claim is dropped before its
/// command has started.
#[derive(Debug)]
pub struct Claim {
    pub(super) directory: Directory,
    lock: File,
    pub(super) is_new: bool,
    pub(super) is_sandboxed: bool,
}

fn open_lock(directory: &Directory) -> io::Result<File> {
    File::options().read(true).append(true).open(directory.file(LOCK))
}

fn succeeds(attempt: Result<(), TryLockError>) -> io::Result<bool> {
    match attempt {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

pub(super) fn is_claimed(directory: &Directory) -> io::Result<bool> {
    Ok(!succeeds(open_lock(directory)?.try_lock_shared())?)
}

pub(super) fn wait_until_released(directory: &Directory) -> io::Result<()> {
    match open_lock(directory) {
        // A temporary machine is gone by now.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        lock => lock?.lock_shared(),
    }
}

impl Claim {
    /// `None` if another has the claim.
    pub(super) fn try_take(directory: &Directory) -> io::Result<Option<Self>> {
        loop {
            let lock = open_lock(directory)?;
            if succeeds(lock.try_lock())? {
                // The machine may have been removed meanwhile, and another may have got its name.
                if directory.file(LOCK).metadata()?.ino() == lock.metadata()?.ino() {
                    return Ok(Some(Self::with_lock(directory, lock.into())));
                }
            } else if !succeeds(lock.try_lock_shared())? {
                return Ok(None);
            }
            drop(lock);
            std::thread::sleep(RETRY_INTERVAL);
        }
    }

    /// Like [`try_take`](Self::try_take), and deletes a fork's memory that was never restored. It would
    /// no longer fit the disk once that has been used.
    pub(super) fn try_take_for_boot(directory: &Directory) -> io::Result<Option<Self>> {
        let claim = Self::try_take(directory)?;
        if claim.is_some() && directory.file(FORK_MEMORY).exists() {
            fs::remove_dir_all(directory.file(FORK_MEMORY))?;
        }
        Ok(claim)
    }

    pub(super) fn with_lock(directory: &Directory, lock: OwnedFd) -> Self {
        Self { directory: directory.clone(), lock: lock.into(), is_new: false, is_sandboxed: true }
    }

    /// The machine's name.
    pub fn name(&self) -> &str {
        &self.directory.name
    }

    /// Like [`VmBuilder::sandbox`](crate::VmBuilder::sandbox), for the start that follows.
    #[must_use]
    pub fn sandbox(mut self, sandbox: bool) -> Self {
        self.is_sandboxed = sandbox;
        self
    }
}

/// The claim lasts for as long as any process has this fd. See
/// [`Machine::inherit_claim`](super::Machine::inherit_claim).
impl AsFd for Claim {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.lock.as_fd()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.is_new && matches!(self.directory.file(STARTED).try_exists(), Ok(false)) {
            let _ = self.directory.remove();
        }
    }
}
