//! A share's side of a migration, which is about its guest's locks.

use std::ffi::CString;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::locks::LockFds;
use super::server::Server;
use crate::runtime::Handover;

/// The locks that a guest holds on a share.
#[derive(Default)]
pub struct ShareLocks {
    /// That of the current activation.
    server: Mutex<Weak<Server>>,
    /// For the next activation.
    inherited: Mutex<LockFds>,
}

impl ShareLocks {
    fn server(&self) -> Option<Arc<Server>> {
        self.server.lock().upgrade()
    }

    /// `is_arriving` says that another server may still hold the same locks.
    pub(super) fn attach(&self, server: &Arc<Server>, is_arriving: bool) {
        let inherited = std::mem::take(&mut *self.inherited.lock());
        server.locks.set_shared(is_arriving && inherited.is_empty());
        *server.locks.inherited.lock() = inherited;
        *self.server.lock() = Arc::downgrade(server);
    }

    /// The name of a file on which the guest has a write lock. Unless that is [lent](Self::lend), a
    /// release lets readers in.
    pub fn write_locked_file(&self) -> Option<CString> {
        self.server()?.write_locked_file()
    }

    /// The argument for another process's [`inherit`](Self::inherit). The next release leaves all locks
    /// as they are. The device must be suspended.
    pub fn lend(&self) -> LockFds {
        let Some(server) = self.server() else { return LockFds::new() };
        server.locks.are_lent.store(true, Relaxed);
        server.lock_fds()
    }

    /// Has the next activation load its locks into the descriptions that hold them already.
    pub fn inherit(&self, fds: LockFds) {
        *self.inherited.lock() = fds;
    }
}

impl Handover for ShareLocks {
    fn begin_release(&self) -> io::Result<()> {
        let Some(server) = self.server() else { return Ok(()) };
        server.write_back()?;
        if server.locks.are_lent.load(Relaxed) {
            return Ok(());
        }
        let held = server.locks.save(&server.files.read());
        server.share_locks(held)
    }

    fn release(&self) -> io::Result<()> {
        if let Some(server) = self.server().filter(|server| !server.locks.are_lent.load(Relaxed)) {
            server.release_locks();
        }
        Ok(())
    }

    fn release_to_daemon(&self) -> io::Result<()> {
        let Some(server) = self.server() else { return Ok(()) };
        server.write_back()?;
        match server.write_locked_file().or_else(|| server.excluded_file()) {
            None => Ok(()),
            Some(_) if server.options.allows_lock_gap => self.release(),
            Some(name) => Err(io::Error::other(format!(
                "the guest has {name:?} locked for writing, and another program could take that lock on \
                 its way to the other daemon; migrate once it is unlocked, or start this daemon with \
                 --allow-lock-gap if nothing else locks these files"
            ))),
        }
    }

    fn acquire(&self) -> io::Result<()> {
        let Some(server) = self.server() else { return Ok(()) };
        server.locks.are_lent.store(false, Relaxed);
        server.acquire_locks()
    }

    fn keep_for_reload(&self) {
        if let Some(server) = self.server() {
            self.inherit(server.lock_fds());
        }
    }
}
