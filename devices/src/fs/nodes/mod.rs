//! The files that the guest knows, by node id.
//!
//! A guest remembers far more files than a process may have open. So a node records its file's
//! identity and where it was last seen, and only recent nodes have a file descriptor.

mod changes;
mod identity;
mod opening;
mod saving;
mod search;

use std::borrow::Cow;
use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::hash::BuildHasher;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Weak};

pub(super) use identity::{Backing, Identity};
use opening::Recent;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Statx, StatxFlags};
use rustix::io::{Errno, Result};
pub(super) use saving::SavedNodes;

use super::databases::Role;
use super::files::OpenFile;
use super::protocol::{Attr, ROOT_ID};
use super::versions::{Change, VersionTable};
use super::{Access, Cache, Options, View};

/// The shared directory.
#[derive(Clone)]
pub(super) struct Root {
    pub(super) fd: Arc<OwnedFd>,
    pub(super) stat: Statx,
    backing: Backing,
    /// The directory of this process's file descriptors.
    pub(super) descriptors: Arc<OwnedFd>,
}

impl Root {
    pub(super) fn open(directory: &Path, descriptors: &str) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let open = |path: &Path| fs::open(path, flags, Mode::empty()).map(Arc::new);
        let (fd, descriptors) = (open(directory)?, open(descriptors.as_ref())?);
        Ok(Self { backing: Backing::of(&fd)?, stat: stat(&fd, c"")?, fd, descriptors })
    }
}

/// What becomes of a node when the host moves, replaces or deletes its file.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tracking {
    /// It follows the file. The guest's names are current, so it asks for such a node only if a
    /// process holds it.
    Exact,
    /// A directory is followed. Another file gives ESTALE, and the guest looks its name up again.
    Lazy,
    /// It stands for whichever file has its name. See [`layer`](super::layer).
    ByName,
}

pub(super) struct Node {
    pub(super) identity: Identity,
    /// The host's mount id. A file that two mounts show is two nodes, since the host refuses a
    /// rename or a link from one mount to the other.
    mount: u64,
    pub(super) backing: Backing,
    /// The guest's references: one for each entry that it was sent, less those it has forgotten.
    pub(super) lookups: u64,
    pub(super) parent: u64,
    pub(super) name: CString,
    /// Of `O_PATH`. Alive while [`Recent`] has it.
    fd: Weak<OwnedFd>,
    pub(super) open_files: Vec<Arc<OpenFile>>,
    view: Option<Arc<View>>,
    /// What the guest was last told.
    pub(super) attr: Attr,
    /// Whether the file's ctime was old enough by then that any later change must alter it.
    pub(super) is_attr_settled: bool,
    pub(super) role: Role,
    /// Whether the parent's inotify events for `name` are known to be about this file.
    is_at_name: bool,
    /// Whether pages that the guest has cached may be out of date.
    pub(super) has_stale_pages: bool,
    /// Whether a search has failed to find the file.
    is_lost: bool,
    /// Whether the last `OPEN` of a layer's file was answered with ESTALE.
    pub(super) was_refused: bool,
    /// Whether the node has stood for another file before.
    is_rebound: bool,
}

/// How to get at a file.
pub(super) enum Place<'a> {
    Open(Arc<OwnedFd>),
    /// The entry of a directory.
    Entry(Arc<OwnedFd>, Cow<'a, CStr>),
}

/// A file as the host has it now.
pub(super) struct Found<'a> {
    pub(super) stat: Statx,
    pub(super) place: Place<'a>,
    /// The node of its directory.
    pub(super) parent: u64,
}

/// A mount, a device and an inode number.
type Key = (u64, u64, u64);

pub(super) struct Nodes {
    nodes: HashMap<u64, Box<Node>>,
    by_file: HashMap<Key, u64>,
    /// By the hash of the parent and the name, which spares a second copy of each name.
    by_name: HashMap<u64, u64>,
    last_id: u64,
    recent: Recent,
    pub(super) tracking: Tracking,
    /// Present while the guest checks the version table.
    pub(super) table: Option<Arc<VersionTable>>,
    /// The version as of which inotify's events were last read.
    pub(super) last_events: u64,
}

