//! The files that the guest knows, by node id.
//!
//! A guest caches far more inodes than a process may have files open. So a node records its file's
//! identity and its last known parent and name, and only recently used nodes have a file
//! descriptor.

mod changes;
mod file_id;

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

pub(super) use file_id::{FileId, FsKind};
use opening::FdCache;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Statx, StatxFlags};
use rustix::io::{Errno, Result};

use super::databases::DatabaseFile;
use super::files::OpenFile;
use super::options::{Access, Cache, Options};
use super::protocol::{Attr, ROOT_ID};
use super::versions::{Change, VersionTable};
use super::view::View;

/// The shared directory.
#[derive(Clone)]
pub(super) struct Root {
    pub(super) fd: Arc<OwnedFd>,
    pub(super) stat: Statx,
    fs_kind: FsKind,
    /// This process's `/proc/self/fd`.
    pub(super) fd_directory: Arc<OwnedFd>,
}

impl Root {
    pub(super) fn open(directory: &Path, fd_directory: &str) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let open = |path: &Path| fs::open(path, flags, Mode::empty()).map(Arc::new);
        let fd = open(directory)?;
        let fd_directory = open(fd_directory.as_ref())?;
        Ok(Self { fs_kind: FsKind::of(&fd)?, stat: stat(&fd, c"")?, fd, fd_directory })
    }
}

/// What becomes of a node when the host moves, replaces or deletes its file.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tracking {
    /// The node follows the file. The guest's dentries are always current, so the guest uses a
    /// deleted or replaced node only while a process holds it.
    Exact,
    /// The node follows a directory. For another file it gives ESTALE, and the guest repeats the
    /// lookup.
    Lazy,
    /// The node stands for whichever file has its name. See [`layer`](super::layer).
    ByName,
}

pub(super) struct Node {
    pub(super) file_id: FileId,
    /// The host's mount id. A file that two mounts show is two nodes, since the host refuses a
    /// rename or a link from one mount to the other.
    mount: u64,
    pub(super) fs_kind: FsKind,
    /// The lookup count: one for each entry that the guest was sent, minus those that it has
    /// forgotten.
    pub(super) lookups: u64,
    pub(super) parent: u64,
    pub(super) name: CString,
    /// An `O_PATH` file descriptor, which is open while [`FdCache`] holds it.
    fd: Weak<OwnedFd>,
    pub(super) open_files: Vec<Arc<OpenFile>>,
    view: Option<Arc<View>>,
    /// The attributes that the guest was last sent.
    pub(super) attr: Attr,
    /// Whether the ctime in `attr` was old enough that any later change to the file must alter it.
    pub(super) is_attr_settled: bool,
    pub(super) database_file: DatabaseFile,
    /// Whether the parent's inotify events for `name` are known to be about this file.
    is_name_verified: bool,
    /// Whether pages that the guest has cached may be out of date.
    pub(super) has_stale_pages: bool,
    /// Whether a search has failed to find the file.
    is_lost: bool,
    /// Whether the last `OPEN` of a layer's file was answered with ESTALE.
    pub(super) last_open_was_stale: bool,
    /// Whether the node has stood for another file before.
    is_rebound: bool,
}

/// How to reach a file.
pub(super) enum Location<'a> {
    Open(Arc<OwnedFd>),
    /// The entry of a directory.
    Entry(Arc<OwnedFd>, Cow<'a, CStr>),
}

/// A file as the host has it now.
pub(super) struct HostFile<'a> {
    pub(super) stat: Statx,
    pub(super) location: Location<'a>,
    /// The node id of the file's directory.
    pub(super) parent: u64,
}

impl HostFile<'static> {
    /// Examines the open file `fd`, which is in the directory `parent`.
    pub(super) fn of_open(fd: &Arc<OwnedFd>, parent: u64) -> Result<Self> {
        Ok(Self { stat: stat(fd, c"")?, location: Location::Open(fd.clone()), parent })
    }
}

/// A mount id, a device number and an inode number.
type Key = (u64, u64, u64);

pub(super) struct Nodes {
    nodes: HashMap<u64, Box<Node>>,
    by_file: HashMap<Key, u64>,
    /// Keyed by the hash of the parent and the name, which saves a second copy of each name.
    by_name: HashMap<u64, u64>,
    last_id: u64,
    fd_cache: FdCache,
    pub(super) tracking: Tracking,
    /// Present while the guest uses the version table.
    pub(super) table: Option<Arc<VersionTable>>,
    /// The version at which inotify's events were last read.
    pub(super) last_events_version: u64,
}

