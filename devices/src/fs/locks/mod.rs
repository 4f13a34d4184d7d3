//! File locks. They are taken on the host, so they exclude its programs and other VMs.
//!
//! Each lock owner in the guest gets its own open file description for each file that it locks, and
//! the owner's POSIX locks are OFD locks on that description. Nothing here waits: a conflict gives
//! EAGAIN.
#![allow(unsafe_code)]

mod handover;

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rangemap::RangeMap;
use ringlet_state::fs::{self as state, LockDescription};
use rustix::fs::{FlockOperation, OFlags, flock};
use rustix::io::{Errno, Result};
use slab::Slab;

pub use handover::LockFds;

use super::files::OpenFile;
use super::protocol::{FileLock, LK_FLOCK, LkIn};
use super::server::{Server, errno};
use super::versions::Change;

/// How many interrupts are remembered. An `INTERRUPT` may arrive before the request that it is for.
const MAX_INTERRUPTS: usize = 1024;
/// The last byte of a lock that extends to the end of the file, however it grows.
const OFFSET_MAX: u64 = i64::MAX as u64;
const UNLOCK_ALL: FileLock =
    FileLock { start: 0, end: OFFSET_MAX, kind: libc::F_UNLCK as u32, pid: 0 };

/// On a database file that [needs exclusion](Server::needs_exclusion), the server write-locks all
/// bytes below this offset, which keeps other parties out. The guest's own locks are shifted up by
/// this much.
const EXCLUSION_END: u64 = 1 << 62;

/// The POSIX locks of one owner on one file.
struct LockHolder {
    fd: Arc<OwnedFd>,
    is_writable: bool,
    /// The open file through which the owner first locked, which stays open while the owner has
    /// locks.
    opened_through: Arc<OpenFile>,
    /// The type of each locked range, which the kernel has no call to list.
    ranges: RangeMap<u64, u32>,
}

/// Closing would not unlock while an open file, a mapping or another process refers to the description.
fn unlock(fd: &OwnedFd) {
    let _ = ofd_lock(fd, libc::F_OFD_SETLK, &UNLOCK_ALL);
}

#[derive(Default)]
pub(super) struct Locks {
    /// By node, and then by owner.
    holders: Mutex<HashMap<u64, HashMap<u64, LockHolder>>>,
    /// The open file descriptions that lock the bytes below [`EXCLUSION_END`], by node.
    exclusions: Mutex<HashMap<u64, Arc<OwnedFd>>>,
    interrupted: Mutex<VecDeque<u64>>,
    unlocks: AtomicU64,
    /// The guest's locks, while they are released for another server to take.
    released: Mutex<Option<state::Locks>>,
    /// Whether the host has read locks in place of write locks, so that two servers can both hold them.
    are_shared: AtomicBool,
    /// Whether another process has been given the descriptions, so that they must stay locked.
    pub(super) are_lent: AtomicBool,
    /// The descriptions of an earlier server, until its state is loaded.
    pub(super) inherited: Mutex<LockFds>,
}

/// Sets or tests an OFD lock, and returns the `flock` structure as the kernel has left it.
fn ofd_lock(fd: &OwnedFd, command: i32, lock: &FileLock) -> Result<FileLock> {
    if lock.start > lock.end || lock.end > OFFSET_MAX {
        return Err(Errno::INVAL);
    }
    let mut host = libc::flock {
        l_type: lock.kind.try_into().map_err(|_| Errno::INVAL)?,
        l_whence: libc::SEEK_SET as i16,
        l_start: lock.start as i64,
        l_len: if lock.end == OFFSET_MAX { 0 } else { (lock.end - lock.start + 1) as i64 },
        l_pid: 0,
    };
    // SAFETY: both commands take a pointer to a `flock`, which outlives the call.
    if unsafe { libc::fcntl(fd.as_raw_fd(), command, &raw mut host) } < 0 {
        return Err(errno(io::Error::last_os_error()));
    }
    let end = if host.l_len == 0 { OFFSET_MAX } else { (host.l_start + (host.l_len - 1)) as u64 };
    // The holder's process id would mean nothing in the guest.
    Ok(FileLock { start: host.l_start as u64, end, kind: host.l_type as u32, pid: 0 })
}

/// Moves a lock up by `shift` bytes.
fn shifted(lock: FileLock, shift: u64) -> FileLock {
    let [start, end] = [lock.start, lock.end].map(|offset| match offset {
        ..=OFFSET_MAX => (offset + shift).min(OFFSET_MAX),
        invalid => invalid,
    });
    FileLock { start, end, ..lock }
}

impl Locks {
    /// A counter that grows whenever a waiter has a reason to try again.
    pub(super) fn unlocks(&self) -> u64 {
        self.unlocks.load(Relaxed)
    }

    pub(super) fn are_shared(&self) -> bool {
        self.are_shared.load(Relaxed)
    }

