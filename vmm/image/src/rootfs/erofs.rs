//! EROFS's format on disk, as in Linux's `fs/erofs/erofs_fs.h`, with no optional feature.
//!
//! Each regular file has whole blocks of its own, so that DAX can map it. A directory or a symlink
//! follows its inode if both fit in one block.

use std::collections::BTreeMap;
use std::io;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromZeros, Immutable, IntoBytes};

use super::output::{BLOCK, Output};
use super::tree::{Contents, Directory, Node, NodeId, Tree};
use crate::error::fail;

const SUPERBLOCK_OFFSET: usize = 1024;
const MAGIC: u32 = 0xe0f5_e1e2;
/// An inode's number, or nid, is its offset in these units.
const SLOT: u64 = 32;
const EXTENDED_INODE: u16 = 1;
const LAYOUT_INLINE: u16 = 2 << 1;

const XATTR_HEADER_LEN: usize = 12;
/// The beginnings of names, by the index that EROFS stores in their place.
const XATTR_PREFIXES: [(u8, &str); 5] = [
    (1, "user."),
    (2, "system.posix_acl_access"),
    (3, "system.posix_acl_default"),
    (4, "trusted."),
    (6, "security."),
];
/// The guest's overlayfs would obey the first, and the second has a meaning only on the image's builder.
const DROPPED_XATTRS: [&str; 2] = ["trusted.overlay.", "security.selinux"];

#[derive(FromZeros, Immutable, IntoBytes)]
#[repr(C)]
struct Superblock {
    magic: U32,
    checksum: U32,
    compatible_features: U32,
    block_bits: u8,
    extension_slots: u8,
    root_nid: U16,
    inodes: U64,
    build_time: [u8; 12],
    blocks: U32,
    inode_block: U32,
}

#[derive(FromZeros, Immutable, IntoBytes)]
#[repr(C)]
struct Inode {
    format: U16,
    xattr_count: U16,
    mode: U16,
    reserved: U16,
    size: U64,
    block_or_device: U32,
    number: U32,
    uid: U32,
    gid: U32,
    mtime: U64,
    mtime_nanoseconds: U32,
    links: U32,
    reserved_too: [u8; 16],
}

#[derive(Immutable, IntoBytes)]
#[repr(C)]
struct Dirent {
    nid: U64,
    name_offset: U16,
    file_type: u8,
    reserved: u8,
}

/// Linux's `new_encode_dev`.
pub fn device((major, minor): (u32, u32)) -> u32 {
    minor & 0xff | (major & 0xfff) << 8 | (minor & !0xff) << 12
}

/// The bytes that follow an inode with these extended attributes.
pub fn xattrs(pairs: &[(Vec<u8>, Vec<u8>)]) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for (name, value) in BTreeMap::from_iter(pairs.iter().map(|(name, value)| (name, value))) {
        let is_dropped = DROPPED_XATTRS.iter().any(|prefix| name.starts_with(prefix.as_bytes()));
        let split =
            |&(index, prefix): &(u8, &str)| Some((index, name.strip_prefix(prefix.as_bytes())?));
        // Other prefixes, such as `com.apple.`, don't exist on Linux.
        let Some((index, suffix)) = XATTR_PREFIXES.iter().find_map(split).filter(|_| !is_dropped)
        else {
            continue;
        };
        let (Ok(_), Ok(value_len)) = (u8::try_from(name.len()), u16::try_from(value.len())) else {
            fail!("its attribute \"{}\" is too large", name.escape_ascii());
        };
        bytes.resize(bytes.len().max(XATTR_HEADER_LEN), 0);
        bytes.extend([suffix.len() as u8, index]);
        bytes.extend([&value_len.to_le_bytes(), suffix, value].concat());
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    if xattr_count(&bytes) > u16::MAX.into() {
        fail!("its attributes take more than 256 KiB");
    }
    Ok(bytes)
}

fn xattr_count(xattrs: &[u8]) -> usize {
    xattrs.len().checked_sub(XATTR_HEADER_LEN).map_or(0, |len| len / 4 + 1)
}

/// The node's `S_IF` constant, and its type in a directory entry.
fn file_type(node: &Node) -> (u32, u8) {
    match node.contents {
        Contents::File { .. } => (libc::S_IFREG, 1),
        Contents::Directory(_) => (libc::S_IFDIR, 2),
        Contents::Special { file_type: libc::S_IFCHR, .. } => (libc::S_IFCHR, 3),
        Contents::Special { file_type: libc::S_IFBLK, .. } => (libc::S_IFBLK, 4),
        Contents::Special { .. } => (libc::S_IFIFO, 5),
        Contents::Symlink(_) => (libc::S_IFLNK, 7),
    }
}

/// Where a node goes. One without links has been removed by a later layer.
#[derive(Clone, Default)]
struct Place {
    links: u32,
    parent: NodeId,
    nid: u64,
    /// The first block of a body that is too large to follow its inode.
    block: Option<u32>,
}

struct Layout<'a> {
    tree: &'a Tree,
    /// The nodes that can be reached, with siblings side by side.
    order: Vec<NodeId>,
    places: Vec<Place>,
}

impl<'a> Layout<'a> {
    fn new(tree: &'a Tree, root: NodeId) -> Self {
        let mut places = vec![Place::default(); tree.nodes().len()];
        places[root] = Place { links: 1, parent: root, ..Place::default() };
        let mut order = vec![root];
        let mut visited = 0;
        while let Some(&id) = order.get(visited) {
            visited += 1;
            let Contents::Directory(directory) = &tree[id].contents else { continue };
            // Its own `.`, and below, the `..` of each subdirectory.
            places[id].links += 1;
            for &child in directory.entries.values() {
                if places[child].links == 0 {
                    order.push(child);
                }
                places[child].links += 1;
                places[child].parent = id;
                places[id].links +=
                    u32::from(matches!(tree[child].contents, Contents::Directory(_)));
            }
        }
        Self { tree, order, places }
    }

