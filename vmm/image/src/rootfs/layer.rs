//! Reads one layer into a tree of its own, as an engine unpacks it into an empty directory.

use std::collections::VecDeque;
use std::io::{self, Read};

use super::erofs;
use super::output::Output;
use super::tree::{Attributes, Contents, Directory, NodeId, Tree};
use crate::error::{Context, fail};
use crate::tar::{self, Entry, EntryType};

const WHITEOUT_PREFIX: &[u8] = b".wh.";
const OPAQUE_MARKER: &[u8] = b".wh..wh..opq";
/// As in Linux.
const MAX_SYMLINKS: usize = 40;

struct Layer<'a, 'file> {
    root: NodeId,
    tree: &'a mut Tree,
    output: &'a mut Output<'file>,
}

/// Returns the layer's root, which has the attributes of `lower_root` unless the layer lists it.
pub fn read(
    tar: &mut impl Read,
    lower_root: NodeId,
    tree: &mut Tree,
    output: &mut Output,
) -> io::Result<NodeId> {
    let attributes = tree[lower_root].attributes.clone();
    let root = tree.add(attributes, Contents::Directory(Directory::default()));
    let mut layer = Layer { root, tree, output };
    while let Some(entry) = tar::next_entry(tar)? {
        let mut contents = tar.take(entry.stored.saturating_add(entry.padding()));
        let added = layer.add(&entry, &mut contents);
        added.context(format_args!("\"{}\"", entry.path.escape_ascii()))?;
        io::copy(&mut contents, &mut io::sink())?;
    }
    Ok(root)
}

fn split(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

/// The names in an entry's path, with `..` resolved as text.
fn clean(path: &[u8]) -> io::Result<Vec<&[u8]>> {
    let mut names = Vec::new();
    for name in split(path) {
        if name != b".." {
            names.push(name);
        } else if names.pop().is_none() {
            fail!("the path leads out of the image");
        }
    }
    Ok(names)
}

fn attributes(entry: &Entry) -> io::Result<Attributes> {
    let (Ok(uid), Ok(gid)) = (entry.uid.try_into(), entry.gid.try_into()) else {
        fail!("its owner {}:{} doesn't fit in 32 bits", entry.uid, entry.gid);
    };
    let mode = if entry.kind == EntryType::Symlink { 0o777 } else { entry.mode as u16 & 0o7777 };
    Ok(Attributes { mode, uid, gid, mtime: entry.mtime, xattrs: erofs::xattrs(&entry.xattrs)? })
}

impl Layer<'_, '_> {
    fn directory(&mut self, id: NodeId) -> &mut Directory {
        self.tree.directory(id).expect("paths resolve to directories")
    }

    /// Finds or makes a directory. Symlinks are followed, and never lead above the root.
    fn resolve(&mut self, path: &[&[u8]]) -> io::Result<NodeId> {
        let mut pending = VecDeque::from_iter(path.iter().map(|name| name.to_vec()));
        let mut ancestors = Vec::new();
        let mut current = self.root;
        let mut symlinks = 0;
        while let Some(name) = pending.pop_front() {
            if name == b".." {
                current = ancestors.pop().unwrap_or(self.root);
                continue;
            }
            let next = match self.directory(current).entries.get(&*name) {
                Some(&id) => id,
                None => {
                    let id = self.tree.add_implied_directory();
                    self.link(current, &name, id)?;
                    id
                }
            };
            match &self.tree[next].contents {
                Contents::Directory(_) => ancestors.push(std::mem::replace(&mut current, next)),
                Contents::Symlink(_) if symlinks == MAX_SYMLINKS => {
                    fail!("its symlinks form a loop")
                }
                Contents::Symlink(target) => {
                    symlinks += 1;
                    if target.starts_with(b"/") {
                        ancestors.clear();
                        current = self.root;
                    }
                    for name in split(target).rev() {
                        pending.push_front(name.to_vec());
                    }
                }
                _ => fail!("\"{}\" is not a directory", name.escape_ascii()),
            }
        }
        Ok(current)
    }

    fn link(&mut self, parent: NodeId, name: &[u8], id: NodeId) -> io::Result<()> {
        let name = self.tree.new_name(name)?;
        self.directory(parent).entries.insert(name, id);
        Ok(())
    }

    fn white_out(&mut self, parent: NodeId, name: &[u8]) -> io::Result<()> {
        let name = self.tree.new_name(name)?;
        self.directory(parent).whiteouts.push(name);
        Ok(())
    }

    fn add(&mut self, entry: &Entry, contents: &mut impl Read) -> io::Result<()> {
        let attributes = attributes(entry)?;
        self.tree.charge(attributes.xattrs.len() + entry.link_target.len())?;
        let mut path = clean(&entry.path)?;
        let Some(name) = path.pop() else {
            if entry.kind != EntryType::Directory {
                fail!("the root must be a directory");
            }
            self.tree[self.root].attributes = attributes;
            return Ok(());
        };
        let parent = self.resolve(&path)?;
        if name == OPAQUE_MARKER {
            self.directory(parent).is_opaque = true;
            return Ok(());
        }
        if let Some(removed) = name.strip_prefix(WHITEOUT_PREFIX) {
            return self.white_out(parent, removed);
        }
        let special =
            |file_type| Contents::Special { file_type, device: erofs::device(entry.device) };
        let contents = match entry.kind {
            EntryType::Regular => self.write_file(entry, contents)?,
            EntryType::Directory => {
                if let Some(&id) = self.directory(parent).entries.get(name)
                    && self.tree.directory(id).is_some()
                {
                    self.tree[id].attributes = attributes;
                    return Ok(());
                }
                Contents::Directory(Directory::default())
            }
            EntryType::Link => {
                let target = self.link_target(&entry.link_target)?;
                return self.link(parent, name, target);
            }
            EntryType::Symlink
                if entry.link_target.is_empty() || entry.link_target.contains(&0) =>
            {
                fail!("the symlink's target is empty, or has a NUL")
            }
            EntryType::Symlink => Contents::Symlink(entry.link_target.as_slice().into()),
            // This device is overlayfs's own whiteout.
            EntryType::Char if entry.device == (0, 0) => return self.white_out(parent, name),
            EntryType::Char => special(libc::S_IFCHR),
            EntryType::Block => special(libc::S_IFBLK),
            EntryType::Fifo => Contents::Special { file_type: libc::S_IFIFO, device: 0 },
            other => fail!("its type, {other:?}, is none that a layer may have"),
        };
        let id = self.tree.add(attributes, contents);
        self.link(parent, name, id)
    }

    fn link_target(&mut self, path: &[u8]) -> io::Result<NodeId> {
        if let Some((name, parent)) = clean(path)?.split_last() {
            let parent = self.resolve(parent)?;
            if let Some(&id) = self.directory(parent).entries.get(*name)
                && self.tree.directory(id).is_none()
            {
                return Ok(id);
            }
        }
        fail!("it is a hard link to \"{}\", which is no file of this layer", path.escape_ascii());
    }

    fn write_file(&mut self, entry: &Entry, contents: &mut impl Read) -> io::Result<Contents> {
        let block = self.output.begin(entry.size)?;
        let start = self.output.position();
        let mut written = 0;
        for piece in &entry.pieces {
            if piece.offset < written || piece.offset.saturating_add(piece.length) > entry.size {
                fail!("its sparse map is out of order");
            }
            self.output.skip_to(start + piece.offset)?;
            self.output.copy(contents, piece.length)?;
            written = piece.offset + piece.length;
        }
        self.output.skip_to(start + entry.size)?;
        Ok(Contents::File { block, size: entry.size })
    }
}