    /// Applies to the locks that are taken from now on.
    pub(super) fn set_shared(&self, are_shared: bool) {
        self.are_shared.store(are_shared, Relaxed);
    }

    fn exclusion(&self) -> FileLock {
        let kind = if self.are_shared() { libc::F_RDLCK } else { libc::F_WRLCK };
        FileLock { start: 0, end: EXCLUSION_END - 1, kind: kind as u32, pid: 0 }
    }

    fn wake_waiters(&self) {
        self.unlocks.fetch_add(1, Relaxed);
    }

    pub(super) fn interrupt(&self, unique: u64) {
        let mut interrupted = self.interrupted.lock();
        interrupted.truncate(MAX_INTERRUPTS - 1);
        interrupted.push_front(unique);
        self.wake_waiters();
    }

    pub(super) fn is_interrupted(&self, unique: u64) -> bool {
        self.interrupted.lock().contains(&unique)
    }

    fn drop_holders(&self, node: u64, is_done: impl Fn(u64, &LockHolder) -> bool) {
        let mut all = self.holders.lock();
        let Some(holders) = all.get_mut(&node) else { return };
        let done = holders.extract_if(|&owner, holder| is_done(owner, holder));
        done.for_each(|(_, holder)| unlock(&holder.fd));
        if holders.is_empty() {
            all.remove(&node);
        }
        self.wake_waiters();
    }

    /// Releases the locks that belong to an open file of the guest, rather than to a process.
    /// `was_last` says whether this was the node's last open file.
    pub(super) fn release(&self, file: Arc<OpenFile>, was_last: bool) {
        if was_last && let Some(fd) = self.exclusions.lock().remove(&file.node) {
            unlock(&fd);
        }
        self.drop_holders(file.node, |_, holder| Arc::ptr_eq(&holder.opened_through, &file));
        // Closing would not unlock while a mapping or another request refers to the description.
        if file.flock.load(Relaxed) != libc::F_UNLCK {
            let _ = flock(&file.fd, FlockOperation::Unlock);
            self.wake_waiters();
        }
    }

    /// Releases a process's POSIX locks on a file, as closing any of its file descriptors for the
    /// file does.
    pub(super) fn end_owner(&self, node: u64, owner: u64) {
        self.drop_holders(node, |other, _| other == owner);
    }

    pub(super) fn clear(&self) {
        self.exclusions.lock().drain().for_each(|(_, fd)| unlock(&fd));
        let holders = std::mem::take(&mut *self.holders.lock());
        holders.values().flatten().for_each(|(_, holder)| unlock(&holder.fd));
        self.interrupted.lock().clear();
    }

    fn holder_fd(&self, node: u64, owner: u64) -> Option<(Arc<OwnedFd>, bool)> {
        let all = self.holders.lock();
        let holder = all.get(&node)?.get(&owner)?;
        Some((holder.fd.clone(), holder.is_writable))
    }

    fn record_range(&self, node: u64, &LkIn { owner, lk, .. }: &LkIn) {
        let mut all = self.holders.lock();
        let Some(holder) = all.get_mut(&node).and_then(|holders| holders.get_mut(&owner)) else {
            return;
        };
        if lk.kind == UNLOCK_ALL.kind {
            holder.ranges.remove(lk.start..lk.end + 1);
        } else {
            holder.ranges.insert(lk.start..lk.end + 1, lk.kind);
        }
    }

    pub(super) fn save(&self, files: &Slab<Arc<OpenFile>>) -> state::Locks {
        if let Some(released) = &*self.released.lock() {
            return released.clone();
        }
        let mut held = Vec::new();
        let mut handles = HashMap::new();
        for (handle, file) in files {
            let handle = handle as u64;
            let kind = file.flock.load(Relaxed) as u32;
            handles.insert(Arc::as_ptr(file), handle);
            if kind != UNLOCK_ALL.kind {
                held.push(state::Lock { handle, owner: None, first: 0, last: OFFSET_MAX, kind });
            }
        }
        for (&owner, holder) in self.holders.lock().values().flatten() {
            let Some(&handle) = handles.get(&Arc::as_ptr(&holder.opened_through)) else { continue };
            held.extend(holder.ranges.iter().map(|(range, &kind)| state::Lock {
                handle,
                owner: Some(owner),
                first: range.start,
                last: range.end - 1,
                kind,
            }));
        }
        state::Locks { held, interrupted: self.interrupted.lock().clone() }
    }
}

impl Server {
    /// By how many bytes the guest's locks on a node are shifted.
    fn shift(&self, node: u64) -> u64 {
        let is_excluded = self.nodes.lock().get(node).is_ok_and(|node| self.needs_exclusion(node));
        if is_excluded { EXCLUSION_END } else { 0 }
    }

