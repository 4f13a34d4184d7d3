//! Serves the lower layer of a guest's overlay while the host changes the files.
//!
//! Once a lookup in a lower layer fails or finds another node, overlayfs returns ESTALE for as long
//! as it caches the dentry. So in a layer, a node stands for whichever file has its name, and a
//! deleted name keeps its node until the guest forgets the node. Overlayfs also never repeats a
//! lookup that failed. The agent ends both kinds of staleness by dropping the dentries that no
//! process uses.

use std::ffi::CStr;
use std::io;

use rustix::fs::{FileType, Statx};
use rustix::io::{Errno, Result};

use super::agent::AgentRequest;
use super::names::find;
use super::nodes::{HostFile, stat};
use super::options::Cache;
use super::protocol::EntryOut;
use super::server::Server;

impl Server {
    pub(super) fn is_layer(&self) -> bool {
        self.options.cache == Cache::Layer
    }

    /// The old entry for `name`, if the guest knows one whose node can't stand for the file that is
    /// there now (`current`).
    pub(super) fn outdated_entry(
        &self,
        parent: u64,
        name: &CStr,
        current: Option<&Statx>,
    ) -> Option<EntryOut> {
        if !self.is_layer() {
            return None;
        }
        let mut nodes = self.nodes.lock();
        let id = nodes.named(parent, name)?;
        if current.is_some_and(|current| nodes.find(parent, name, current).is_some()) {
            return None;
        }
        let node = nodes.get_mut(id).ok()?;
        node.lookups += 1;
        let mut attr = node.attr;
        match node.open_files.first() {
            Some(file) => {
                let open = stat(&file.fd, c"");
                attr = open.map_or(attr, |open| self.real_attr(&open));
                attr.nlink = attr.nlink.max(1);
            }
            None => self.agent.send(AgentRequest::DropCaches),
        }
        let validity = self.validity(parent);
        Some(self.entry_out(id, attr, validity, validity))
    }

    /// Makes sure that an open gets the file that has the node's name now, and that the guest knows
    /// that file's size. While a node is open, it keeps its old file.
    pub(super) fn before_open_in_layer(&self, id: u64) -> Result<()> {
        let mut nodes = self.nodes.lock();
        let node = nodes.get(id)?;
        if node.file_id.kind() != FileType::RegularFile {
            return Ok(());
        }
        let parent = node.parent;
        let name = node.name.clone();
        let now = match node.open_files.first() {
            Some(file) => stat(&file.fd, c"")?,
            None => find(&nodes.fd(parent)?, parent, &name)?.stat,
        };
        if !nodes.get(id)?.is_file(&now) {
            nodes.close_cached_fd(id);
        }
        let node = nodes.get_mut(id)?;
        let now = self.real_attr(&now);
        // Deleting a file changes its ctime, and leaves its contents alone.
        let is_outdated = now.differs_from(&node.attr) && now.nlink > 0;
        // After ESTALE, Linux repeats the lookup, which brings new attributes, and then the open.
        // It does so only once.
        node.last_open_was_stale = is_outdated && !node.last_open_was_stale;
        if node.last_open_was_stale { Err(Errno::STALE) } else { Ok(()) }
    }

    /// Fails unless each file that a restored guest knows still has its name, and in a layer is
    /// also unchanged, since the guest may have mounted something there. The snapshot had `count`
    /// nodes.
    pub(super) fn check_unchanged(&self, count: usize) -> io::Result<()> {
        let ids = self.nodes.lock().ids();
        let has_changed = |&id: &u64| {
            if self.nodes.lock().if_name_is_stale(id).is_some() {
                return true;
            }
            let last_sent = self.nodes.lock().get(id).map(|node| node.attr).unwrap_or_default();
            let is_unchanged = |now: HostFile| !self.attr(&now).differs_from(&last_sent);
            self.is_layer() && !self.stat_node(id).is_ok_and(is_unchanged)
        };
        if ids.len() < count || ids.iter().any(has_changed) {
            return Err(io::Error::other("a file that the guest knows has changed on the host"));
        }
        Ok(())
    }
}
