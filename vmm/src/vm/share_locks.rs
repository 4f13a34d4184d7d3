//! Decides how a migration moves the guest's write locks on built-in shares.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ringlet_devices::fs::ShareLocks;
use ringlet_state::fs::LockDescription;

use crate::device_manager::OpenDevices;
use crate::migration::Migration;

/// A share's id and what the descriptor locks there, and the descriptor.
pub type LentLock = ((String, LockDescription), Arc<OwnedFd>);

#[derive(Clone, Copy, PartialEq)]
pub enum WriteLocks {
    /// The receiver gets the file descriptors that hold them.
    Pass,
    /// The guest is stopped at a moment when it has none.
    Await,
    /// They are read locks during the downtime.
    Downgrade,
}

fn shares(devices: &OpenDevices) -> impl Iterator<Item = (&String, &Arc<ShareLocks>)> {
    devices.values().filter_map(|device| Some((&device.id, device.host_ends.share_locks.as_ref()?)))
}

impl WriteLocks {
    pub fn choose(migration: &Migration, is_unix: bool) -> Self {
        match (migration.allows_lock_gap && !migration.is_local, is_unix) {
            (true, _) => Self::Downgrade,
            (false, true) => Self::Pass,
            (false, false) => Self::Await,
        }
    }

    /// Fails with `WouldBlock` if this is no moment to stop the guest.
    pub fn check(self, devices: &OpenDevices) -> io::Result<()> {
        let mut awaited = shares(devices).filter(|_| self == Self::Await);
        let Some(name) = awaited.find_map(|(_, locks)| locks.write_locked_file()) else {
            return Ok(());
        };
        let cause = format!(
            "the guest keeps the shared file {name:?} locked for writing, and another program could read \
             it while the lock moves; migrate once it is unlocked, or give allow_lock_gap=on if nothing \
             else takes read locks on that share"
        );
        Err(io::Error::new(io::ErrorKind::WouldBlock, cause))
    }

    /// The descriptors to pass. Read locks need none, and so get through a proxy too.
    pub fn lend(self, devices: &OpenDevices) -> Vec<LentLock> {
        shares(devices)
            .filter(|(_, locks)| self == Self::Pass && locks.write_locked_file().is_some())
            .flat_map(|(id, locks)| {
                locks.lend().into_iter().map(|(role, fd)| ((id.clone(), role), fd))
            })
            .collect()
    }
}