impl Nodes {
    /// A table with only the root node, whose file descriptor the caller keeps open.
    pub(super) fn new(root: &Root, options: &Options) -> Self {
        let mut node = Node::new(FileId::of(&root.stat), c"");
        node.mount = root.stat.stx_mnt_id;
        node.fs_kind = root.fs_kind;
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
            fd_cache: FdCache::default(),
            tracking: match options.cache {
                Cache::Layer => Tracking::ByName,
                Cache::Never | Cache::Shared => Tracking::Exact,
                Cache::Auto(_) | Cache::Always => Tracking::Lazy,
            },
            table: None,
            last_events_version: 0,
        }
    }

    pub(super) fn get(&self, id: u64) -> Result<&Node> {
        self.nodes.get(&id).map(Box::as_ref).ok_or(Errno::STALE)
    }

    pub(super) fn get_mut(&mut self, id: u64) -> Result<&mut Node> {
        self.nodes.get_mut(&id).map(Box::as_mut).ok_or(Errno::STALE)
    }

    pub(super) fn kind(&self, id: u64) -> Result<FileType> {
        Ok(self.get(id)?.file_id.kind())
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
        node.file_id.kind() == FileType::Directory
            && self
                .get(node.parent)
                .is_ok_and(|parent| parent.file_id.device != node.file_id.device)
    }

    /// The file system of an entry of `parent`. `probe` is called only at a mount point.
    fn fs_kind_of(
        &self,
        parent: u64,
        entry: &Statx,
        probe: impl FnOnce() -> Result<FsKind>,
    ) -> Result<FsKind> {
        let parent = self.get(parent)?;
        if parent.mount == entry.stx_mnt_id { Ok(parent.fs_kind) } else { probe() }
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
        let FileId { device, inode, .. } = FileId::of(entry);
        let id = *self.by_file.get(&(entry.stx_mnt_id, device, inode))?;
        let node = self.get(id).ok()?;
        // On overlayfs a copy-up may break a hard link, so each name of such a file gets its own
        // node.
        let may_break_link =
            node.fs_kind.is_overlay() && kind(entry) != FileType::Directory && entry.stx_nlink > 1;
        let is_same = node.file_id.matches(entry, node.fs_kind);
        (is_same && !may_break_link && self.tracking != Tracking::ByName).then_some(id)
    }

    /// Counts a lookup of a file that is called `name`, and returns the file's node id.
    pub(super) fn add_lookup(&mut self, host_file: &HostFile, name: &CStr) -> Result<u64> {
        let HostFile { stat, location, parent } = host_file;
        let view = self.view(*parent, name, stat)?;
        let probe = || match location {
            Location::Open(fd) => FsKind::of(fd),
            Location::Entry(directory, name) => FsKind::of(open_path(directory, name)?),
        };
        // Nothing on a refused file system, such as procfs, can be opened, but its mount point is
        // visible.
        let fs_kind = self.fs_kind_of(*parent, stat, probe).unwrap_or(FsKind::Remote);
        let id = self.find(*parent, name, stat).unwrap_or_else(|| {
            self.last_id += 1;
            self.nodes.insert(self.last_id, Node::new(FileId::of(stat), name));
            self.last_id
        });
        self.bind(id, stat, fs_kind);
        self.set_name(id, *parent, name);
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
        let mut alias = Node::new(original.file_id, name);
        alias.mount = original.mount;
        alias.fs_kind = original.fs_kind;
        alias.view = self.view(parent, name, stat)?;
        alias.parent = parent;
        alias.lookups = 1;
        self.last_id += 1;
        self.nodes.insert(self.last_id, alias);
        self.cache_unlinked_fd(self.last_id, fd);
        Ok(self.last_id)
    }

    /// Makes a node stand for the file that `stat` describes.
    fn bind(&mut self, id: u64, stat: &Statx, fs_kind: FsKind) {
        let Ok(node) = self.get_mut(id) else { return };
        let old_key = node.key();
        let is_other_file = !node.file_id.matches(stat, fs_kind);
        node.file_id = FileId::of(stat);
        node.mount = stat.stx_mnt_id;
        node.fs_kind = fs_kind;
        node.is_lost = false;
        node.is_rebound |= is_other_file;
        let key = node.key();
        if is_other_file || key != old_key {
            self.close_cached_fd(id);
            self.remove_from_file_index(id, old_key);
        }
        self.by_file.insert(key, id);
    }

    fn remove_from_file_index(&mut self, id: u64, key: Key) {
        if self.by_file.get(&key) == Some(&id) {
            self.by_file.remove(&key);
        }
    }

    /// Records that a node is now the entry `name` of `parent`.
    pub(super) fn set_name(&mut self, id: u64, parent: u64, name: &CStr) {
        if self.named(parent, name) != Some(id) {
            self.remove_from_name_index(id);
            if let Some(displaced) = self.by_name.insert(self.name_hash(parent, name), id) {
                self.mark_name_unverified(displaced);
            }
        }
        let Ok(node) = self.get_mut(id) else { return };
        node.parent = parent;
        node.is_name_verified = true;
        if *node.name != *name {
            node.name = name.into();
        }
    }

    fn remove_from_name_index(&mut self, id: u64) {
        let Ok(node) = self.get(id) else { return };
        let hash = self.name_hash(node.parent, &node.name);
        if self.by_name.get(&hash) == Some(&id) {
            self.by_name.remove(&hash);
        }
    }

    /// Lowers a node's lookup count. Returns whether that has removed the node.
    pub(super) fn forget(&mut self, id: u64, lookups: u64) -> bool {
        if id == ROOT_ID {
            return false;
        }
        let Some(node) = self.nodes.get_mut(&id) else { return false };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups > 0 {
            return false;
        }
        let key = node.key();
        self.close_cached_fd(id);
        self.remove_from_file_index(id, key);
        self.remove_from_name_index(id);
        self.nodes.remove(&id).is_some()
    }

    /// Prepares for the removal of an entry. Give the result to [`unlinked`](Self::unlinked).
    pub(super) fn before_unlink(
        &mut self,
        parent: u64,
        name: &CStr,
        entry: &Statx,
    ) -> Option<PendingUnlink> {
        let id = self.find(parent, name, entry)?;
        let is_last_name = entry.stx_nlink <= 1 || kind(entry) == FileType::Directory;
        let fd = if self.get(id).ok()?.fs_kind == FsKind::Remote && is_last_name {
            // NFS would keep an open file under a hidden name, which makes `rmdir` of its directory
            // fail.
            self.close_cached_fd(id);
            None
        } else {
            self.set_name(id, parent, name);
            self.fd(id).ok()
        };
        Some(PendingUnlink { id, fd, is_last_name })
    }

    /// Records that a file has lost a name, and keeps a file descriptor for it. A process may still
    /// use the file as its working directory or through `O_PATH`, and neither sends `OPEN`.
    pub(super) fn unlinked(&mut self, PendingUnlink { id, fd, is_last_name }: PendingUnlink) {
        self.remove_from_name_index(id);
        self.mark_name_unverified(id);
        if let Some(fd) = fd {
            self.cache_unlinked_fd(id, fd);
        }
        if is_last_name && let Ok(node) = self.get_mut(id) {
            node.is_lost = true;
            let key = node.key();
            self.remove_from_file_index(id, key);
        }
    }

    /// Records that the guest has renamed a node.
    pub(super) fn moved(&mut self, id: u64, parent: u64, name: &CStr) {
        self.set_name(id, parent, name);
        // The new directory may have no watch to report this.
        self.mark_name_unverified(id);
        self.invalidate(parent, Change::Contents);
    }

    pub(super) fn opened(&mut self, file: Arc<OpenFile>) -> Result<()> {
        self.get_mut(file.node)?.open_files.push(file);
        Ok(())
    }

    /// Records that the guest has closed `file`. Returns whether that was the node's last open
    /// file.
    pub(super) fn closed(&mut self, file: &Arc<OpenFile>) -> bool {
        let Ok(Node { open_files, .. }) = self.get_mut(file.node) else { return true };
        if let Some(index) = open_files.iter().rposition(|open| Arc::ptr_eq(open, file)) {
            open_files.swap_remove(index);
        }
        open_files.is_empty()
    }

    /// Like [`fd`](Self::fd), but doesn't open the file itself. The caller must check that a
    /// returned entry is still the node's file.
    pub(super) fn location(&mut self, id: u64) -> Result<Location<'static>> {
        let node = self.get(id)?;
        if let Some(fd) = node.fd() {
            return Ok(Location::Open(fd));
        }
        let name = node.name.clone();
        match self.fd(node.parent) {
            Ok(directory) => Ok(Location::Entry(directory, name.into())),
            Err(_) => self.fd(id).map(Location::Open),
        }
    }
}

