//! How long the guest may cache a reply, and the version table that invalidates cached replies.

mod table;
mod watcher;

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

pub(super) use table::{Change, SIZE, TABLE_SLOTS, VersionTable};
pub(super) use watcher::Watcher;

use ringlet_state::malformed;
use ringlet_sys::warn_limited;

use super::nodes::FsKind;
use super::options::{Cache, DEFAULT_TIMEOUT};
use super::protocol::{TABLE_REGION, VALID_IS_VERSION, init};
use super::server::Server;
use crate::regions::Source;

/// A timeout in seconds and nanoseconds, or a version and [`VALID_IS_VERSION`].
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Validity(pub(super) u64, pub(super) u32);

impl Validity {
    pub(super) const NONE: Self = Self(0, 0);

    fn timeout(time: Duration) -> Self {
        Self(time.as_secs().min(u32::MAX.into()), time.subsec_nanos())
    }

    pub(super) fn version(self) -> Option<u64> {
        (self.1 == VALID_IS_VERSION).then_some(self.0)
    }
}

impl Server {
    /// Maps a new table for the guest, whose versions come after `latest`.
    fn map_table(&self, latest: u64) -> io::Result<Arc<VersionTable>> {
        let (Cache::Shared, Some(mapper)) = (&self.options.cache, &self.mapper) else {
            return Err(io::Error::other("the guest needs the version table of cache=shared"));
        };
        let table = Arc::new(VersionTable::new(latest)?);
        let source = Source { file: table.as_fd(), offset: 0, writable: false };
        mapper.map(TABLE_REGION, 0..SIZE, Some(source))?;
        self.nodes.lock().table = Some(table.clone());
        Ok(table)
    }

    fn start_watching(&self) {
        match Watcher::new(self.options.mount_table.clone()) {
            Ok(watcher) => *self.watcher.lock() = Some(watcher),
            Err(error) => warn_limited!("the guest can't cache a share, which is slow: {error}"),
        }
    }

    /// Sets up the version table that the guest has asked for, and returns whether that has worked.
    pub(super) fn start_table(&self) -> bool {
        if self.options.cache != Cache::Shared || self.mapper.is_none() {
            return false;
        }
        let result = self.map_table(0);
        match &result {
            Ok(_) => self.start_watching(),
            Err(error) => warn_limited!("the guest can't cache a share, which is slow: {error}"),
        }
        result.is_ok()
    }

    /// Gives a new table to a restored guest, and invalidates all that the guest has cached up to
    /// `version`.
    pub(super) fn resume_table(&self, version: u64) -> io::Result<()> {
        // The guest's kernel uses the top bit as a flag.
        if version > u64::MAX / 4 {
            return Err(malformed("the version is too large"));
        }
        let table = self.map_table(version)?;
        for slot in 0..=self.nodes.lock().last_id().min(TABLE_SLOTS - 1) {
            table.advance(slot, Change::Contents);
        }
        // Without this flag, the guest reads the table but never asks for an update, so it is sent
        // no further versions.
        if self.has_feature(init::VERSION_TABLE) {
            self.start_watching();
        }
        Ok(())
    }

    /// Records all changes so far in the table. The guest relies on this being done before each
    /// reply.
    pub(super) fn sync_version_table(&self) {
        if self.has_feature(init::VERSION_TABLE)
            && let Some(watcher) = &mut *self.watcher.lock()
        {
            watcher.record_changes(&self.nodes);
        }
    }

    /// How long the guest may cache what the server reads of `directory`, or in it, **after** this
    /// call.
    pub(super) fn validity(&self, directory: u64) -> Validity {
        match &self.options.cache {
            Cache::Auto(timeout) => Validity::timeout(*timeout),
            Cache::Layer => Validity::timeout(DEFAULT_TIMEOUT),
            Cache::Always => Validity(u32::MAX.into(), 0),
            Cache::Shared if self.has_feature(init::VERSION_TABLE) => {
                let version = self.watch(directory);
                version.map_or(Validity::NONE, |version| Validity(version, VALID_IS_VERSION))
            }
            Cache::Shared | Cache::Never => Validity::NONE,
        }
    }

    /// Watches `directory`. Returns the latest version if the table will show the directory's
    /// changes from now on.
    fn watch(&self, directory: u64) -> Option<u64> {
        let mut watcher = self.watcher.lock();
        let watcher = watcher.as_mut()?;
        let mut nodes = self.nodes.lock();
        if !watcher.watches(directory) {
            let fd = nodes.fd(directory).ok()?;
            if nodes.get(directory).ok()?.fs_kind == FsKind::Remote
                || !watcher.watch(directory, &self.proc_path(&fd))
            {
                return None;
            }
        }
        Some(nodes.table.as_ref()?.now())
    }

    pub(super) fn is_watched(&self, directory: u64) -> bool {
        self.watcher.lock().as_ref().is_some_and(|watcher| watcher.watches(directory))
    }
}