    /// Keeps all other parties from locking a file, or fails with EAGAIN if one has a lock on it.
    fn exclude_others(&self, node: u64) -> Result<()> {
        let mut exclusions = self.locks.exclusions.lock();
        if let Entry::Vacant(entry) = exclusions.entry(node) {
            let fd = self.open_node(node, OFlags::RDWR).map_err(|_| Errno::NOLCK)?;
            let fd = self.locks.inherited_or(LockDescription::Exclusion(node), fd);
            ofd_lock(&fd, libc::F_OFD_SETLK, &self.locks.exclusion())?;
            entry.insert(fd);
        }
        Ok(())
    }

    pub(super) fn test_lock(&self, request: &LkIn) -> Result<FileLock> {
        let file = self.file(request.fh)?;
        let own = self.locks.holder_fd(file.node, request.owner);
        let fd = own.as_ref().map_or(&file.fd, |(fd, _)| fd);
        let shift = self.shift(file.node);
        let conflict = ofd_lock(fd, libc::F_OFD_GETLK, &shifted(request.lk, shift))?;
        let end = if conflict.end == OFFSET_MAX {
            OFFSET_MAX
        } else {
            conflict.end.saturating_sub(shift)
        };
        Ok(FileLock { start: conflict.start.saturating_sub(shift), end, ..conflict })
    }

    pub(super) fn set_lock(&self, request: &LkIn) -> Result<()> {
        let file = self.file(request.fh)?;
        let kind = request.lk.kind as i32;
        if request.lk_flags & LK_FLOCK != 0 {
            let (operation, kind) = match kind {
                libc::F_RDLCK => (FlockOperation::NonBlockingLockShared, kind),
                libc::F_WRLCK => (FlockOperation::NonBlockingLockExclusive, kind),
                _ => (FlockOperation::Unlock, libc::F_UNLCK),
            };
            // A conversion that fails has released the old lock all the same.
            let result = flock(&file.fd, operation);
            file.flock.store(result.map_or(libc::F_UNLCK, |()| kind), Relaxed);
            result?;
        } else {
            self.set_range_lock(&file, request)?;
        }
        if kind != libc::F_UNLCK {
            // The last holder may have written through a mapping, which inotify doesn't report.
            self.nodes.lock().invalidate(file.node, Change::Contents);
        }
        if kind != libc::F_WRLCK {
            self.locks.wake_waiters();
        }
        Ok(())
    }

    fn set_range_lock(&self, file: &Arc<OpenFile>, request: &LkIn) -> Result<()> {
        let kind = request.lk.kind as i32;
        let shift = self.shift(file.node);
        if shift > 0 && kind != libc::F_UNLCK {
            self.exclude_others(file.node)?;
        }
        let fd = match self.locks.holder_fd(file.node, request.owner) {
            None if kind == libc::F_UNLCK => return Ok(()),
            Some((fd, is_writable)) if is_writable || kind != libc::F_WRLCK => fd,
            Some(_) if file.access == OFlags::RDONLY => return Err(Errno::BADF),
            _ => self.open_holder(file.clone(), request.owner, shift)?,
        };
        ofd_lock(&fd, libc::F_OFD_SETLK, &shifted(request.lk, shift))?;
        self.locks.record_range(file.node, request);
        Ok(())
    }

    /// Opens a description for an owner's locks, which is writable only if `opened_through` is. The
    /// host can't execute a file that is open for writing, and a read lock must not cause that.
    fn open_holder(
        &self,
        opened_through: Arc<OpenFile>,
        owner: u64,
        shift: u64,
    ) -> Result<Arc<OwnedFd>> {
        let is_writable = opened_through.access != OFlags::RDONLY;
        // An owner that is open for writing only may later take a read lock through another file
        // descriptor.
        let access = if is_writable { OFlags::RDWR } else { OFlags::RDONLY };
        let open = |access| self.open_node(opened_through.node, access);
        let fd = match open(access).or_else(|_| open(opened_through.access)) {
            Ok(fd) => {
                self.locks.inherited_or(LockDescription::Owner(opened_through.node, owner), fd)
            }
            // The mode has changed since the file was opened, or the file was created read-only.
            Err(Errno::ACCESS) => opened_through.fd.clone(),
            Err(_) => return Err(Errno::NOLCK),
        };
        let mut all = self.locks.holders.lock();
        let holders = all.entry(opened_through.node).or_default();
        // An owner that was read-only has only read locks, so the new description can take them
        // while the old one still has them.
        let ranges = holders.get(&owner).map(|old| old.ranges.clone()).unwrap_or_default();
        for (range, &kind) in ranges.iter() {
            let lock = FileLock { start: range.start, end: range.end - 1, kind, pid: 0 };
            ofd_lock(&fd, libc::F_OFD_SETLK, &shifted(lock, shift))?;
        }
        let holder = LockHolder { fd: fd.clone(), is_writable, opened_through, ranges };
        if let Some(old) = holders.insert(owner, holder).filter(|old| !Arc::ptr_eq(&old.fd, &fd)) {
            unlock(&old.fd);
        }
        Ok(fd)
    }
}
