//! How long the guest may trust a reply, and the announcements that end that early.

mod table;
mod watcher;

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

pub use table::VersionTable;
pub(super) use table::{Change, SIZE, SLOTS, slot};
pub(super) use watcher::Watcher;

use super::protocol::{VALID_IS_VERSION, init};
use super::server::Server;
use super::{Cache, DEFAULT_TIMEOUT, TABLE_REGION};
use crate::regions::Source;
use crate::state::malformed;
use crate::warn_limited;

/// Seconds and nanoseconds, or a version and its mark.
#[derive(Clone, Copy)]
pub(super) struct Validity(pub(super) u64, pub(super) u32);

impl Validity {
    pub(super) const NONE: Self = Self(0, 0);

    fn timeout(time: Duration) -> Self {
        Self(time.as_secs().min(u32::MAX.into()), time.subsec_nanos())
    }
}

impl Server {
    /// Maps the table for the guest and starts to watch the host. Returns whether that worked.
    pub(super) fn show_table(&self) -> bool {
        let (Cache::Shared(table), Some(mapper)) = (&self.options.cache, &self.mapper) else {
            return false;
        };
        let source = Source { file: table.as_fd(), offset: 0, writable: false };
        let watcher = (mapper.map(TABLE_REGION, 0..SIZE, Some(source)))
            .and_then(|()| Watcher::start(table.clone(), self.root.clone(), self.nodes.clone()))
            .inspect_err(|error| warn_limited!("cache=shared falls back to auto: {error}"));
        watcher.map(|watcher| *self.watcher.write() = Some(watcher)).is_ok()
    }

    /// The latest version, if the guest reads the table.
    pub(super) fn latest_version(&self) -> Option<u64> {
        match &self.options.cache {
            Cache::Shared(table) if self.watcher.read().is_some() => Some(table.now()),
            _ => None,
        }
    }

    /// Shows the table to a guest that has cached things up to `version`, perhaps of another table.
    pub(super) fn resume_table(&self, version: u64) -> io::Result<()> {
        match &self.options.cache {
            // The guest takes the top bit for a mark.
            _ if version > u64::MAX / 4 => Err(malformed("the version is too large")),
            Cache::Shared(table) if self.show_table() => {
                table.outdate(version);
                Ok(())
            }
            _ => Err(io::Error::other("the guest needs the version table of cache=shared")),
        }
    }

    /// How long the guest may trust what is found of `node`, or in it, **after** this call.
    pub(super) fn validity(&self, node: u64) -> Validity {
        match &self.options.cache {
            Cache::Never => Validity::NONE,
            Cache::Auto(timeout) => Validity::timeout(*timeout),
            Cache::Always => Validity(u32::MAX.into(), 0),
            Cache::Shared(_) if !self.has(init::VERSION_TABLE) => {
                Validity::timeout(DEFAULT_TIMEOUT)
            }
            Cache::Shared(table) if self.watch(node) => Validity(table.now(), VALID_IS_VERSION),
            Cache::Shared(_) => Validity::NONE,
        }
    }

    /// Returns whether the host's changes to `node` are announced from now on.
    fn watch(&self, node: u64) -> bool {
        let Ok(directory) = self.nodes.lock().reporter(node) else { return false };
        self.watcher.read().as_ref().is_some_and(|watcher| {
            watcher.watches(directory)
                || self.fd(directory).is_ok_and(|fd| watcher.watch(directory, &self.path_of(&fd)))
        })
    }

    /// Whether the guest relies on announcements, and this directory has none yet.
    pub(super) fn is_unwatched(&self, directory: u64) -> bool {
        self.has(init::VERSION_TABLE)
            && !self.watcher.read().as_ref().is_some_and(|watcher| watcher.watches(directory))
    }

    /// Tells all guests of a change to a node or a slot, **after** it and before the reply.
    pub(super) fn announce(&self, node: u64, change: Change) {
        if let Cache::Shared(table) = &self.options.cache {
            table.advance(node, change);
        }
    }
}