/// A node that is about to lose a name.
pub(super) struct PendingUnlink {
    id: u64,
    fd: Option<Arc<OwnedFd>>,
    is_last_name: bool,
}

impl Node {
    fn new(file_id: FileId, name: &CStr) -> Box<Self> {
        Box::new(Self {
            file_id,
            mount: 0,
            fs_kind: FsKind::Remote,
            lookups: 0,
            parent: ROOT_ID,
            name: name.into(),
            fd: Weak::new(),
            open_files: Vec::new(),
            view: None,
            attr: Attr { ino: file_id.inode, mode: file_id.kind.into(), ..Attr::default() },
            database_file: DatabaseFile::of(name),
            is_attr_settled: false,
            is_name_verified: false,
            has_stale_pages: true,
            is_lost: false,
            last_open_was_stale: false,
            is_rebound: false,
        })
    }

    fn key(&self) -> Key {
        (self.mount, self.file_id.device, self.file_id.inode)
    }

    /// The node's file descriptor, if it has one. An open file is preferred, since extended
    /// attributes take slower calls with `O_PATH`.
    pub(super) fn fd(&self) -> Option<Arc<OwnedFd>> {
        let open = self.open_files.first().map(|file| file.fd.clone());
        match self.file_id.kind() {
            // A layer's directory may be replaced while the old one is open.
            FileType::Directory => self.fd.upgrade().or(open.filter(|_| !self.is_rebound)),
            _ => open.or_else(|| self.fd.upgrade()),
        }
    }

    /// Whether `stat` describes the node's file.
    pub(super) fn is_file(&self, stat: &Statx) -> bool {
        // Some copy-ups change even the inode number, and then only an open file descriptor can
        // tell.
        let is_copied_up = || {
            let now = self.fd().and_then(|fd| self::stat(fd, c"").ok());
            now.is_some_and(|now| FileId::of(&now) == FileId::of(stat))
        };
        self.file_id.matches(stat, self.fs_kind) || self.fs_kind.is_overlay() && is_copied_up()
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
