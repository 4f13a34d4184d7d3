//! Whether the guest may cache the contents of a file that it opens.

use std::time::Duration;

use rustix::fs::{FileType, OFlags};
use rustix::io::{Result, pread};

use super::files::OpenFile;
use super::nodes::{FsKind, stat};
use super::options::Cache;
use super::protocol::{FOPEN_CACHE_DIR, FOPEN_DIRECT_IO, FOPEN_KEEP_CACHE, FOPEN_NOFLUSH, init};
use super::server::Server;
use super::versions::Change;

/// A store to a mapping changes a file's times only if the page is clean, and Linux writes dirty
/// pages back within 35 seconds. So a file whose times are this old has had no such store.
const MAX_DIRTY_TIME: Duration = Duration::from_secs(60);

/// No `FOPEN_*` flag: the guest drops the file's cached pages, and caches what it reads from now
/// on.
const DROP_CACHE: u32 = 0;

fn is_executable(file: &OpenFile) -> bool {
    let mut magic = [0; 4];
    file.access == OFlags::RDONLY && pread(&file.fd, &mut magic, 0).is_ok() && magic == *b"\x7fELF"
}

impl Server {
    /// The `FOPEN_*` flags for the reply that opens `file`. `asked` has the guest's `open(2)`
    /// flags.
    pub(super) fn open_flags(&self, file: &OpenFile, asked: OFlags) -> Result<u32> {
        let nodes = self.nodes.lock();
        let node = nodes.get(file.node)?;
        let is_directory = node.file_id.kind() == FileType::Directory;
        let needs_exclusion = self.needs_exclusion(node);
        drop(nodes);
        Ok(match self.options.cache {
            Cache::Always | Cache::Layer if is_directory => FOPEN_KEEP_CACHE | FOPEN_CACHE_DIR,
            Cache::Shared if is_directory && self.validity(file.node).version().is_some() => {
                FOPEN_KEEP_CACHE | FOPEN_CACHE_DIR
            }
            // Before Linux 6.6, a file that bypasses the page cache can't be mapped.
            _ if is_directory || needs_exclusion => DROP_CACHE,
            // The page cache would cut an append at the end of a page.
            _ if asked.contains(OFlags::APPEND)
                && !self.has_feature(init::WRITEBACK_CACHE | init::WHOLE_APPENDS)
                && self.options.cache != Cache::Always =>
            {
                FOPEN_DIRECT_IO
            }
            Cache::Never => FOPEN_DIRECT_IO,
            Cache::Auto(_) => DROP_CACHE,
            Cache::Always => FOPEN_KEEP_CACHE,
            Cache::Layer => self.flags_in_layer(file)?,
            Cache::Shared => self.coherent_flags(file)?,
        })
    }

    fn flags_in_layer(&self, file: &OpenFile) -> Result<u32> {
        let now = self.real_attr(&stat(&file.fd, c"")?);
        let mut nodes = self.nodes.lock();
        let node = nodes.get_mut(file.node)?;
        Ok(if now.size != node.attr.size {
            // The file has changed again, and the page cache would cut it to the size that the
            // guest knows.
            FOPEN_DIRECT_IO
        } else if std::mem::take(&mut node.has_stale_pages) {
            DROP_CACHE
        } else {
            FOPEN_KEEP_CACHE
        })
    }

    /// The flags in the mode `shared`. This calls `stat`, since inotify misses some changes.
    fn coherent_flags(&self, file: &OpenFile) -> Result<u32> {
        let now = self.real_attr(&stat(&file.fd, c"")?);
        let mut nodes = self.nodes.lock();
        let node = nodes.get_mut(file.node)?;
        let has_changed = now.differs_from(&node.attr);
        let is_settled = now.age() > MAX_DIRTY_TIME && node.fs_kind != FsKind::Memory;
        let had_stale_pages = std::mem::replace(&mut node.has_stale_pages, !is_settled);
        let has_versions = self.has_feature(init::VERSION_TABLE) && node.fs_kind != FsKind::Remote;
        if has_changed {
            nodes.invalidate(file.node, Change::Contents);
        }
        drop(nodes);
        // An executable runs from the page cache in any case, so `FOPEN_DIRECT_IO` would only make
        // each start read it again.
        if !has_versions && !is_executable(file) {
            return Ok(FOPEN_DIRECT_IO);
        }
        let caching = if has_changed || had_stale_pages { DROP_CACHE } else { FOPEN_KEEP_CACHE };
        // `FLUSH` would do nothing: a local file system reports no error at `close`, and a guest
        // that maps files through DAX has no dirty pages. The guest still sends the `FLUSH` that
        // releases a lock.
        let is_flush_idle = has_versions && self.has_feature(init::DAX_SHARED_MMAP);
        Ok(caching | if is_flush_idle { FOPEN_NOFLUSH } else { 0 })
    }
}
