//! File locks. They are taken on the host, so they exclude its programs and other VMs.
//!
//! Each owner in the guest gets an open file description of its own for each file that it locks,
//! and its POSIX locks are that description's. No call here waits: it fails with EAGAIN.
#![allow(unsafe_code)]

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
use super::protocol::{FileLock, FlushIn, LK_FLOCK, LkIn};
use super::saving::LOST;
use super::server::{Server, errno};

/// An interrupt may overtake its request, so the latest are remembered.
const INTERRUPTS: usize = 1024;
/// The end of a lock that has none.
const FOREVER: u64 = i64::MAX as u64;
const UNLOCK_ALL: FileLock =
    FileLock { start: 0, end: FOREVER, kind: libc::F_UNLCK as u32, pid: 0 };

/// What one owner holds on one file.
struct Holder {
    fd: Arc<OwnedFd>,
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
    pub(super) fn release(&self, file: Arc<OpenFile>) {
        self.drop_holders(file.node, |_, holder| Arc::ptr_eq(&holder.through, &file));
        // Closing is not enough while a mapping or another request has the description.
        if file.flock.load(Relaxed) != libc::F_UNLCK {
            let _ = flock(&file.fd, FlockOperation::Unlock);
            self.wake_waiters();
        }
    }

    pub(super) fn clear(&self) {
        self.holders.lock().clear();
        self.interrupted.lock().clear();
    }

    fn description(&self, node: u64, owner: u64) -> Option<Arc<OwnedFd>> {
        Some(self.holders.lock().get(&node)?.get(&owner)?.fd.clone())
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
                        self.nodes.lock().name(node).unwrap_or_default()
                    )));
                }
                Err(error) if node != LOST => return Err(error.into()),
                _ => {}
            }
        }
        Ok(())
    }

    /// A process has closed a descriptor, which ends its POSIX locks on that file.
    pub(super) fn flush(&self, flush: &FlushIn) -> Result<()> {
        self.locks.drop_holders(self.file(flush.fh)?.node, |owner, _| owner == flush.lock_owner);
        Ok(())
    }

    pub(super) fn test_lock(&self, request: &LkIn) -> Result<FileLock> {
        let file = self.file(request.fh)?;
        let own = self.locks.description(file.node, request.owner);
        control(own.as_ref().unwrap_or(&file.fd), libc::F_OFD_GETLK, &request.lk)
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
        } else if let known = self.locks.description(file.node, request.owner)
            && (known.is_some() || kind != libc::F_UNLCK)
        {
            let fd = known.map_or_else(|| self.add_holder(file.clone(), request.owner), Ok)?;
            control(&fd, libc::F_OFD_SETLK, &request.lk)?;
            self.locks.note(file.node, request);
        }
        if kind != libc::F_WRLCK {
            self.locks.wake_waiters();
        }
        Ok(())
    }

    fn add_holder(&self, through: Arc<OpenFile>, owner: u64) -> Result<Arc<OwnedFd>> {
        // The owner may go on through another descriptor, with a lock of the other kind.
        let open = |access| self.open_node(through.node, access);
        let fd = match open(OFlags::RDWR).or_else(|_| open(through.access)) {
            Ok(fd) => Arc::new(fd),
            // The mode has changed since the file was opened, or it was made read-only.
            Err(Errno::ACCESS) => through.fd.clone(),
            Err(_) => return Err(Errno::NOLCK),
        };
        let mut all = self.locks.holders.lock();
        let holder = all.entry(through.node).or_default().entry(owner);
        Ok(holder.or_insert_with(|| Holder { fd, through, ranges: RangeMap::new() }).fd.clone())
    }
}
