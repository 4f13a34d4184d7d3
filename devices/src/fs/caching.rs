//! Whether the guest may cache the contents of a file that it opens.

use std::time::Duration;

use rustix::fs::{FileType, OFlags};
use rustix::io::{Result, pread};

use super::Cache;
use super::files::OpenFile;
use super::nodes::{Backing, stat};
use super::protocol::{FOPEN_CACHE_DIR, FOPEN_DIRECT_IO, FOPEN_KEEP_CACHE, FOPEN_NOFLUSH, init};
use super::server::Server;
use super::versions::Change;

/// A store to a mapping changes a file's times only if the page is clean, and Linux cleans pages
/// within 35 seconds. So a file that has been unchanged for this long has had no such store.
const SETTLED: Duration = Duration::from_secs(60);

/// The guest drops what it has cached, and caches what it reads from now on.
const FRESH_CACHE: u32 = 0;

fn is_program(file: &OpenFile) -> bool {
    let mut magic = [0; 4];
    file.access == OFlags::RDONLY && pread(&file.fd, &mut magic, 0).is_ok() && magic == *b"\x7fELF"
}

impl Server {
    /// The flags for the reply that opens `file`, as the guest has `asked`.
    pub(super) fn open_flags(&self, file: &OpenFile, asked: OFlags) -> Result<u32> {
        let nodes = self.nodes.lock();
        let node = nodes.get(file.node)?;
        let is_directory = node.identity.kind() == FileType::Directory;
        let needs_exclusion = self.needs_exclusion(node);
        drop(nodes);
        Ok(match self.options.cache {
            Cache::Always | Cache::Layer if is_directory => FOPEN_KEEP_CACHE | FOPEN_CACHE_DIR,
            Cache::Shared if is_directory && self.validity(file.node).version().is_some() => {
                FOPEN_KEEP_CACHE | FOPEN_CACHE_DIR
            }
            // Before Linux 6.6, a file that bypasses the cache can't be mapped.
            _ if is_directory || needs_exclusion => FRESH_CACHE,
            // The page cache would cut an append at the end of a page.
            _ if asked.contains(OFlags::APPEND)
                && !self.has(init::WRITEBACK_CACHE | init::WHOLE_APPENDS)
                && self.options.cache != Cache::Always =>
            {
                FOPEN_DIRECT_IO
            }
            Cache::Never => FOPEN_DIRECT_IO,
            Cache::Auto(_) => FRESH_CACHE,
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
            // It has changed once more, and the cache would cut it to the size that the guest knows.
            FOPEN_DIRECT_IO
        } else if std::mem::take(&mut node.has_stale_pages) {
            FRESH_CACHE
        } else {
            FOPEN_KEEP_CACHE
        })
    }

    /// Looks at the file itself, since inotify misses some changes.
    fn coherent_flags(&self, file: &OpenFile) -> Result<u32> {
        let now = self.real_attr(&stat(&file.fd, c"")?);
        let mut nodes = self.nodes.lock();
        let node = nodes.get_mut(file.node)?;
        let has_changed = now.differs_from(&node.attr);
        let is_settled = now.age() > SETTLED && node.backing != Backing::Memory;
        let had_stale_pages = std::mem::replace(&mut node.has_stale_pages, !is_settled);
        let has_versions = self.has(init::VERSION_TABLE) && node.backing != Backing::Remote;
        if has_changed {
            nodes.announce(file.node, Change::Contents);
        }
        drop(nodes);
        // A program must be cached to run at all, and bypassing the cache would only make each
        // start read it again.
        if !has_versions && !is_program(file) {
            return Ok(FOPEN_DIRECT_IO);
        }
        let caching = if has_changed || had_stale_pages { FRESH_CACHE } else { FOPEN_KEEP_CACHE };
        // A local file system has no error to report at a close, and this guest no dirty pages to
        // write. It still tells of a close that ends a lock.
        let is_flush_idle = has_versions && self.has(init::DAX_SHARED_MMAP);
        Ok(caching | if is_flush_idle { FOPEN_NOFLUSH } else { 0 })
    }
}
