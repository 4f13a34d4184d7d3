//! What it takes to be the lower layer of a guest's overlay while the host changes the files.
//!
//! Once a lookup in a lower layer fails or finds another node, overlayfs answers ESTALE for as long
//! as it remembers the name. So here a node stands for whichever file has its name, and a name that
//! has gone keeps its node until the guest forgets it. Overlayfs also never looks again for a name
//! that was missing. The guest's agent ends both, by dropping the names that no process uses.

use std::ffi::CStr;
use std::io;

use rustix::fs::{FileType, Statx};
use rustix::io::{Errno, Result};

use super::names::{entry_out, find};
use super::protocol::EntryOut;
use super::server::Server;
use super::{AgentRequest, Cache};

impl Server {
    pub(super) fn is_layer(&self) -> bool {
        self.options.cache == Cache::Layer
    }

    /// The entry that the guest knows as `name`, if its node can't stand for what is `found` there.
    pub(super) fn outdated_entry(
        &self,
        parent: u64,
        name: &CStr,
        found: Option<&Statx>,
    ) -> Option<EntryOut> {
        if !self.is_layer() {
            return None;
        }
        let mut nodes = self.nodes.lock();
        let id = nodes.named(parent, name)?;
        if found.is_some_and(|found| nodes.find(parent, name, found).is_some()) {
            return None;
        }
        let node = nodes.get_mut(id).ok()?;
        node.lookups += 1;
        let mut attr = node.attr;
        match node.open_files.first() {
            Some(file) => {
                let open = super::nodes::stat(&file.fd, c"");
                attr = open.map_or(attr, |open| self.real_attr(&open));
                attr.nlink = attr.nlink.max(1);
            }
            None => self.agent.send(AgentRequest::DropCaches),
        }
        let validity = self.validity(parent);
        Some(entry_out(id, attr, validity, validity))
    }

    /// Makes sure that an open gets the file that has the node's name now, and that the guest knows
    /// that file's size. A file that is open already stays the old one.
    pub(super) fn before_open_in_layer(&self, id: u64) -> Result<()> {
        let mut nodes = self.nodes.lock();
        let node = nodes.get(id)?;
        if node.identity.kind() != FileType::RegularFile {
            return Ok(());
        }
        let (parent, name) = (node.parent, node.name.clone());
        let now = match node.open_files.first() {
            Some(file) => super::nodes::stat(&file.fd, c"")?,
            None => find(&nodes.fd(parent)?, parent, &name)?.stat,
        };
        if !nodes.get(id)?.is_file(&now) {
            nodes.close(id);
        }
        let node = nodes.get_mut(id)?;
        let (now, told) = (self.real_attr(&now), node.attr);
        // Deleting a file changes its ctime, and leaves its contents alone.
        let is_outdated = now.differs_from(&told) && now.nlink > 0;
        // Linux then looks the name up, which brings the attributes, and tries again, but only once.
        node.was_refused = is_outdated && !node.was_refused;
        if node.was_refused { Err(Errno::STALE) } else { Ok(()) }
    }

    /// Fails unless each file that a restored guest knows is still at its name, and in a layer also
    /// unchanged. The guest may have mounted something there. It had `count` nodes.
    pub(super) fn check_unchanged(&self, count: usize) -> io::Result<()> {
        let ids = self.nodes.lock().ids();
        let has_changed = |&id: &u64| {
            if self.nodes.lock().astray(id).is_some() {
                return true;
            }
            let told = self.nodes.lock().get(id).map(|node| node.attr).unwrap_or_default();
            let is_as_told = |now: super::nodes::Found| !self.attr(&now).differs_from(&told);
            self.is_layer() && !self.look_at(id).is_ok_and(is_as_told)
        };
        if ids.len() < count || ids.iter().any(has_changed) {
            return Err(io::Error::other("a file that the guest knows has changed on the host"));
        }
        Ok(())
    }
}
