//! Makes the host's directories like the guest's.

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use ringlet_agent::archive::{at, open_directory, replace_file, replace_with_symlink};
use ringlet_devices::image::copy_range;
use ringlet_sys::sigxfsz;
use rustix::fs::{self, AtFlags, Mode};
use rustix::io::Errno;

use super::host::HostTree;
use super::{Change, Changes, Version};
use crate::error::{Error, Result};

fn is_directory(version: &Version) -> bool {
    matches!(version, Version::Directory { .. })
}

/// Makes the directories above `path` that are missing. The host may have removed one that the guest
/// has changed nothing about but its entries.
fn create_parents(host: &HostTree, path: &Path) -> io::Result<()> {
    let (Err(Errno::NOENT), Some(parent)) = (host.open_parent(path), path.parent()) else {
        return Ok(());
    };
    create_parents(host, parent)?;
    let (grandparent, name) = host.open_parent(parent)?;
    Ok(fs::mkdirat(grandparent, name, Mode::from_raw_mode(0o777))?)
}

impl Changes {
    /// Gives the host the guest's version of each changed path.
    ///
    /// Unless `force` is set, this fails with [`Error::Conflicts`] before it has changed anything if any
    /// change [is a conflict](Change::is_conflict). After any other failure, each file is whole, and
    /// applying the machine's changes again does the rest.
    pub fn apply(mut self, force: bool) -> Result<()> {
        let failed = self.machine.clone();
        let failed = failed.error("apply the changes of");
        let mut paths = Vec::new();
        for change in self.list.iter().filter(|_| !force) {
            // The host may have changed since the comparison.
            let (now, _) = self.host(change).version(&change.path).map_err(&failed)?;
            if change.is_conflict || now != change.host {
                paths.push(change.directory.join(&change.path));
            }
        }
        if !paths.is_empty() {
            return Err(Error::Conflicts { paths });
        }
        self.applied.since = self.fetched_at;
        sigxfsz::blocked_during(|| self.write_all()).map_err(&failed)
    }

    fn host(&self, change: &Change) -> &HostTree {
        &self.overlays[change.overlay].host
    }

    fn write_all(&self) -> io::Result<()> {
        let step = |change: &Change, step: fn(&Self, &Change) -> io::Result<()>| {
            step(self, change).map_err(at(&change.directory.join(&change.path)))
        };
        self.list.iter().rev().try_for_each(|change| step(change, Self::remove_old))?;
        self.list.iter().try_for_each(|change| step(change, Self::create_new))?;
        self.list.iter().rev().try_for_each(|change| step(change, Self::set_directory_mode))?;
        // The record must not outlive the files in a crash, or they would never be offered again.
        for overlay in &self.overlays {
            fs::syncfs(overlay.host.open_file("".as_ref())?)?;
        }
        self.applied.write(&self.machine)
    }

    /// Removes what the guest's version can't simply be renamed over.
    fn remove_old(&self, change: &Change) -> io::Result<()> {
        let flags = match (&change.host, &change.guest) {
            (Version::Absent, _) | (Version::Directory { .. }, Version::Directory { .. }) => {
                return Ok(());
            }
            (Version::Directory { .. }, _) => AtFlags::REMOVEDIR,
            (Version::Special, _) | (_, Version::Absent | Version::Directory { .. }) => {
                AtFlags::empty()
            }
            _ => return Ok(()),
        };
        let (parent, name) = self.host(change).open_parent(&change.path)?;
        Ok(fs::unlinkat(parent, name, flags)?)
    }

    fn create_new(&self, change: &Change) -> io::Result<()> {
        if change.guest == Version::Absent
            || is_directory(&change.host) && is_directory(&change.guest)
        {
            return Ok(());
        }
        create_parents(self.host(change), &change.path)?;
        let (parent, name) = self.host(change).open_parent(&change.path)?;
        match change.guest {
            Version::Directory { .. } => Ok(fs::mkdirat(parent, name, Mode::RWXU)?),
            Version::Symlink(ref target) => replace_with_symlink(parent.as_fd(), name, target),
            Version::File { mode, len, .. } => replace_file(parent.as_fd(), name, 0o600, |file| {
                copy_range(&self.spool, change.offset..change.offset + len, file, 0)?;
                file.set_permissions(Permissions::from_mode(mode))
            }),
            Version::Absent | Version::Special => Ok(()),
        }
    }

    /// This comes last, since the mode may forbid adding entries.
    fn set_directory_mode(&self, change: &Change) -> io::Result<()> {
        let Version::Directory { mode } = change.guest else { return Ok(()) };
        let (parent, name) = self.host(change).open_parent(&change.path)?;
        let directory = File::from(open_directory(parent, name)?);
        let kept = directory.metadata()?.mode() & 0o7000;
        directory.set_permissions(Permissions::from_mode(kept | mode))
    }
}
