//! Enters what is learned of the nodes' files into the version table.

use std::ffi::CStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::FileType;
use rustix::io::Result;

use super::{Backing, Identity, Node, Nodes, stat};
use crate::fs::protocol::Attr;
use crate::fs::versions::Change;

/// File times have the resolution of the kernel's tick, so a second write within one leaves them
/// as they are. This is several ticks.
const TICKS: Duration = Duration::from_millis(50);

impl Attr {
    /// Whether the file may have been written to between the two.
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
    pub(in crate::fs) fn announce(&self, id: u64, change: Change) {
        if let Some(table) = &self.table {
            table.advance(id, change);
        }
    }

    /// Whether a watch on its parent reports the changes to a node that is no directory. It misses
    /// those that are made through another link or another mount.
    fn is_reported_by_parent(&self, node: &Node) -> bool {
        node.is_at_name
            && node.attr.nlink == 1
            && self.get(node.parent).is_ok_and(|parent| parent.mount == node.mount)
    }

    /// Notes that a node may have lost its name, until a lookup finds it again.
    pub(in crate::fs) fn leave_name(&mut self, id: u64) {
        if let Ok(node) = self.get_mut(id) {
            node.is_at_name = false;
        }
        self.announce(id, Change::Attributes);
    }

    /// Notes the attributes that the guest is about to get. Returns whether they are announced when
    /// they change, given whether the directory `has_watch`: the node itself, or else its parent.
    pub(in crate::fs) fn note(&mut self, id: u64, attr: Attr, has_watch: bool) -> Result<bool> {
        let node = self.get_mut(id)?;
        let has_changed = std::mem::replace(&mut node.attr, attr).differs_from(&attr);
        node.has_stale_pages |= has_changed;
        // Another machine's clock may be behind.
        node.is_attr_settled = node.backing != Backing::Remote && attr.age() > TICKS;
        let node = self.get(id)?;
        if node.identity.kind() == FileType::Directory {
            return Ok(has_watch);
        }
        let is_watched = has_watch && self.is_reported_by_parent(node);
        if !node.open_files.is_empty() && (has_changed || !is_watched && attr.age() < TICKS) {
            self.announce(id, Change::Pages);
        }
        Ok(is_watched)
    }

    /// Announces that a new entry may be another link to a file that the guest knows. inotify
    /// tells the file's own directory nothing of that.
    pub(in crate::fs) fn announce_link(&mut self, parent: u64, name: &CStr) {
        if let Ok(entry) = self.fd(parent).and_then(|directory| stat(directory, name)) {
            let Identity { device, inode, .. } = Identity::of(&entry);
            if let Some(&id) = self.by_file.get(&(entry.stx_mnt_id, device, inode)) {
                self.announce(id, Change::Attributes);
            }
        }
    }

    /// Has the guest check all names and attributes again. It keeps the pages of a file that turns
    /// out to be unchanged, unless events `were_lost`.
    pub(in crate::fs) fn announce_all(&mut self, were_lost: bool) {
        let Some(table) = &self.table else { return };
        for (&id, node) in &mut self.nodes {
            node.is_at_name &= !were_lost;
            let is_file = node.identity.kind() == FileType::RegularFile;
            table.advance(
                id,
                if is_file && !were_lost { Change::Attributes } else { Change::Contents },
            );
        }
    }
}
