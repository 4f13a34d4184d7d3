//! The table of nodes in a snapshot.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use super::{Identity, Node, Nodes, ROOT_ID, SLOTS, stat};
use crate::fs::dispatch::is_entry_name;
use crate::state::malformed;

#[derive(Deserialize, Serialize)]
pub(in crate::fs) struct SavedNodes {
    root: Identity,
    serial: u64,
    /// Each comes after its parent.
    nodes: Vec<SavedNode>,
}

/// The id, the parent, the name, the lookups and the identity. There may be millions.
#[derive(Deserialize, Serialize)]
struct SavedNode(u64, u64, CString, u64, (u64, u64, i64, u32, u16));

impl Nodes {
    /// Leaves out the nodes that no path leads to.
    pub(in crate::fs) fn save(&self) -> SavedNodes {
        let mut children = HashMap::<_, Vec<_>>::new();
        for &id in self.ids.values() {
            children.entry(self.nodes[&id].parent).or_default().push(id);
        }
        let (mut nodes, mut waiting) = (Vec::new(), vec![ROOT_ID]);
        while let Some(parent) = waiting.pop() {
            for id in children.remove(&parent).into_iter().flatten() {
                let Node { name, lookups, identity, .. } = &self.nodes[&id];
                let Identity { device, inode, born, kind } = *identity;
                let identity = (device, inode, born.0, born.1, kind);
                nodes.push(SavedNode(id, parent, name.clone(), *lookups, identity));
                waiting.push(id);
            }
        }
        SavedNodes { root: self.root, serial: self.serial, nodes }
    }

    pub(in crate::fs) fn name(&self, id: u64) -> Option<&CStr> {
        Some(&self.get(id).ok()?.name)
    }

    /// The name and the lookups of a node, if that name doesn't lead to its file any more.
    pub(in crate::fs) fn astray(&mut self, id: u64) -> Option<(CString, u64)> {
        let node = self.get(id).ok().filter(|_| id != ROOT_ID)?;
        let (parent, identity) = (node.parent, node.identity);
        let (name, lookups) = (node.name.clone(), node.lookups);
        let found = self.fd(parent).and_then(|parent| stat(parent, &name));
        (!found.is_ok_and(|it| Identity::of(&it) == identity)).then_some((name, lookups))
    }

    /// Fills a new table. Returns whether the root is the very directory that was saved.
    pub(in crate::fs) fn load(&mut self, saved: SavedNodes) -> io::Result<bool> {
        if saved.serial > u64::MAX / SLOTS / 2 {
            return Err(malformed("there are no node ids left"));
        }
        self.serial = saved.serial;
        let is_same_directory = saved.root == self.root;
        for node in saved.nodes {
            if !is_entry_name(&node.2) || self.nodes.contains_key(&node.0) {
                return Err(malformed("a node has an impossible name or id"));
            }
            // The guest gets ESTALE for one that is left out, and looks its path up afresh.
            if let Err(error @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) =
                self.load_node(node, is_same_directory)
            {
                return Err(error.into());
            }
        }
        Ok(is_same_directory)
    }

    fn load_node(&mut self, saved: SavedNode, is_same_directory: bool) -> Result<()> {
        let SavedNode(id, parent, name, lookups, (device, inode, seconds, nanos, kind)) = saved;
        let (identity, mode) = match is_same_directory {
            // The view has passed this very file before.
            true => (Identity { device, inode, born: (seconds, nanos), kind }, kind | 0o555),
            false => stat(self.fd(parent)?, &name).map(|it| (Identity::of(&it), it.stx_mode))?,
        };
        if identity.kind != kind {
            return Err(Errno::STALE);
        }
        let view = self.get(parent)?.view.as_ref();
        let view = view.map(|it| it.enter(&name, mode.into()).ok_or(Errno::NOENT)).transpose()?;
        self.nodes.insert(id, Node { lookups, parent, name, view, ..Node::new(identity) });
        self.ids.insert(identity, id);
        Ok(())
    }

    /// Makes a node stand for a file without a name, while that is open.
    pub(in crate::fs) fn adopt(&mut self, id: u64, lookups: u64, fd: &Arc<OwnedFd>) -> Result<()> {
        let identity = Identity::of(&stat(fd, c"")?);
        // One that the host has deleted is in the table, under its old name.
        self.forget(id, u64::MAX);
        let node = Node { lookups, fd: Arc::downgrade(fd), ..Node::new(identity) };
        self.nodes.entry(id).or_insert(node);
        Ok(())
    }
}
