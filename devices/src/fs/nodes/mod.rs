//! The files that the guest knows, by node id.
//!
//! A guest remembers far more files than a process may have open. So a node records where its file
//! was last seen, and only recent nodes have a descriptor. If that place now holds another file,
//! the request fails with ESTALE, which makes Linux look the path up afresh.

mod saving;

use std::collections::{HashMap, VecDeque};
use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Weak};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Statx, StatxFlags};
use rustix::io::{Errno, Result};
pub(super) use saving::SavedNodes;
use serde::{Deserialize, Serialize};

use super::files::OpenFile;
use super::protocol::ROOT_ID;
use super::versions::{self, SLOTS};
use super::{Access, View};

const CACHED_DESCRIPTORS: usize = 64;

/// Tells files apart, even one that got the inode number of a deleted other.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub(super) struct Identity {
    pub(super) device: u64,
    pub(super) inode: u64,
    born: (i64, u32),
    kind: u16,
}

impl Identity {
    pub(super) fn of(stat: &Statx) -> Self {
        Self {
            device: fs::makedev(stat.stx_dev_major, stat.stx_dev_minor),
            inode: stat.stx_ino,
            born: (stat.stx_btime.tv_sec, stat.stx_btime.tv_nsec),
            kind: stat.stx_mode & libc::S_IFMT as u16,
        }
    }
}

/// The shared directory.
#[derive(Clone)]
pub(super) struct Root {
    pub(super) fd: Arc<OwnedFd>,
    identity: Identity,
    /// The directory of this process's descriptors.
    pub(super) descriptors: Arc<OwnedFd>,
}

impl Root {
    pub(super) fn open(directory: &Path, descriptors: &str) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let open = |path: &Path| fs::open(path, flags, Mode::empty()).map(Arc::new);
        let (fd, descriptors) = (open(directory)?, open(descriptors.as_ref())?);
        refuse_procfs(&fd)?;
        Ok(Self { identity: Identity::of(&stat(&fd, c"")?), fd, descriptors })
    }

    /// A file's slot in the version table.
    pub(super) fn slot_of(&self, file: &Statx) -> u64 {
        versions::slot(&Identity::of(file), &self.identity)
    }
}

struct Node {
    identity: Identity,
    /// The guest's references: one for each entry that it was sent, less those it has forgotten.
    lookups: u64,
    parent: u64,
    name: CString,
    /// Of `O_PATH`. Alive while the cache has it, or the node has no name.
    fd: Weak<OwnedFd>,
    open_files: Vec<Arc<OpenFile>>,
    view: Option<Arc<View>>,
}

/// How to get at a node's file.
pub(super) enum Place {
    Open(Arc<OwnedFd>),
    /// The entry of a directory, if that still has this identity.
    Entry(Arc<OwnedFd>, CString, Identity),
}

pub(super) struct Nodes {
    nodes: HashMap<u64, Node>,
    ids: HashMap<Identity, u64>,
    /// The low bits of an id are the file's slot in the version table, and this is the rest.
    serial: u64,
    root: Identity,
    cache: VecDeque<Arc<OwnedFd>>,
    /// Removed files that the guest may use without opening them here, such as a working directory.
    nameless: HashMap<u64, Arc<OwnedFd>>,
}

impl Nodes {
    /// Only the root, which the caller keeps open.
    pub(super) fn new(root: &Root, access: &Access) -> Self {
        let mut node = Node::new(root.identity);
        (node.lookups, node.fd) = (1, Arc::downgrade(&root.fd));
        if let Access::Partial(view) = access {
            node.view = Some(view.clone());
        }
        let (ids, cache, nameless) = Default::default();
        Self {
            nodes: [(ROOT_ID, node)].into(),
            ids,
            serial: 0,
            root: root.identity,
            cache,
            nameless,
        }
    }

    fn get(&self, id: u64) -> Result<&Node> {
        self.nodes.get(&id).ok_or(Errno::STALE)
    }

    fn get_mut(&mut self, id: u64) -> Result<&mut Node> {
        self.nodes.get_mut(&id).ok_or(Errno::STALE)
    }

    pub(super) fn kind(&self, id: u64) -> Result<FileType> {
        Ok(FileType::from_raw_mode(self.get(id)?.identity.kind.into()))
    }

