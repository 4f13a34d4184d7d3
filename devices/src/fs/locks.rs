//! File locks. They are taken on the host, so they exclude its programs and other VMs.
//!
//! Each owner in the guest gets an open file description of its own for each file that it locks,
//! and its POSIX locks are that description's. No call here waits: it fails with EAGAIN.
#![allow(unsafe_code)]

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rangemap::RangeMap;
use rustix::fs::{FlockOperation, OFlags, flock};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};
use slab::Slab;

use super::files::OpenFile;
use super::protocol::{FileLock, LK_FLOCK, LkIn};
use super::saving::LOST;
use super::server::{Server, errno};
use super::versions::Change;

/// An interrupt may overtake its request, so the latest are remembered.
const INTERRUPTS: usize = 1024;
/// The end of a lock that has none.
const FOREVER: u64 = i64::MAX as u64;
const UNLOCK_ALL: FileLock =
    FileLock { start: 0, end: FOREVER, kind: libc::F_UNLCK as u32, pid: 0 };

/// On a file that is the guest's alone, the server locks the bytes below this, which keeps everyone
/// else out. The guest's own locks are moved up by as much.
const EXCLUDED: u64 = 1 << 62;

/// What one owner holds on one file.
struct Holder {
    fd: Arc<OwnedFd>,
    is_writable: bool,
    /// The file through which it first locked. That stays open for as long as it has locks.
    through: Arc<OpenFile>,
    /// The kinds of its locks, which the kernel has no call to list.
    ranges: RangeMap<u64, u32>,
}

#[derive(Deserialize, Serialize)]
pub(super) struct SavedLocks {
    held: Vec<SavedLock>,
    interrupted: VecDeque<u64>,
}

#[derive(Deserialize, Serialize)]
struct SavedLock {
    handle: u64,
    /// A lock of `flock` has none.
    owner: Option<u64>,
    first: u64,
    last: u64,
    kind: u32,
}

impl Drop for Holder {
    fn drop(&mut self) {
        // Closing is not enough if the description is that of `through`.
        let _ = control(&self.fd, libc::F_OFD_SETLK, &UNLOCK_ALL);
    }
}

#[derive(Default)]
pub(super) struct Locks {
    /// By node, and then by owner.
    holders: Mutex<HashMap<u64, HashMap<u64, Holder>>>,
    /// The descriptions that hold the bytes below [`EXCLUDED`], by node.
    exclusions: Mutex<HashMap<u64, OwnedFd>>,
    interrupted: Mutex<VecDeque<u64>>,
    unlocks: AtomicU64,
}

/// Sets or tests a lock, and returns what the kernel made of it.
fn control(fd: &OwnedFd, command: i32, lock: &FileLock) -> Result<FileLock> {
    if lock.start > lock.end || lock.end > FOREVER {
        return Err(Errno::INVAL);
    }
    let mut host = libc::flock {
        l_type: lock.kind.try_into().map_err(|_| Errno::INVAL)?,
        l_whence: libc::SEEK_SET as i16,
        l_start: lock.start as i64,
        l_len: if lock.end == FOREVER { 0 } else { (lock.end - lock.start + 1) as i64 },
        l_pid: 0,
    };
    // SAFETY: both commands take a pointer to a `flock`, which outlives the call.
    if unsafe { libc::fcntl(fd.as_raw_fd(), command, &raw mut host) } < 0 {
        return Err(errno(io::Error::last_os_error()));
    }
    let end = if host.l_len == 0 { FOREVER } else { (host.l_start + (host.l_len - 1)) as u64 };
    // The holder's process id would mean nothing in the guest.
    Ok(FileLock { start: host.l_start as u64, end, kind: host.l_type as u32, pid: 0 })
}

/// Moves a lock up by `shift` bytes.
fn shifted(lock: FileLock, shift: u64) -> FileLock {
    let [start, end] = [lock.start, lock.end].map(|offset| match offset {
        ..=FOREVER => (offset + shift).min(FOREVER),
        invalid => invalid,
    });
    FileLock { start, end, ..lock }
}

impl Locks {
    /// Grows whenever a waiter has a reason to try again.
    pub(super) fn unlocks(&self) -> u64 {
        self.unlocks.load(Relaxed)
    }

    fn wake_waiters(&self) {
        self.unlocks.fetch_add(1, Relaxed);
    }

    pub(super) fn interrupt(&self, unique: u64) {
        let mut interrupted = self.interrupted.lock();
        interrupted.truncate(INTERRUPTS - 1);
        interrupted.push_front(unique);
        self.wake_waiters();
    }