impl Nodes {
    /// Only the root, which the caller keeps open.
    pub(super) fn new(root: &Root, options: &Options) -> Self {
        let mut node = Node::new(Identity::of(&root.stat), c"");
        node.mount = root.stat.stx_mnt_id;
        node.backing = root.backing;
        node.lookups = 1;
        node.fd = Arc::downgrade(&root.fd);
        if let Access::Partial(view) = &options.access {
            node.view = Some(view.clone());
        }
        Self {
            nodes: [(ROOT_ID, node)].into(),
            by_file: HashMap::new(),
            by_name: HashMap::new(),
            last_id: ROOT_ID,
            recent: Recent::default(),
            tracking: match options.cache {
                Cache::Layer => Tracking::ByName,
                Cache::Never | Cache::Shared => Tracking::Exact,
                Cache::Auto(_) | Cache::Always => Tracking::Lazy,
            },
            table: None,
            last_events: 0,
        }
    }

    pub(super) fn get(&self, id: u64) -> Result<&Node> {
        self.nodes.get(&id).map(Box::as_ref).ok_or(Errno::STALE)
    }

    pub(super) fn get_mut(&mut self, id: u64) -> Result<&mut Node> {
        self.nodes.get_mut(&id).map(Box::as_mut).ok_or(Errno::STALE)
    }

    pub(super) fn kind(&self, id: u64) -> Result<FileType> {
        Ok(self.get(id)?.identity.kind())
    }

    /// Whether a view may hide entries of the directory `id`.
    pub(super) fn is_filtered(&self, id: u64) -> Result<bool> {
        Ok(self.get(id)?.view.is_some())
    }

    /// The view that applies below an entry of `parent`, or ENOENT if the entry is hidden.
    pub(super) fn view(&self, parent: u64, name: &CStr, stat: &Statx) -> Result<Option<Arc<View>>> {
        let view = self.get(parent)?.view.as_ref();
        view.map(|view| view.enter(name, stat.stx_mode.into()).ok_or(Errno::NOENT)).transpose()
    }

    /// Whether a node is the root of another file system than its parent's.
    pub(super) fn is_submount(&self, node: &Node) -> bool {
        node.identity.kind() == FileType::Directory
            && self.get(node.parent).is_ok_and(|up| up.identity.device != node.identity.device)
    }

    /// The file system of an entry of `parent`. `probe` is called only at a mount point.
    fn backing_of(
        &self,
        parent: u64,
        entry: &Statx,
        probe: impl FnOnce() -> Result<Backing>,
    ) -> Result<Backing> {
        let parent = self.get(parent)?;
        if parent.mount == entry.stx_mnt_id { Ok(parent.backing) } else { probe() }
    }

    fn name_hash(&self, parent: u64, name: &CStr) -> u64 {
        self.by_name.hasher().hash_one((parent, name))
    }

    /// The node that was last seen as the entry `name` of `parent`.
    pub(super) fn named(&self, parent: u64, name: &CStr) -> Option<u64> {
        let id = *self.by_name.get(&self.name_hash(parent, name))?;
        self.get(id).is_ok_and(|node| node.parent == parent && *node.name == *name).then_some(id)
    }

    /// The node of `entry`, which is called `name` in `parent`, if the guest knows that file.
    pub(super) fn find(&self, parent: u64, name: &CStr, entry: &Statx) -> Option<u64> {
        if let Some(id) = self.named(parent, name)
            && (self.get(id).ok()?.is_file(entry) || self.may_rebind(id, entry))
        {
            return Some(id);
        }
        let Identity { device, inode, .. } = Identity::of(entry);
        let id = *self.by_file.get(&(entry.stx_mnt_id, device, inode))?;
        let node = self.get(id).ok()?;
        // A copy-up may part hard links, so a change must go through the very name that was used.
        let may_part = node.backing == Backing::Overlay
            && kind(entry) != FileType::Directory
            && entry.stx_nlink > 1;
        let is_same = node.identity.matches(entry, node.backing);
        (is_same && !may_part && self.tracking != Tracking::ByName).then_some(id)
    }