    /// The directory whose watch reports changes to the node.
    pub(super) fn reporter(&self, id: u64) -> Result<u64> {
        Ok(if self.kind(id)? == FileType::Directory { id } else { self.get(id)?.parent })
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

    /// Whether an entry of `parent` is the root of another file system.
    pub(super) fn is_mount_point(&self, parent: u64, entry: &Statx) -> bool {
        kind(entry) == FileType::Directory
            && self.get(parent).is_ok_and(|it| it.identity.device != Identity::of(entry).device)
    }

    /// Counts a reference of the guest to the entry `name` of `parent`, and returns its id.
    pub(super) fn remember(&mut self, parent: u64, name: &CStr, stat: &Statx) -> Result<u64> {
        let view = self.view(parent, name, stat)?;
        let identity = Identity::of(stat);
        let id = *self.ids.entry(identity).or_insert_with(|| {
            self.serial += 1;
            self.serial * SLOTS + versions::slot(&identity, &self.root)
        });
        let node = self.nodes.entry(id).or_insert_with(|| Node::new(identity));
        (node.lookups, node.view) = (node.lookups + 1, view);
        node.move_to(parent, name);
        Ok(id)
    }

    /// Returns whether that was the guest's last reference.
    pub(super) fn forget(&mut self, id: u64, lookups: u64) -> bool {
        let Some(node) = self.nodes.get_mut(&id).filter(|_| id != ROOT_ID) else { return false };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups > 0 {
            return false;
        }
        if node.fd.strong_count() > 0 {
            // A descriptor would keep a deleted file's blocks allocated.
            self.cache.retain(|fd| Arc::as_ptr(fd) != node.fd.as_ptr());
            self.nameless.remove(&id);
        }
        if self.ids.get(&node.identity) == Some(&id) {
            self.ids.remove(&node.identity);
        }
        self.nodes.remove(&id).is_some()
    }

    /// Notes that a file is now the entry `name` of `parent`.
    pub(super) fn moved(&mut self, file: &Statx, parent: u64, name: &CStr) {
        if let Some(node) = self.ids.get(&Identity::of(file)).and_then(|id| self.nodes.get_mut(id))
        {
            node.move_to(parent, name);
        }
    }

    /// A descriptor for [`unlinked`](Self::unlinked), if `file` will need one without its name.
    pub(super) fn hold(&mut self, file: &Statx) -> Option<Arc<OwnedFd>> {
        let needs_one = kind(file) != FileType::RegularFile || file.stx_nlink > 1;
        let id = *self.ids.get(&Identity::of(file)).filter(|_| needs_one)?;
        self.fd(id).ok()
    }

    /// Notes that a file lost a name. After its last, a lookalike is a different file.
    pub(super) fn unlinked(&mut self, file: &Statx, held: Option<Arc<OwnedFd>>) {
        if (file.stx_nlink <= 1 || kind(file) == FileType::Directory)
            && let Some(id) = self.ids.remove(&Identity::of(file))
            && let Some(fd) = held.filter(|_| kind(file) != FileType::RegularFile)
            && self.nameless.len() < CACHED_DESCRIPTORS
        {
            self.nameless.insert(id, fd);
        }
    }

    pub(super) fn opened(&mut self, file: Arc<OpenFile>) -> Result<()> {
        self.get_mut(file.node).map(|node| node.open_files.push(file))
    }

    pub(super) fn closed(&mut self, file: &Arc<OpenFile>) {
        if let Ok(Node { open_files, .. }) = self.get_mut(file.node)
            && let Some(index) = open_files.iter().rposition(|it| Arc::ptr_eq(it, file))
        {
            open_files.swap_remove(index);
        }
    }

    pub(super) fn open_files(&self, id: u64) -> Result<&[Arc<OpenFile>]> {
        Ok(&self.get(id)?.open_files)
    }

    /// Like [`fd`](Self::fd), for a use that is not worth opening the file.
    pub(super) fn place(&mut self, id: u64) -> Result<Place> {
        let node = self.get(id)?;
        if let Some(fd) = node.fd() {
            return Ok(Place::Open(fd));
        }
        let (name, identity) = (node.name.clone(), node.identity);
        Ok(Place::Entry(self.fd(node.parent)?, name, identity))
    }

    /// A descriptor of the node, reopened from its nearest open ancestor if need be.
    pub(super) fn fd(&mut self, id: u64) -> Result<Arc<OwnedFd>> {
        let mut closed = Vec::new();
        let mut ancestor = id;
        let mut fd = loop {
            let node = self.get(ancestor)?;
            match node.fd() {
                Some(fd) => break fd,
                // Renames on the host can make the recorded parents form a cycle.
                None if closed.len() >= self.nodes.len() => return Err(Errno::STALE),
                None => closed.push(std::mem::replace(&mut ancestor, node.parent)),
            }
        };
        for id in closed.into_iter().rev() {
            fd = self.reopen(id, &fd)?;
        }
        Ok(fd)
    }

    /// This runs under the table's lock, which keeps the guest's renames out.
    fn reopen(&mut self, id: u64, parent: &OwnedFd) -> Result<Arc<OwnedFd>> {
        let node = self.get(id)?;
        let fd = match open_path(parent, &node.name) {
            Err(Errno::NOENT | Errno::NOTDIR) => Err(Errno::STALE),
            result => result,
        }?;
        if Identity::of(&stat(&fd, c"")?) != node.identity {
            return Err(Errno::STALE);
        }
        if node.identity.device != self.get(node.parent)?.identity.device {
            refuse_procfs(&fd)?;
        }
        let fd = Arc::new(fd);
        self.get_mut(id)?.fd = Arc::downgrade(&fd);
        self.cache.truncate(CACHED_DESCRIPTORS - 1);
        self.cache.push_front(fd.clone());
        Ok(fd)
    }
}

impl Node {
    fn new(identity: Identity) -> Self {
        let (name, fd, open_files, view) = Default::default();
        Self { identity, lookups: 0, parent: ROOT_ID, name, fd, open_files, view }
    }

    fn fd(&self) -> Option<Arc<OwnedFd>> {
        self.fd.upgrade().or_else(|| Some(self.open_files.first()?.fd.clone()))
    }

    fn move_to(&mut self, parent: u64, name: &CStr) {
        self.parent = parent;
        if *self.name != *name {
            self.name = name.into();
        }
    }
}

/// Through `/proc/self/mem` a guest could write to the server's own memory.
fn refuse_procfs(fd: &OwnedFd) -> Result<()> {
    if fs::fstatfs(fd)?.f_type == fs::PROC_SUPER_MAGIC { Err(Errno::ACCESS) } else { Ok(()) }
}

/// The attributes of the entry `name`, or of `fd` itself if `name` is empty.
pub(super) fn stat(fd: impl AsFd, name: &CStr) -> Result<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW;
    fs::statx(fd, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)
}

pub(super) fn kind(stat: &Statx) -> FileType {
    FileType::from_raw_mode(stat.stx_mode.into())
}

pub(super) fn open_path(directory: impl AsFd, name: &CStr) -> Result<OwnedFd> {
    fs::openat(directory, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}
