//! The files that the guest knows, by node id.
//!
//! A guest remembers far more files than a process may have open. So a node records where its file
//! was last seen, and only recent nodes have a descriptor. If that place now holds another file,
//! the request fails with ESTALE, which makes Linux look the path up afresh.

use std::collections::{HashMap, VecDeque};
use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Statx, StatxFlags};
use rustix::io::{Errno, Result};

use super::View;
use super::protocol::ROOT_ID;

const CACHED_DESCRIPTORS: usize = 64;

/// Tells files apart, even one that got the inode number of a deleted other.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Identity {
    device: (u32, u32),
    inode: u64,
    born: (i64, u32),
    kind: u16,
}

impl Identity {
    fn of(stat: &Statx) -> Self {
        Self {
            device: (stat.stx_dev_major, stat.stx_dev_minor),
            inode: stat.stx_ino,
            born: (stat.stx_btime.tv_sec, stat.stx_btime.tv_nsec),
            kind: stat.stx_mode & libc::S_IFMT as u16,
        }
    }
}

/// The shared directory.
#[derive(Clone)]
pub(super) struct Root {
    fd: Arc<OwnedFd>,
    identity: Identity,
}

impl Root {
    pub(super) fn new(fd: OwnedFd) -> io::Result<Self> {
        refuse_procfs(&fd)?;
        Ok(Self { identity: Identity::of(&stat(&fd, c"")?), fd: Arc::new(fd) })
    }
}

struct Node {
    identity: Identity,
    /// The guest's references: one for each entry that it was sent, less those it has forgotten.
    lookups: u64,
    parent: u64,
    name: CString,
    /// Alive while the cache or an open file holds it.
    fd: Weak<OwnedFd>,
    view: Option<Arc<View>>,
}

pub(super) struct Nodes {
    nodes: HashMap<u64, Node>,
    ids: HashMap<Identity, u64>,
    next_id: u64,
    cache: VecDeque<Arc<OwnedFd>>,
}

impl Nodes {
    /// Only the root, which the caller keeps open.
    pub(super) fn new(root: &Root, view: Option<Arc<View>>) -> Self {
        let node = Node {
            identity: root.identity,
            lookups: 1,
            parent: ROOT_ID,
            name: CString::default(),
            fd: Arc::downgrade(&root.fd),
            view,
        };
        Self {
            nodes: HashMap::from([(ROOT_ID, node)]),
            ids: HashMap::new(),
            next_id: ROOT_ID + 1,
            cache: VecDeque::new(),
        }
    }

    fn get(&self, id: u64) -> Result<&Node> {
        self.nodes.get(&id).ok_or(Errno::STALE)
    }

    pub(super) fn kind(&self, id: u64) -> Result<FileType> {
        Ok(FileType::from_raw_mode(self.get(id)?.identity.kind.into()))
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

    /// Counts a reference of the guest to the entry `name` of `parent`, and returns its id.
    pub(super) fn remember(&mut self, parent: u64, name: &CStr, stat: &Statx) -> Result<u64> {
        let view = self.view(parent, name, stat)?;
        let identity = Identity::of(stat);
        let id = *self.ids.entry(identity).or_insert_with(|| {
            self.next_id += 1;
            self.next_id
        });
        let node = self.nodes.entry(id).or_insert_with(|| Node {
            identity,
            lookups: 0,
            parent,
            name: CString::default(),
            fd: Weak::new(),
            view: None,
        });
        (node.lookups, node.view) = (node.lookups + 1, view);
        node.move_to(parent, name);
        Ok(id)
    }

    pub(super) fn forget(&mut self, id: u64, lookups: u64) {
        let Some(node) = self.nodes.get_mut(&id).filter(|_| id != ROOT_ID) else { return };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups == 0 {
            // A cached descriptor would keep a deleted file's blocks allocated.
            self.cache.retain(|fd| Arc::as_ptr(fd) != node.fd.as_ptr());
            if self.ids.get(&node.identity) == Some(&id) {
                self.ids.remove(&node.identity);
            }
            self.nodes.remove(&id);
        }
    }

    /// Notes that a file is now the entry `name` of `parent`.
    pub(super) fn moved(&mut self, file: &Statx, parent: u64, name: &CStr) {
        if let Some(node) = self.ids.get(&Identity::of(file)).and_then(|id| self.nodes.get_mut(id))
        {
            node.move_to(parent, name);
        }
    }

    /// Notes that a file lost a name. After its last, a lookalike is a different file.
    pub(super) fn unlinked(&mut self, file: &Statx) {
        if file.stx_nlink <= 1 || kind(file) == FileType::Directory {
            self.ids.remove(&Identity::of(file));
        }
    }

    /// An `O_PATH` descriptor of the node, reopened from its nearest open ancestor if need be.
    pub(super) fn fd(&mut self, id: u64) -> Result<Arc<OwnedFd>> {
        let mut closed = Vec::new();
        let mut ancestor = id;
        let mut fd = loop {
            let node = self.get(ancestor)?;
            match node.fd.upgrade() {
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
        self.nodes.get_mut(&id).ok_or(Errno::STALE)?.fd = Arc::downgrade(&fd);
        self.cache.truncate(CACHED_DESCRIPTORS - 1);
        self.cache.push_front(fd.clone());
        Ok(fd)
    }
}

impl Node {
    fn move_to(&mut self, parent: u64, name: &CStr) {
        self.parent = parent;
        name.clone_into(&mut self.name);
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