    /// Counts a reference of the guest to a file that is called `name`, and returns its node id.
    pub(super) fn remember(&mut self, found: &Found, name: &CStr) -> Result<u64> {
        let Found { stat, place, parent } = found;
        let view = self.view(*parent, name, stat)?;
        let probe = || match place {
            Place::Open(fd) => Backing::of(fd),
            Place::Entry(directory, name) => Backing::of(open_path(directory, name)?),
        };
        // Nothing in a file system that is refused can be opened, but its mount point shows.
        let backing = self.backing_of(*parent, stat, probe).unwrap_or(Backing::Remote);
        let id = self.find(*parent, name, stat).unwrap_or_else(|| {
            self.last_id += 1;
            self.nodes.insert(self.last_id, Node::new(Identity::of(stat), name));
            self.last_id
        });
        self.bind(id, stat, backing);
        self.name(id, *parent, name);
        let node = self.get_mut(id)?;
        node.lookups += 1;
        node.view = view;
        Ok(id)
    }

    /// Whether the node was last seen in the directory `parent`.
    pub(super) fn is_child(&self, id: u64, parent: u64) -> bool {
        self.get(id).is_ok_and(|node| node.parent == parent)
    }

    /// Adds a second node for the directory behind `fd`, which no later lookup returns. See
    /// [`moved_directories`](super::moved_directories).
    pub(super) fn add_alias(
        &mut self,
        parent: u64,
        name: &CStr,
        stat: &Statx,
        fd: Arc<OwnedFd>,
    ) -> Result<u64> {
        let original = self.get(self.find(parent, name, stat).ok_or(Errno::STALE)?)?;
        let mut alias = Node::new(original.identity, name);
        alias.mount = original.mount;
        alias.backing = original.backing;
        alias.view = self.view(parent, name, stat)?;
        alias.parent = parent;
        alias.lookups = 1;
        self.last_id += 1;
        self.nodes.insert(self.last_id, alias);
        self.keep_nameless(self.last_id, fd);
        Ok(self.last_id)
    }

    /// Makes a node stand for the file that `stat` describes.
    fn bind(&mut self, id: u64, stat: &Statx, backing: Backing) {
        let Ok(node) = self.get_mut(id) else { return };
        let old_key = node.key();
        let is_other_file = !node.identity.matches(stat, backing);
        node.identity = Identity::of(stat);
        node.mount = stat.stx_mnt_id;
        node.backing = backing;
        node.is_lost = false;
        node.is_rebound |= is_other_file;
        let key = node.key();
        if is_other_file || key != old_key {
            self.close(id);
            self.unlist(id, old_key);
        }
        self.by_file.insert(key, id);
    }

    fn unlist(&mut self, id: u64, key: Key) {
        if self.by_file.get(&key) == Some(&id) {
            self.by_file.remove(&key);
        }
    }

    /// Notes that a node is now the entry `name` of `parent`.
    pub(super) fn name(&mut self, id: u64, parent: u64, name: &CStr) {
        if self.named(parent, name) != Some(id) {
            self.unname(id);
            if let Some(displaced) = self.by_name.insert(self.name_hash(parent, name), id) {
                self.leave_name(displaced);
            }
        }
        let Ok(node) = self.get_mut(id) else { return };
        node.parent = parent;
        node.is_at_name = true;
        if *node.name != *name {
            node.name = name.into();
        }
    }

    fn unname(&mut self, id: u64) {
        let Ok(node) = self.get(id) else { return };
        let hash = self.name_hash(node.parent, &node.name);
        if self.by_name.get(&hash) == Some(&id) {
            self.by_name.remove(&hash);
        }
    }

    /// Returns whether that was the guest's last reference.
    pub(super) fn forget(&mut self, id: u64, lookups: u64) -> bool {
        let Some(node) = self.nodes.get_mut(&id).filter(|_| id != ROOT_ID) else { return false };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups > 0 {
            return false;
        }
        let key = node.key();
        self.close(id);
        self.unlist(id, key);
        self.unname(id);
        self.nodes.remove(&id).is_some()
    }

    /// Prepares for the removal of an entry. Give the result to [`unlinked`](Self::unlinked).
    pub(super) fn before_unlink(
        &mut self,
        parent: u64,
        name: &CStr,
        entry: &Statx,
    ) -> Option<Held> {
        let id = self.find(parent, name, entry)?;
        let is_last_name = entry.stx_nlink <= 1 || kind(entry) == FileType::Directory;
        let fd = if self.get(id).ok()?.backing == Backing::Remote && is_last_name {
            // NFS would keep a file that is open under a hidden name, in the way of `rmdir`.
            self.close(id);
            None
        } else {
            self.name(id, parent, name);
            self.fd(id).ok()
        };
        Some(Held { id, fd, is_last_name })
    }