    /// A directory's entries or a symlink's target. Its length doesn't depend on the nids.
    fn body(&self, id: NodeId) -> Vec<u8> {
        match &self.tree[id].contents {
            Contents::Directory(directory) => self.directory_body(id, directory),
            Contents::Symlink(target) => target.to_vec(),
            _ => Vec::new(),
        }
    }

    /// Each block has some entries, and then their names. Linux bisects them, so all are sorted.
    fn directory_body(&self, id: NodeId, directory: &Directory) -> Vec<u8> {
        let mut entries = vec![(&b"."[..], id), (b"..", self.places[id].parent)];
        entries.extend(directory.entries.iter().map(|(name, &child)| (&**name, child)));
        entries.sort();
        let mut body = Vec::new();
        let mut rest = &entries[..];
        while !rest.is_empty() {
            let mut len = 0;
            let fits = |(name, _): &&(&[u8], NodeId)| {
                len += size_of::<Dirent>() + name.len();
                len <= BLOCK as usize
            };
            let in_block;
            (in_block, rest) = rest.split_at(rest.iter().take_while(fits).count());
            body.resize(body.len().next_multiple_of(BLOCK as usize), 0);
            let mut name_offset = in_block.len() * size_of::<Dirent>();
            for &(name, child) in in_block {
                let dirent = Dirent {
                    nid: self.places[child].nid.into(),
                    name_offset: (name_offset as u16).into(),
                    file_type: file_type(&self.tree[child]).1,
                    reserved: 0,
                };
                body.extend(dirent.as_bytes());
                name_offset += name.len();
            }
            body.extend(in_block.iter().flat_map(|(name, _)| *name));
        }
        body
    }

    /// Gives each node its nid. Returns the size of all inodes, and the nodes whose bodies need blocks.
    fn number_inodes(&mut self) -> (u64, Vec<NodeId>) {
        // Some programs skip a directory entry whose inode number is 0.
        let mut offset = SLOT;
        let mut large = Vec::new();
        for &id in &self.order {
            let mut len = (size_of::<Inode>() + self.tree[id].attributes.xattrs.len()) as u64;
            let body_len = self.body(id).len() as u64;
            if len + body_len <= BLOCK {
                len += body_len;
            } else if body_len > 0 {
                large.push(id);
            }
            if offset % BLOCK + len > BLOCK {
                offset = offset.next_multiple_of(BLOCK);
            }
            self.places[id].nid = offset / SLOT;
            offset = (offset + len).next_multiple_of(SLOT);
        }
        (offset, large)
    }

    /// The inode, with its attributes and any body that follows it.
    fn inode(&self, id: NodeId) -> Vec<u8> {
        let node = &self.tree[id];
        let Node { attributes, contents } = node;
        let place = &self.places[id];
        let body = self.body(id);
        let is_inline = !body.is_empty() && place.block.is_none();
        let (size, block_or_device) = match *contents {
            Contents::File { block, size } => (size, block),
            Contents::Special { device, .. } => (0, device),
            _ => (body.len() as u64, place.block.unwrap_or(0)),
        };
        let inode = Inode {
            format: (EXTENDED_INODE | if is_inline { LAYOUT_INLINE } else { 0 }).into(),
            xattr_count: (xattr_count(&attributes.xattrs) as u16).into(),
            mode: (file_type(node).0 as u16 | attributes.mode).into(),
            size: size.into(),
            block_or_device: block_or_device.into(),
            number: (id as u32).into(),
            uid: attributes.uid.into(),
            gid: attributes.gid.into(),
            mtime: attributes.mtime.0.into(),
            mtime_nanoseconds: attributes.mtime.1.into(),
            links: place.links.into(),
            ..Inode::new_zeroed()
        };
        [inode.as_bytes(), &attributes.xattrs, if is_inline { &body } else { &[] }].concat()
    }
}

/// Completes the file system, whose regular files are in the `output` already.
pub fn write(tree: &Tree, root: NodeId, mut output: Output) -> io::Result<()> {
    let mut layout = Layout::new(tree, root);
    let (inodes_len, large) = layout.number_inodes();
    for id in large {
        let body = layout.body(id);
        layout.places[id].block = Some(output.begin(body.len() as u64)?);
        output.write(&body)?;
    }
    let inode_block = output.begin(inodes_len)?;
    let start = output.position();
    for &id in &layout.order {
        output.skip_to(start + layout.places[id].nid * SLOT)?;
        output.write(&layout.inode(id))?;
    }

    let superblock = Superblock {
        magic: MAGIC.into(),
        block_bits: BLOCK.ilog2() as u8,
        root_nid: (layout.places[root].nid as u16).into(),
        inodes: (layout.order.len() as u64).into(),
        blocks: (output.position().div_ceil(BLOCK) as u32).into(),
        inode_block: inode_block.into(),
        ..Superblock::new_zeroed()
    };
    let removed = tree.nodes().iter().zip(&layout.places).filter(|(_, place)| place.links == 0);
    let unused = removed.filter_map(|(node, _)| match node.contents {
        Contents::File { block, size: size @ 1.. } => {
            let start = u64::from(block) * BLOCK;
            Some(start..start + size.next_multiple_of(BLOCK))
        }
        _ => None,
    });
    output.finish(&[&[0; SUPERBLOCK_OFFSET], superblock.as_bytes()].concat(), unused)
}
