//! Moves a guest's locks to another server.
//!
//! Both servers can hold a read lock at once, so it is never free. A write lock belongs to its open
//! file description, and moves without a gap only if the other server gets that description.

use std::collections::HashMap;
use std::ffi::CString;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ringlet_state::fs::{self as state, LockDescription};
use rustix::fs::{FlockOperation, flock, fstat};
use rustix::io::Errno;

use super::{Locks, UNLOCK_ALL, ofd_lock};
use crate::fs::protocol::{FileLock, LK_FLOCK, LkIn};
use crate::fs::saving::LOST_NODE;
use crate::fs::server::Server;

/// The open file descriptions that hold a guest's locks.
pub type LockFds = HashMap<LockDescription, Arc<OwnedFd>>;

impl Locks {
    /// The earlier server's description, if there is one and it is of the file that `opened` is of.
    pub(in crate::fs) fn inherited_or(
        &self,
        role: LockDescription,
        opened: OwnedFd,
    ) -> Arc<OwnedFd> {
        let inode = |fd: &OwnedFd| fstat(fd).ok().map(|file| (file.st_dev, file.st_ino));
        let inherited = self.inherited.lock().remove(&role);
        inherited.filter(|fd| inode(fd) == inode(&opened)).unwrap_or_else(|| opened.into())
    }
}

impl Server {
    pub(in crate::fs) fn lock_fds(&self) -> LockFds {
        let mut fds = LockFds::new();
        for (handle, file) in &*self.files.read() {
            if file.flock.load(Relaxed) != libc::F_UNLCK {
                fds.insert(LockDescription::Flock(handle as u64), file.fd.clone());
            }
        }
        for (&node, holders) in &*self.locks.holders.lock() {
            for (&owner, holder) in holders.iter().filter(|(_, holder)| !holder.ranges.is_empty()) {
                fds.insert(LockDescription::Owner(node, owner), holder.fd.clone());
            }
        }
        for (&node, fd) in &*self.locks.exclusions.lock() {
            fds.insert(LockDescription::Exclusion(node), fd.clone());
        }
        fds
    }

    /// The name of a file on which the guest has a write lock.
    pub(in crate::fs) fn write_locked_file(&self) -> Option<CString> {
        let held = self.locks.save(&self.files.read()).held;
        let lock = held.iter().find(|lock| lock.kind == libc::F_WRLCK as u32)?;
        let node = self.file(lock.handle).ok()?.node;
        Some(self.nodes.lock().name_of(node).into())
    }

    /// The name of a file that this server has write-locked, to keep all other parties out.
    pub(in crate::fs) fn excluded_file(&self) -> Option<CString> {
        let node = *self.locks.exclusions.lock().keys().next()?;
        Some(self.nodes.lock().name_of(node).into())
    }

    /// Gives up all locks on the host, but remembers them. No request may be in flight.
    pub(in crate::fs) fn release_locks(&self) {
        let files = self.files.read();
        let saved = self.locks.save(&files);
        *self.locks.released.lock() = Some(saved);
        self.locks.clear();
        for (_, file) in &*files {
            if file.flock.swap(libc::F_UNLCK, Relaxed) != libc::F_UNLCK {
                let _ = flock(&file.fd, FlockOperation::Unlock);
            }
        }
    }

    /// Undoes [`release_locks`](Self::release_locks).
    pub(in crate::fs) fn acquire_locks(&self) -> io::Result<()> {
        let Some(saved) = self.locks.released.lock().clone() else { return Ok(()) };
        if let Err(error) = self.convert_locks(saved.clone(), false) {
            // A `flock` that fails to convert is lost.
            let _ = self.share_locks(saved);
            return Err(error);
        }
        *self.locks.released.lock() = None;
        Ok(())
    }

    /// Holds each of the guest's locks as a read lock, until [`acquire_locks`](Self::acquire_locks).
    pub(in crate::fs) fn share_locks(&self, mut locks: state::Locks) -> io::Result<()> {
        *self.locks.released.lock() = Some(locks.clone());
        locks.held.iter_mut().for_each(|lock| lock.kind = libc::F_RDLCK as u32);
        self.convert_locks(locks, true)
    }

    fn convert_locks(&self, locks: state::Locks, are_shared: bool) -> io::Result<()> {
        self.locks.set_shared(are_shared);
        for (&node, fd) in &*self.locks.exclusions.lock() {
            let converted = ofd_lock(fd, libc::F_OFD_SETLK, &self.locks.exclusion());
            converted.map_err(|_| self.lock_is_taken(node))?;
        }
        self.load_locks(locks)
    }

    fn lock_is_taken(&self, node: u64) -> io::Error {
        let cause = format!(
            "the guest holds a lock on the shared file {:?}, which another has now; stop that, or give \
             this VM a copy of the directory",
            self.nodes.lock().name_of(node)
        );
        io::Error::new(io::ErrorKind::ResourceBusy, cause)
    }

    /// Takes the saved locks again, or fails: a guest that ran on without a lock could corrupt the
    /// file.
    pub(in crate::fs) fn load_locks(&self, saved: state::Locks) -> io::Result<()> {
        *self.locks.interrupted.lock() = saved.interrupted;
        for state::Lock { handle: fh, owner, first: start, last: end, kind } in saved.held {
            let lk = FileLock { start, end, kind, pid: 0 };
            let node = self.file(fh)?.node;
            let lk_flags = if owner.is_some() { 0 } else { LK_FLOCK };
            let owner = owner.unwrap_or(0);
            let request = LkIn { fh, owner, lk, lk_flags, ..Default::default() };
            match self.set_lock(&request) {
                Err(Errno::AGAIN) => return Err(self.lock_is_taken(node)),
                // A file that can only be written can't have a read lock.
                Err(Errno::BADF) if self.locks.are_shared() => {
                    self.set_lock(&LkIn {
                        lk: FileLock { kind: UNLOCK_ALL.kind, ..lk },
                        ..request
                    })?;
                }
                Err(error) if node != LOST_NODE => return Err(error.into()),
                _ => {}
            }
        }
        Ok(())
    }
}