    /// Notes that a file lost a name. A process may still use it, as its working directory or
    /// through `O_PATH`, and neither opens it here.
    pub(super) fn unlinked(&mut self, Held { id, fd, is_last_name }: Held) {
        self.unname(id);
        self.leave_name(id);
        if let Some(fd) = fd {
            self.keep_nameless(id, fd);
        }
        if is_last_name && let Ok(node) = self.get_mut(id) {
            node.is_lost = true;
            let key = node.key();
            self.unlist(id, key);
        }
    }

    /// Notes that the guest has renamed a node.
    pub(super) fn moved(&mut self, id: u64, parent: u64, name: &CStr) {
        self.name(id, parent, name);
        // The new directory may have no watch to report this.
        self.leave_name(id);
        self.announce(parent, Change::Contents);
    }

    pub(super) fn opened(&mut self, file: Arc<OpenFile>) -> Result<()> {
        self.get_mut(file.node).map(|node| node.open_files.push(file))
    }

    /// Returns whether the guest has the node open no longer.
    pub(super) fn closed(&mut self, file: &Arc<OpenFile>) -> bool {
        let Ok(Node { open_files, .. }) = self.get_mut(file.node) else { return true };
        if let Some(index) = open_files.iter().rposition(|open| Arc::ptr_eq(open, file)) {
            open_files.swap_remove(index);
        }
        open_files.is_empty()
    }

    /// Like [`fd`](Self::fd), for a use that is not worth opening the file. The caller must check
    /// that an entry is still the node's file.
    pub(super) fn place(&mut self, id: u64) -> Result<Place<'static>> {
        let node = self.get(id)?;
        if let Some(fd) = node.fd() {
            return Ok(Place::Open(fd));
        }
        let name = node.name.clone();
        match self.fd(node.parent) {
            Ok(directory) => Ok(Place::Entry(directory, name.into())),
            Err(_) => self.fd(id).map(Place::Open),
        }
    }
}

/// A node that is about to lose a name.
pub(super) struct Held {
    id: u64,
    fd: Option<Arc<OwnedFd>>,
    is_last_name: bool,
}

impl Node {
    fn new(identity: Identity, name: &CStr) -> Box<Self> {
        Box::new(Self {
            identity,
            mount: 0,
            backing: Backing::Remote,
            lookups: 0,
            parent: ROOT_ID,
            name: name.into(),
            fd: Weak::new(),
            open_files: Vec::new(),
            view: None,
            attr: Attr { ino: identity.inode, mode: identity.kind.into(), ..Attr::default() },
            role: Role::of(name),
            is_attr_settled: false,
            is_at_name: false,
            has_stale_pages: true,
            is_lost: false,
            was_refused: false,
            is_rebound: false,
        })
    }

    fn key(&self) -> Key {
        (self.mount, self.identity.device, self.identity.inode)
    }

    /// An open file comes first, since `O_PATH` takes slower calls for extended attributes.
    pub(super) fn fd(&self) -> Option<Arc<OwnedFd>> {
        let open = self.open_files.first().map(|file| file.fd.clone());
        match self.identity.kind() {
            // A layer's directory may be replaced while the old one is open.
            FileType::Directory => self.fd.upgrade().or(open.filter(|_| !self.is_rebound)),
            _ => open.or_else(|| self.fd.upgrade()),
        }
    }

    /// Whether `stat` describes the node's file.
    pub(super) fn is_file(&self, stat: &Statx) -> bool {
        // Some copy-ups change even the inode number, and then only an open file can tell.
        let is_copied_up = || {
            let now = self.fd().and_then(|fd| self::stat(fd, c"").ok());
            now.is_some_and(|now| Identity::of(&now) == Identity::of(stat))
        };
        self.identity.matches(stat, self.backing)
            || self.backing == Backing::Overlay && is_copied_up()
    }
}

/// The attributes of the entry `name`, or of `fd` itself if `name` is empty.
pub(super) fn stat(fd: impl AsFd, name: &CStr) -> Result<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW;
    fs::statx(fd, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME | StatxFlags::MNT_ID)
}

pub(super) fn kind(stat: &Statx) -> FileType {
    FileType::from_raw_mode(stat.stx_mode.into())
}

pub(super) fn open_path(directory: impl AsFd, name: &CStr) -> Result<OwnedFd> {
    fs::openat(directory, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}
