//! Saves and restores the table of nodes.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ringlet_state::fs::{self as state, NodeTable};
use ringlet_state::malformed;
use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, IntoBytes};

use super::{FileId, Node, Nodes, Tracking, stat};
use crate::fs::dispatch::is_entry_name;
use crate::fs::protocol::{Attr, ROOT_ID};
use crate::fs::versions::TABLE_SLOTS;

impl Nodes {
    /// Saves the table, except for nodes that no path leads to.
    pub(in crate::fs) fn save(&self) -> NodeTable {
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
                let Node { name, lookups, file_id, .. } = &*self.nodes[&id];
                let FileId { device, inode, birth_time, kind } = *file_id;
                let file_id = (device, inode, birth_time.0, birth_time.1, kind);
                nodes.push(state::Node(id, parent, name.clone(), *lookups, file_id));
                waiting.push(id);
            }
        }
        let mut attributes = Vec::new();
        if self.tracking == Tracking::ByName {
            for id in [ROOT_ID].into_iter().chain(nodes.iter().map(|node| node.0)) {
                attributes.extend(self.nodes[&id].attr.as_bytes());
            }
        }
        NodeTable {
            root: self.nodes[&ROOT_ID].file_id.into(),
            last_id_bound: self.last_id / TABLE_SLOTS,
            last_id: Some(self.last_id),
            nodes,
            attributes,
        }
    }

    pub(in crate::fs) fn last_id(&self) -> u64 {
        self.last_id
    }

    /// The name and the lookup count of a node, if that name no longer leads to the node's file.
    pub(in crate::fs) fn if_name_is_stale(&mut self, id: u64) -> Option<(CString, u64)> {
        if id == ROOT_ID {
            return None;
        }
        let parent = self.get(id).ok()?.parent;
        let directory = self.fd(parent);
        let node = self.get(id).ok()?;
        let current = directory.and_then(|directory| stat(directory, &node.name));
        if current.is_ok_and(|current| node.is_file(&current)) {
            return None;
        }
        Some((node.name.clone(), node.lookups))
    }

    /// Restores into a new table.
    pub(in crate::fs) fn load(&mut self, saved: NodeTable) -> io::Result<()> {
        let bound = saved.last_id_bound.saturating_mul(TABLE_SLOTS).saturating_add(TABLE_SLOTS - 1);
        self.last_id = saved.last_id.unwrap_or(bound).max(ROOT_ID);
        if self.last_id > u64::MAX / 2 {
            return Err(malformed("there are no node ids left"));
        }
        let mut attributes = saved.attributes.chunks(size_of::<Attr>()).map(Attr::read_from_bytes);
        let root = self.get_mut(ROOT_ID)?;
        root.attr = attributes.next().and_then(std::result::Result::ok).unwrap_or(root.attr);
        let is_same_directory = FileId::from(saved.root) == root.file_id;
        for node in saved.nodes {
            let state::Node(id, _, ref name, ..) = node;
            if !is_entry_name(name) || self.nodes.contains_key(&id) || id > self.last_id {
                return Err(malformed("a node has an impossible name or id"));
            }
            // For a node that can't be restored, the guest gets ESTALE and repeats the lookup.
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

    fn load_node(&mut self, saved: state::Node, is_same_directory: bool) -> Result<()> {
        let state::Node(id, parent, name, lookups, (device, inode, seconds, nanos, kind)) = saved;
        // In the same directory, the view has already admitted this file, so assume a mode that
        // passes.
        let mut file_id = FileId { device, inode, birth_time: (seconds, nanos), kind };
        let mut mode = kind | 0o555;
        if !is_same_directory {
            let current = stat(self.fd(parent)?, &name)?;
            file_id = FileId::of(&current);
            mode = current.stx_mode;
        }
        if file_id.kind != kind {
            return Err(Errno::STALE);
        }
        let parent_node = self.get(parent)?;
        let mut node = Node::new(file_id, &name);
        if let Some(view) = &parent_node.view {
            node.view = Some(view.enter(&name, mode.into()).ok_or(Errno::NOENT)?);
        }
        // Mount ids change when the host reboots, so guess the parent's. The first lookup corrects
        // that.
        if parent_node.file_id.device == file_id.device || parent_node.fs_kind.is_overlay() {
            node.mount = parent_node.mount;
            node.fs_kind = parent_node.fs_kind;
        }
        node.lookups = lookups;
        self.by_file.entry(node.key()).or_insert(id);
        self.nodes.insert(id, node);
        self.set_name(id, parent, &name);
        self.mark_name_unverified(id);
        Ok(())
    }

    /// The ids of all nodes.
    pub(in crate::fs) fn ids(&self) -> Vec<u64> {
        self.nodes.keys().copied().collect()
    }

    /// Makes a node stand for a file that has no name, for as long as `fd` is open.
    pub(in crate::fs) fn insert_unlinked(
        &mut self,
        id: u64,
        lookups: u64,
        fd: &Arc<OwnedFd>,
    ) -> Result<()> {
        // A file that the host has deleted is still in the table under its old name. In a layer the
        // node keeps that name, since a lookup must never fail for a name that the guest knows.
        let (parent, name) = match self.get(id) {
            Ok(node) if self.tracking == Tracking::ByName => (node.parent, node.name.clone()),
            _ => (ROOT_ID, CString::default()),
        };
        self.forget(id, u64::MAX);
        let mut node = Node::new(FileId::of(&stat(fd, c"")?), &name);
        node.lookups = lookups;
        node.fd = Arc::downgrade(fd);
        self.nodes.entry(id).or_insert(node);
        if !name.is_empty() {
            self.set_name(id, parent, &name);
        }
        Ok(())
    }

    /// A node's name, for a message.
    pub(in crate::fs) fn name_of(&self, id: u64) -> &CStr {
        self.get(id).map_or(c"", |node| &node.name)
    }
}
