//! The names and attributes of an image's files. Nothing here recurses, since a tree may be very deep.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};
use std::{io, mem};

use crate::error::fail;
use crate::limits::{MAX_FILES, MAX_METADATA_BYTES, MAX_NAME_LEN};

pub type NodeId = usize;
pub type Name = Box<[u8]>;

/// A file, which may have several names.
pub struct Node {
    pub attributes: Attributes,
    pub contents: Contents,
}

#[derive(Clone, Default)]
pub struct Attributes {
    /// Without the file's type.
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    /// Seconds and nanoseconds.
    pub mtime: (u64, u32),
    /// As EROFS stores them.
    pub xattrs: Vec<u8>,
}

pub enum Contents {
    Directory(Directory),
    /// The bytes are in the output, from this block on.
    File {
        block: u32,
        size: u64,
    },
    Symlink(Box<[u8]>),
    /// A device or a FIFO, with its `S_IF` constant.
    Special {
        file_type: u32,
        device: u32,
    },
}

#[derive(Default)]
pub struct Directory {
    pub entries: BTreeMap<Name, NodeId>,
    /// The names that this layer removes from the layers below.
    pub whiteouts: Vec<Name>,
    /// Whether this layer removes all of their names.
    pub is_opaque: bool,
}

/// The nodes of all layers, including those that a later layer has removed.
#[derive(Default)]
pub struct Tree {
    nodes: Vec<Node>,
    names: usize,
    metadata_bytes: usize,
}

impl Index<NodeId> for Tree {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id]
    }
}

impl IndexMut<NodeId> for Tree {
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id]
    }
}

impl Tree {
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// Counts bytes that stay in memory.
    pub fn charge(&mut self, bytes: usize) -> io::Result<()> {
        self.metadata_bytes += bytes;
        if self.metadata_bytes > MAX_METADATA_BYTES {
            let limit = MAX_METADATA_BYTES >> 20;
            fail!("the image's names and attributes take more than the limit of {limit} MiB");
        }
        Ok(())
    }

    /// Checks and counts a name that is about to enter a directory.
    pub fn new_name(&mut self, name: &[u8]) -> io::Result<Name> {
        if name.len() > MAX_NAME_LEN || name.contains(&0) {
            fail!("a name may have up to {MAX_NAME_LEN} bytes, and no NUL");
        }
        self.names += 1;
        if self.names > MAX_FILES {
            fail!("the image has more files than the limit of {MAX_FILES}");
        }
        self.charge(name.len())?;
        Ok(name.into())
    }

    pub fn add(&mut self, attributes: Attributes, contents: Contents) -> NodeId {
        self.nodes.push(Node { attributes, contents });
        self.nodes.len() - 1
    }

    /// A directory that a layer uses without listing it. Engines give it to root, with this mode.
    pub fn add_implied_directory(&mut self) -> NodeId {
        let attributes = Attributes { mode: 0o755, ..Attributes::default() };
        self.add(attributes, Contents::Directory(Directory::default()))
    }

    pub fn directory(&mut self, id: NodeId) -> Option<&mut Directory> {
        match &mut self[id].contents {
            Contents::Directory(directory) => Some(directory),
            _ => None,
        }
    }

    /// Moves into the directory `upper` all that overlayfs would show of `lower` below it.
    pub fn overlay(&mut self, upper: NodeId, lower: NodeId) {
        let mut pairs = vec![(upper, lower)];
        while let Some((upper, lower)) = pairs.pop() {
            let Some(Directory { entries: mut merged, .. }) = self.directory(lower).map(mem::take)
            else {
                continue;
            };
            let Some(directory) = self.directory(upper).filter(|directory| !directory.is_opaque)
            else {
                continue;
            };
            for name in &directory.whiteouts {
                merged.remove(name);
            }
            for (name, id) in mem::take(&mut directory.entries) {
                if let Some(covered) = merged.insert(name, id) {
                    pairs.push((id, covered));
                }
            }
            directory.entries = merged;
        }
    }
}
