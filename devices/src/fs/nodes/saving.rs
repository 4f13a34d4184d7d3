//! The table of nodes in a snapshot.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ringlet_state::malformed;
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, IntoBytes};

use super::{Backing, Identity, Node, Nodes, ROOT_ID, Tracking, stat};
use crate::fs::dispatch::is_entry_name;
use crate::fs::protocol::Attr;
use crate::fs::versions::SLOTS;

#[derive(Deserialize, Serialize)]
pub(in crate::fs) struct SavedNodes {
    root: Identity,
    /// Without `last_id`, no id is higher than this many times 65,536, plus 65,535.
    serial: u64,
    #[serde(default)]
    last_id: Option<u64>,
    /// Each comes after its parent.
    nodes: Vec<SavedNode>,
    /// For a layer, a `fuse_attr` for the root and then for each of `nodes`.
    #[serde(default, with = "serde_bytes")]
    attributes: Vec<u8>,
}

/// The id, the parent, the name, the lookups and the identity. There may be millions.
#[derive(Deserialize, Serialize)]
struct SavedNode(u64, u64, CString, u64, (u64, u64, i64, u32, u16));

impl Nodes {
    /// Leaves out the nodes that no path leads to.
    pub(in crate::fs) fn save(&self) -> SavedNodes {
        let mut children = HashMap::<_, Vec<_>>::new();
        for (&id, node) in &self.nodes {
            if !node.is_lost && !node.name.is_empty() {
                children.entry(node.parent).or_default().push(id);
            }
        }
        let mut nodes = Vec::new();
        let mut waiting = vec![ROOT_ID];
        while let Some(parent) = waiting.pop() {
            for id in children.remove(&parent).into_iter().flatten() {
                let Node { name, lookups, identity, .. } = &*self.nodes[&id];
                let Identity { device, inode, born, kind } = *identity;
                let identity = (device, inode, born.0, born.1, kind);
                nodes.push(SavedNode(id, parent, name.clone(), *lookups, identity));
                waiting.push(id);
            }
        }
        let mut attributes = Vec::new();
        if self.tracking == Tracking::ByName {
            for id in [ROOT_ID].into_iter().chain(nodes.iter().map(|node| node.0)) {
                attributes.extend(self.nodes[&id].attr.as_bytes());
            }
        }
        let (root, last_id) = (self.nodes[&ROOT_ID].identity, self.last_id);
        SavedNodes { root, serial: last_id / SLOTS, last_id: Some(last_id), nodes, attributes }
    }

    pub(in crate::fs) fn last_id(&self) -> u64 {
        self.last_id
    }

    /// The name and the lookups of a node, if that name doesn't lead to its file any more.
    pub(in crate::fs) fn astray(&mut self, id: u64) -> Option<(CString, u64)> {
        let parent = self.get(id).ok().filter(|_| id != ROOT_ID)?.parent;
        let directory = self.fd(parent);
        let node = self.get(id).ok()?;
        let found = directory.and_then(|directory| stat(directory, &node.name));
        (!found.is_ok_and(|found| node.is_file(&found))).then(|| (node.name.clone(), node.lookups))
    }

    /// Fills a new table.
    pub(in crate::fs) fn load(&mut self, saved: SavedNodes) -> io::Result<()> {
        let bound = saved.serial.saturating_mul(SLOTS).saturating_add(SLOTS - 1);
        self.last_id = saved.last_id.unwrap_or(bound).max(ROOT_ID);
        if self.last_id > u64::MAX / 2 {
            return Err(malformed("there are no node ids left"));
        }
        let mut attributes = saved.attributes.chunks(size_of::<Attr>()).map(Attr::read_from_bytes);
        let root = self.get_mut(ROOT_ID)?;
        root.attr = attributes.next().and_then(std::result::Result::ok).unwrap_or(root.attr);
        let is_same_directory = saved.root == root.identity;
        for node in saved.nodes {
            let id = node.0;
            if !is_entry_name(&node.2) || self.nodes.contains_key(&id) || id > self.last_id {
                return Err(malformed("a node has an impossible name or id"));
            }
            // The guest gets ESTALE for one that is left out, and looks its path up afresh.
            if let Err(error @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) =
                self.load_node(node, is_same_directory)
            {
                return Err(error.into());
            }
            if let (Some(Ok(attr)), Ok(node)) = (attributes.next(), self.get_mut(id)) {
                node.attr = attr;
                node.has_stale_pages = false;
            }
        }
        Ok(())
    }

    fn load_node(&mut self, saved: SavedNode, is_same_directory: bool) -> Result<()> {
        let SavedNode(id, parent, name, lookups, (device, inode, seconds, nanos, kind)) = saved;
        // The view has passed this very file before.
        let mut identity = Identity { device, inode, born: (seconds, nanos), kind };
        let mut mode = kind | 0o555;
        if !is_same_directory {
            let found = stat(self.fd(parent)?, &name)?;
            (identity, mode) = (Identity::of(&found), found.stx_mode);
        }
        if identity.kind != kind {
            return Err(Errno::STALE);
        }
        let (above, mut node) = (self.get(parent)?, Node::new(identity, &name));
        if let Some(view) = &above.view {
            node.view = Some(view.enter(&name, mode.into()).ok_or(Errno::NOENT)?);
        }
        // Mount ids don't outlast a host's boot. The first lookup corrects this guess.
        if above.identity.device == identity.device || above.backing == Backing::Overlay {
            (node.mount, node.backing) = (above.mount, above.backing);
        }
        node.lookups = lookups;
        self.by_file.entry(node.key()).or_insert(id);
        self.nodes.insert(id, node);
        self.name(id, parent, &name);
        self.leave_name(id);
        Ok(())
    }

    /// The ids of all nodes.
    pub(in crate::fs) fn ids(&self) -> Vec<u64> {
        self.nodes.keys().copied().collect()
    }

    /// Makes a node stand for a file without a name, while that is open.
    pub(in crate::fs) fn adopt(&mut self, id: u64, lookups: u64, fd: &Arc<OwnedFd>) -> Result<()> {
        // One that the host has deleted is in the table, under its old name. It keeps that in a
        // layer, where a lookup must never fail for a name that the guest knows.
        let (parent, name) = match self.get(id) {
            Ok(node) if self.tracking == Tracking::ByName => (node.parent, node.name.clone()),
            _ => (ROOT_ID, CString::default()),
        };
        self.forget(id, u64::MAX);
        let mut node = Node::new(Identity::of(&stat(fd, c"")?), &name);
        node.lookups = lookups;
        node.fd = Arc::downgrade(fd);
        self.nodes.entry(id).or_insert(node);
        if !name.is_empty() {
            self.name(id, parent, &name);
        }
        Ok(())
    }

    /// A node's name, for a message.
    pub(in crate::fs) fn name_of(&self, id: u64) -> &CStr {
        self.get(id).map_or(c"", |node| &node.name)
    }
}

impl SavedNodes {
    /// How many nodes there are, with the root.
    pub(in crate::fs) fn count(&self) -> usize {
        self.nodes.len() + 1
    }
}