    pub(super) fn is_interrupted(&self, unique: u64) -> bool {
        self.interrupted.lock().contains(&unique)
    }

    fn drop_holders(&self, node: u64, is_done: impl Fn(u64, &Holder) -> bool) {
        let mut all = self.holders.lock();
        let Some(holders) = all.get_mut(&node) else { return };
        holders.retain(|&owner, holder| !is_done(owner, holder));
        if holders.is_empty() {
            all.remove(&node);
        }
        self.wake_waiters();
    }

    /// Ends the locks that belong to an open file of the guest, rather than to a process.
    /// `was_last` says whether the guest has no other open file of that node.
    pub(super) fn release(&self, file: Arc<OpenFile>, was_last: bool) {
        if was_last {
            self.exclusions.lock().remove(&file.node);
        }
        self.drop_holders(file.node, |_, holder| Arc::ptr_eq(&holder.through, &file));
        // Closing is not enough while a mapping or another request has the description.
        if file.flock.load(Relaxed) != libc::F_UNLCK {
            let _ = flock(&file.fd, FlockOperation::Unlock);
            self.wake_waiters();
        }
    }

    /// Ends a process's POSIX locks on a file, as its `close` of any file descriptor does.
    pub(super) fn end_owner(&self, node: u64, owner: u64) {
        self.drop_holders(node, |other, _| other == owner);
    }

    pub(super) fn clear(&self) {
        self.exclusions.lock().clear();
        self.holders.lock().clear();
        self.interrupted.lock().clear();
    }

    fn description(&self, node: u64, owner: u64) -> Option<(Arc<OwnedFd>, bool)> {
        let all = self.holders.lock();
        let holder = all.get(&node)?.get(&owner)?;
        Some((holder.fd.clone(), holder.is_writable))
    }

    fn note(&self, node: u64, &LkIn { owner, lk, .. }: &LkIn) {
        let mut all = self.holders.lock();
        match all.get_mut(&node).and_then(|it| it.get_mut(&owner)) {
            Some(it) if lk.kind == UNLOCK_ALL.kind => it.ranges.remove(lk.start..lk.end + 1),
            Some(it) => it.ranges.insert(lk.start..lk.end + 1, lk.kind),
            None => {}
        }
    }

    pub(super) fn save(&self, files: &Slab<Arc<OpenFile>>) -> SavedLocks {
        let (mut held, mut handles) = (Vec::new(), HashMap::new());
        for (handle, file) in files {
            let (handle, kind) = (handle as u64, file.flock.load(Relaxed) as u32);
            handles.insert(Arc::as_ptr(file), handle);
            if kind != UNLOCK_ALL.kind {
                held.push(SavedLock { handle, owner: None, first: 0, last: FOREVER, kind });
            }
        }
        for (&owner, holder) in self.holders.lock().values().flatten() {
            let Some(&handle) = handles.get(&Arc::as_ptr(&holder.through)) else { continue };
            held.extend(holder.ranges.iter().map(|(range, &kind)| SavedLock {
                handle,
                owner: Some(owner),
                first: range.start,
                last: range.end - 1,
                kind,
            }));
        }
        SavedLocks { held, interrupted: self.interrupted.lock().clone() }
    }
}

impl Server {
    /// Takes the locks again. A guest that went on without one could ruin the file.
    pub(super) fn load_locks(&self, saved: SavedLocks) -> io::Result<()> {
        *self.locks.interrupted.lock() = saved.interrupted;
        for SavedLock { handle: fh, owner, first: start, last: end, kind } in saved.held {
            let (lk, node) = (FileLock { start, end, kind, pid: 0 }, self.file(fh)?.node);
            let (owner, lk_flags) = owner.map_or((0, LK_FLOCK), |owner| (owner, 0));
            match self.set_lock(&LkIn { fh, owner, lk, lk_flags, ..Default::default() }) {
                Err(Errno::AGAIN) => {
                    return Err(io::Error::other(format!(
                        "the guest holds a lock on the shared file {:?}, which another has now; \
                         stop that, or give this VM a copy of the directory",
                        self.nodes.lock().name_of(node)
                    )));
                }
                Err(error) if node != LOST => return Err(error.into()),
                _ => {}
            }
        }
        Ok(())
    }

    /// How far the guest's locks on a node are moved up.
    fn shift(&self, node: u64) -> u64 {
        let is_excluded = self.nodes.lock().get(node).is_ok_and(|node| self.needs_exclusion(node));
        if is_excluded { EXCLUDED } else { 0 }
    }

