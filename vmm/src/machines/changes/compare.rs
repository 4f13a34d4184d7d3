//! Compares the archive of an overlay's changes with the host's directory.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use ringlet_agent::archive::{Entry, Kind, Reader, at};
use serde_bytes::ByteBuf;

use super::host::{Hashing, HostTree};
use super::{Change, Changes, Version};

/// Bounds the memory that a guest's paths take. Each path counts for its length and this much more.
const PATH_OVERHEAD: usize = 256;
const MAX_PATH_BYTES: usize = 1 << 30;

struct Comparison<'a, R> {
    changes: &'a mut Changes,
    overlay: usize,
    archive: Reader<R>,
    /// The path in hand.
    path: PathBuf,
    path_bytes: usize,
    /// Whether the guest has not seen the host's directory here since an earlier application. A file in
    /// it that the guest didn't have at that time is then the host's alone.
    is_blind: bool,
}

impl Changes {
    pub(super) fn compare(&mut self, overlay: usize, input: impl Read) -> io::Result<()> {
        let mut archive = Reader::new(input);
        if archive.top()?.kind != Kind::ChangedDirectory {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let path = PathBuf::new();
        let mut comparison =
            Comparison { changes: self, overlay, archive, path, path_bytes: 0, is_blind: false };
        let result = comparison.add_entries();
        result.map(drop).map_err(at(&comparison.host().path.join(&comparison.path)))
    }
}

impl<R: Read> Comparison<'_, R> {
    fn host(&self) -> &HostTree {
        &self.changes.overlays[self.overlay].host
    }

    /// Takes the entries of the directory in hand, and returns their names.
    fn add_entries(&mut self) -> io::Result<BTreeSet<OsString>> {
        let mut names = BTreeSet::new();
        while let Some(entry) = self.archive.next_entry()? {
            // A second entry of one name could be applied without having been compared.
            if !names.insert(entry.name.clone()) {
                return Err(io::ErrorKind::InvalidData.into());
            }
            self.path.push(&entry.name);
            self.path_bytes += self.path.as_os_str().len() + PATH_OVERHEAD;
            if self.path_bytes > MAX_PATH_BYTES {
                return Err(io::Error::other("the guest has changed too many files"));
            }
            if self.host().hides(&entry.name) { self.skip(&entry) } else { self.add(entry) }?;
            self.path.pop();
        }
        Ok(names)
    }

    fn skip(&mut self, entry: &Entry) -> io::Result<()> {
        match entry.kind {
            Kind::File => self.archive.copy_contents(io::sink())?,
            Kind::Directory | Kind::ChangedDirectory => {
                while let Some(child) = self.archive.next_entry()? {
                    self.skip(&child)?;
                }
            }
            Kind::Symlink(_) | Kind::Removed | Kind::Special => {}
        }
        Ok(())
    }

    fn add(&mut self, entry: Entry) -> io::Result<()> {
        let offset = self.changes.spool_len()?;
        let guest = match &entry.kind {
            Kind::File => {
                let mut contents = Hashing::new(&self.changes.spool, self.changes.max_len - offset);
                self.archive.copy_contents(&mut contents)?;
                contents.version(entry.mode)
            }
            Kind::Directory | Kind::ChangedDirectory => Version::Directory { mode: entry.mode },
            Kind::Symlink(target) => Version::Symlink(target.clone()),
            Kind::Removed => Version::Absent,
            Kind::Special => return Ok(()),
        };
        if !matches!(guest, Version::Directory { .. }) {
            return self.add_leaf(guest, offset).map(drop);
        }
        let is_whole = entry.kind == Kind::Directory;
        let was_detached = self.was_detached();
        if is_whole {
            let key = self.key();
            let Changes { applied, overlays, .. } = &mut *self.changes;
            applied.detached.entry(overlays[self.overlay].id.clone()).or_default().insert(key);
        }
        let (host, _) = self.record(guest, offset)?;
        self.inside(was_detached, |this| {
            let names = this.add_entries()?;
            if is_whole && matches!(host, Version::Directory { .. }) {
                this.remove_entries(&names)?;
            }
            Ok(())
        })
    }

    fn key(&self) -> ByteBuf {
        ByteBuf::from(self.path.as_os_str().as_bytes())
    }

    /// The guest's version of the path at the last application.
    fn base(&self) -> Option<&Version> {
        let id = &self.changes.overlays[self.overlay].id;
        self.changes.applied.versions.get(id)?.get(&self.key())
    }

    /// Whether, at the last application, the guest saw nothing of a directory of the host at the path.
    fn was_detached(&self) -> bool {
        let id = &self.changes.overlays[self.overlay].id;
        self.base().is_some_and(|base| !matches!(base, Version::Directory { .. }))
            || self
                .changes
                .applied
                .detached
                .get(id)
                .is_some_and(|paths| paths.contains(&self.key()))
    }

    /// Runs `task` on the entries of the directory in hand.
    fn inside<T>(&mut self, was_detached: bool, task: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.is_blind;
        self.is_blind |= was_detached;
        let result = task(self);
        self.is_blind = outer;
        result
    }

    /// Records that the guest has no directory at the path. Returns whether what the host has there stays.
    fn add_leaf(&mut self, guest: Version, offset: u64) -> io::Result<bool> {
        let is_removal = guest == Version::Absent;
        let was_detached = self.was_detached();
        let index = self.changes.list.len();
        let (host, is_listed) = self.record(guest, offset)?;
        if !is_listed || !matches!(host, Version::Directory { .. }) {
            return Ok(!is_listed && host != Version::Absent);
        }
        let must_stay = self.inside(was_detached, |this| this.remove_entries(&BTreeSet::new()))?;
        if must_stay && !is_removal {
            return Err(io::Error::other(
                "the guest has replaced a directory that has files which it never saw; move those away",
            ));
        }
        if must_stay {
            self.changes.list.remove(index);
        }
        Ok(must_stay)
    }

    /// Records that the guest has only the `kept` entries of the host's directory. Returns whether any
    /// other entry stays.
    fn remove_entries(&mut self, kept: &BTreeSet<OsString>) -> io::Result<bool> {
        let mut any_stays = false;
        for name in self.host().list(&self.path)?.into_iter().filter(|name| !kept.contains(name)) {
            self.path.push(&name);
            let is_unseen = self.host().hides(&name) || self.is_blind && self.base().is_none();
            any_stays |= is_unseen || self.add_leaf(Version::Absent, 0)?;
            self.path.pop();
        }
        Ok(any_stays)
    }

    /// Lists the path if the `guest` has news about it. Returns the host's version, and whether it has.
    fn record(&mut self, guest: Version, offset: u64) -> io::Result<(Version, bool)> {
        let (host, changed_at) = self.host().version(&self.path)?;
        let is_listed = host != guest && self.base() != Some(&guest);
        if is_listed {
            let is_unseen = match self.base() {
                Some(base) => *base != host,
                None => self.is_blind || changed_at >= self.changes.applied.since,
            };
            // A directory has nothing to lose but its entries, which are judged by themselves.
            let is_conflict =
                is_unseen && !matches!(host, Version::Absent | Version::Directory { .. });
            let change = Change {
                directory: self.host().path.clone(),
                path: self.path.clone(),
                host: host.clone(),
                guest: guest.clone(),
                is_conflict,
                overlay: self.overlay,
                offset,
            };
            self.changes.list.push(change);
        }
        let key = self.key();
        let Changes { applied, overlays, .. } = &mut *self.changes;
        applied.versions.entry(overlays[self.overlay].id.clone()).or_default().insert(key, guest);
        Ok((host, is_listed))
    }
}
