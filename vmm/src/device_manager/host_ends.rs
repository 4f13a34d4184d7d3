//! What a device has open on the host that a second process couldn't open. A local migration passes these on.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use ringlet_devices::fs::{LockFds, ShareLocks};
use ringlet_state::migration::{self as saved, FdRole};
use ringlet_sys::socket_file::{Inherited, SocketFile};
use ringlet_vhost_user::frontend::Daemon;

use super::OpenDevice;

#[derive(Clone, Default)]
pub struct HostEnds {
    /// A tap's queues, in order.
    pub taps: Vec<Arc<OwnedFd>>,
    pub listeners: Vec<Arc<SocketFile>>,
    pub daemon: Option<Daemon>,
    /// These change while the guest runs, so they are passed last.
    pub share_locks: Option<Arc<ShareLocks>>,
}

/// A copy of a listener's fd, for another process.
pub fn lend_listener(socket: &SocketFile) -> io::Result<(FdRole, OwnedFd)> {
    Ok((FdRole::Listener(socket.path().into()), socket.listener().try_clone()?.into()))
}

impl OpenDevice {
    /// Copies of the device's fds, for another process.
    pub fn lend(&self) -> io::Result<Vec<(FdRole, OwnedFd)>> {
        let HostEnds { taps, listeners, daemon, .. } = &self.host_ends;
        let mut fds = Vec::new();
        if let Some(image) = self.image() {
            fds.push((FdRole::Image(self.id.clone()), image.file().as_fd().try_clone_to_owned()?));
        }
        for tap in taps {
            fds.push((FdRole::Tap(self.id.clone()), tap.try_clone()?));
        }
        for listener in listeners {
            fds.push(lend_listener(listener)?);
        }
        if let Some(daemon) = daemon {
            let (socket, description) = daemon.lend()?;
            fds.push((FdRole::Daemon(self.id.clone(), description), socket));
        }
        Ok(fds)
    }
}

/// The fds that a migration has brought. The maps are by device id.
#[derive(Default)]
pub struct Inheritance {
    pub ram: Option<File>,
    pub images: BTreeMap<String, File>,
    pub taps: BTreeMap<String, Vec<OwnedFd>>,
    pub listeners: Inherited,
    pub daemons: BTreeMap<String, (OwnedFd, saved::Daemon)>,
    pub locks: BTreeMap<String, LockFds>,
}

impl Inheritance {
    pub fn add(&mut self, role: FdRole, fd: OwnedFd) {
        match role {
            FdRole::Ram => self.ram = Some(fd.into()),
            FdRole::Image(id) => drop(self.images.insert(id, fd.into())),
            FdRole::Tap(id) => self.taps.entry(id).or_default().push(fd),
            FdRole::Listener(path) => {
                self.listeners.0.push(SocketFile::inherit(fd, path.into()).into())
            }
            FdRole::Daemon(id, daemon) => drop(self.daemons.insert(id, (fd, daemon))),
        }
    }
}