    /// Makes a file the guest's alone, or fails with EAGAIN if somebody else has a lock on it.
    fn exclude_others(&self, node: u64) -> Result<()> {
        let mut exclusions = self.locks.exclusions.lock();
        if let Entry::Vacant(entry) = exclusions.entry(node) {
            let fd = self.open_node(node, OFlags::RDWR).map_err(|_| Errno::NOLCK)?;
            let lock = FileLock { start: 0, end: EXCLUDED - 1, kind: libc::F_WRLCK as u32, pid: 0 };
            control(&fd, libc::F_OFD_SETLK, &lock)?;
            entry.insert(fd);
        }
        Ok(())
    }

    pub(super) fn test_lock(&self, request: &LkIn) -> Result<FileLock> {
        let file = self.file(request.fh)?;
        let own = self.locks.description(file.node, request.owner);
        let fd = own.as_ref().map_or(&file.fd, |(fd, _)| fd);
        let shift = self.shift(file.node);
        let found = control(fd, libc::F_OFD_GETLK, &shifted(request.lk, shift))?;
        let end = if found.end == FOREVER { FOREVER } else { found.end.saturating_sub(shift) };
        Ok(FileLock { start: found.start.saturating_sub(shift), end, ..found })
    }

    pub(super) fn set_lock(&self, request: &LkIn) -> Result<()> {
        let (file, kind) = (self.file(request.fh)?, request.lk.kind as i32);
        if request.lk_flags & LK_FLOCK != 0 {
            let (operation, kind) = match kind {
                libc::F_RDLCK => (FlockOperation::NonBlockingLockShared, kind),
                libc::F_WRLCK => (FlockOperation::NonBlockingLockExclusive, kind),
                _ => (FlockOperation::Unlock, libc::F_UNLCK),
            };
            // A change that fails has given up the old lock all the same.
            let outcome = flock(&file.fd, operation);
            file.flock.store(outcome.map_or(libc::F_UNLCK, |()| kind), Relaxed);
            outcome?;
        } else {
            self.set_range_lock(&file, request)?;
        }
        if kind != libc::F_UNLCK {
            // The last holder may have written through a mapping, which inotify doesn't report.
            self.nodes.lock().announce(file.node, Change::Contents);
        }
        if kind != libc::F_WRLCK {
            self.locks.wake_waiters();
        }
        Ok(())
    }

    fn set_range_lock(&self, file: &Arc<OpenFile>, request: &LkIn) -> Result<()> {
        let (kind, shift) = (request.lk.kind as i32, self.shift(file.node));
        if shift > 0 && kind != libc::F_UNLCK {
            self.exclude_others(file.node)?;
        }
        let fd = match self.locks.description(file.node, request.owner) {
            None if kind == libc::F_UNLCK => return Ok(()),
            Some((fd, is_writable)) if is_writable || kind != libc::F_WRLCK => fd,
            Some(_) if file.access == OFlags::RDONLY => return Err(Errno::BADF),
            _ => self.open_holder(file.clone(), request.owner, shift)?,
        };
        control(&fd, libc::F_OFD_SETLK, &shifted(request.lk, shift))?;
        self.locks.note(file.node, request);
        Ok(())
    }

    /// Gives an owner a description that is writable if `through` is. A program can't run on the
    /// host while any description of it is, so a reader's must not be.
    fn open_holder(&self, through: Arc<OpenFile>, owner: u64, shift: u64) -> Result<Arc<OwnedFd>> {
        let is_writable = through.access != OFlags::RDONLY;
        // A writer may go on through another file descriptor, with a read lock.
        let access = if is_writable { OFlags::RDWR } else { OFlags::RDONLY };
        let open = |access| self.open_node(through.node, access);
        let fd = match open(access).or_else(|_| open(through.access)) {
            Ok(fd) => Arc::new(fd),
            // The mode has changed since the file was opened, or it was made read-only.
            Err(Errno::ACCESS) => through.fd.clone(),
            Err(_) => return Err(Errno::NOLCK),
        };
        let mut all = self.locks.holders.lock();
        let holders = all.entry(through.node).or_default();
        // A reader's locks are all read locks, which the new description can take beside the old.
        let ranges = holders.get(&owner).map(|old| old.ranges.clone()).unwrap_or_default();
        for (range, &kind) in ranges.iter() {
            let lock = FileLock { start: range.start, end: range.end - 1, kind, pid: 0 };
            control(&fd, libc::F_OFD_SETLK, &shifted(lock, shift))?;
        }
        holders.insert(owner, Holder { fd: fd.clone(), is_writable, through, ranges });
        Ok(fd)
    }
}
