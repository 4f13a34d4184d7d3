//! Records changes to the nodes' files in the version table.

use std::ffi::CStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::FileType;
use rustix::io::Result;

use super::{FileId, FsKind, Node, Nodes, stat};
use crate::fs::protocol::Attr;
use crate::fs::versions::Change;

/// File times have the resolution of the kernel's tick, so a second write within a tick doesn't
/// change them. This is several ticks.
const TIMESTAMP_MARGIN: Duration = Duration::from_millis(50);

impl Attr {
    /// Whether the file may have changed between the two `stat` calls.
    pub(in crate::fs) fn differs_from(&self, other: &Self) -> bool {
        let stamp = |attr: &Self| {
            (attr.ino, attr.size, attr.mtime, attr.mtimensec, attr.ctime, attr.ctimensec)
        };
        stamp(self) != stamp(other)
    }

    /// How long ago the file last changed.
    pub(in crate::fs) fn age(&self) -> Duration {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let changed = Duration::from_secs(self.ctime.max(0) as u64);
        now.saturating_sub(changed).saturating_sub(Duration::from_nanos(self.ctimensec.into()))
    }
}

impl Nodes {
    pub(in crate::fs) fn invalidate(&self, id: u64, change: Change) {
        if let Some(table) = &self.table {
            table.advance(id, change);
        }
    }

    /// Whether the parent's inotify watch reports all changes to a node that is not a directory.
    /// The watch misses changes through another hard link or another mount.
    fn is_reported_by_parent(&self, node: &Node) -> bool {
        node.is_name_verified
            && node.attr.nlink == 1
            && self.get(node.parent).is_ok_and(|parent| parent.mount == node.mount)
    }

    /// Records that a node may have lost its name, until a lookup finds the node again.
    pub(in crate::fs) fn mark_name_unverified(&mut self, id: u64) {
        if let Ok(node) = self.get_mut(id) {
            node.is_name_verified = false;
        }
        self.invalidate(id, Change::Attributes);
    }

    /// Records the attributes that the guest is about to get. Returns whether the version table
    /// will show their next change. `has_watch` is for the node itself if it is a directory, and
    /// otherwise for its parent.
    pub(in crate::fs) fn record_attr(
        &mut self,
        id: u64,
        attr: Attr,
        has_watch: bool,
    ) -> Result<bool> {
        let node = self.get_mut(id)?;
        let has_changed = std::mem::replace(&mut node.attr, attr).differs_from(&attr);
        node.has_stale_pages |= has_changed;
        // A remote file system's clock may be behind.
        node.is_attr_settled = node.fs_kind != FsKind::Remote && attr.age() > TIMESTAMP_MARGIN;
        let node = self.get(id)?;
        if node.file_id.kind() == FileType::Directory {
            return Ok(has_watch);
        }
        let is_watched = has_watch && self.is_reported_by_parent(node);
        if !node.open_files.is_empty()
            && (has_changed || !is_watched && attr.age() < TIMESTAMP_MARGIN)
        {
            self.invalidate(id, Change::Pages);
        }
        Ok(is_watched)
    }

    /// Invalidates the attributes of the file behind a new entry, which may be a hard link to a
    /// known file. inotify doesn't report a new link to the file's other directories.
    pub(in crate::fs) fn invalidate_link_target(&mut self, parent: u64, name: &CStr) {
        if let Ok(entry) = self.fd(parent).and_then(|directory| stat(directory, name)) {
            let FileId { device, inode, .. } = FileId::of(&entry);
            if let Some(&id) = self.by_file.get(&(entry.stx_mnt_id, device, inode)) {
                self.invalidate(id, Change::Attributes);
            }
        }
    }

    /// Makes the guest revalidate all names and attributes. The guest keeps the cached pages of an
    /// unchanged file, unless inotify events `were_lost`.
    pub(in crate::fs) fn invalidate_all(&mut self, were_lost: bool) {
        let Some(table) = &self.table else { return };
        for (&id, node) in &mut self.nodes {
            node.is_name_verified &= !were_lost;
            let is_file = node.file_id.kind() == FileType::RegularFile;
            table.advance(
                id,
                if is_file && !were_lost { Change::Attributes } else { Change::Contents },
            );
        }
    }
}
