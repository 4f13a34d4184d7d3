//! Opens a file descriptor for a node, and caches the most recent ones.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{FileType, Statx};
use rustix::io::{Errno, Result};

use super::search::Search;
use super::{FsKind, Nodes, Tracking, open_path, stat};
use crate::fs::protocol::ROOT_ID;

/// The size of each of the three lists in [`FdCache`].
const MAX_CACHED_FDS: usize = 64;
/// How many directory entries a search may read: for a moved directory, and for any other file.
const LONG_SEARCH: usize = 1 << 20;
const SHORT_SEARCH: usize = 1 << 13;
/// How many of a moved file's former ancestors are held open to search from.
const SEARCH_STARTS: usize = 16;

/// Keeps the nodes' `O_PATH` file descriptors open. The lists are separate, so that a walk through
/// many files doesn't evict a process's working directory.
#[derive(Default)]
pub(super) struct FdCache {
    directories: VecDeque<Arc<OwnedFd>>,
    files: VecDeque<Arc<OwnedFd>>,
    /// Files and directories that their recorded names no longer lead to.
    unlinked: VecDeque<Arc<OwnedFd>>,
}

fn push(list: &mut VecDeque<Arc<OwnedFd>>, fd: Arc<OwnedFd>) {
    list.truncate(MAX_CACHED_FDS - 1);
    list.push_front(fd);
}

impl Nodes {
    /// Closes the node's `O_PATH` file descriptor, which would keep a deleted file's blocks
    /// allocated.
    pub(in crate::fs) fn close_cached_fd(&mut self, id: u64) {
        if id == ROOT_ID {
            return;
        }
        let Some(node) = self.nodes.get_mut(&id) else { return };
        let fd = std::mem::take(&mut node.fd);
        if fd.strong_count() > 0 {
            let FdCache { directories, files, unlinked } = &mut self.fd_cache;
            for list in [directories, files, unlinked] {
                list.retain(|kept| Arc::as_ptr(kept) != fd.as_ptr());
            }
        }
    }

    /// Caches `fd`, which is the node's file.
    pub(in crate::fs) fn cache_fd(&mut self, id: u64, fd: Arc<OwnedFd>) -> Result<()> {
        let node = self.get(id)?;
        if self.get(node.parent).is_ok_and(|parent| parent.file_id.device != node.file_id.device) {
            FsKind::of(&fd)?;
        }
        self.close_cached_fd(id);
        let node = self.get_mut(id)?;
        node.fd = Arc::downgrade(&fd);
        match node.file_id.kind() {
            FileType::Directory => push(&mut self.fd_cache.directories, fd),
            _ => push(&mut self.fd_cache.files, fd),
        }
        Ok(())
    }

    pub(super) fn cache_unlinked_fd(&mut self, id: u64, fd: Arc<OwnedFd>) {
        self.close_cached_fd(id);
        if let Ok(node) = self.get_mut(id) {
            node.fd = Arc::downgrade(&fd);
            push(&mut self.fd_cache.unlinked, fd);
        }
    }

    /// A file descriptor of the node, reopened from its nearest open ancestor if need be.
    pub(in crate::fs) fn fd(&mut self, id: u64) -> Result<Arc<OwnedFd>> {
        if let Some(fd) = self.get(id)?.fd() {
            return Ok(fd);
        }
        let result = match self.reopen_path(id) {
            // The file may have been moved out of a directory that has been deleted since.
            Err(Errno::STALE) => self.search(id),
            result => result,
        };
        let is_directory = self.kind(id) == Ok(FileType::Directory);
        match (result, self.tracking) {
            // Linux answers ESTALE with a fresh lookup of the path, which can't help a process
            // whose working directory is gone.
            (Err(Errno::STALE), Tracking::Exact) if is_directory => Err(Errno::NOENT),
            (Err(Errno::STALE), Tracking::ByName) => Err(Errno::NOENT),
            (result, _) => result,
        }
    }

    fn reopen_path(&mut self, id: u64) -> Result<Arc<OwnedFd>> {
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
            fd = match self.reopen(id, &fd) {
                Err(Errno::STALE) => self.search(id),
                result => result,
            }?;
        }
        Ok(fd)
    }

    /// Opens a node by its name in `directory`. The table's lock keeps the guest from renaming it
    /// meanwhile.
    fn reopen(&mut self, id: u64, directory: &OwnedFd) -> Result<Arc<OwnedFd>> {
        let node = self.get(id)?;
        let fd = match open_path(directory, &node.name) {
            Err(Errno::NOENT | Errno::NOTDIR) => Err(Errno::STALE),
            result => result,
        }?;
        let current = stat(&fd, c"")?;
        let fs_kind = self.fs_kind_of(node.parent, &current, || FsKind::of(&fd))?;
        if !node.file_id.matches(&current, fs_kind) && !self.may_rebind(id, &current) {
            return Err(Errno::STALE);
        }
        self.bind(id, &current, fs_kind);
        let fd = Arc::new(fd);
        self.cache_fd(id, fd.clone())?;
        Ok(fd)
    }

    /// Whether a node of a layer may stand for `current`, which now has the node's name.
    pub(super) fn may_rebind(&self, id: u64, current: &Statx) -> bool {
        self.tracking == Tracking::ByName
            && self.get(id).is_ok_and(|node| {
                let kind = node.file_id.kind();
                // An open node keeps its old file, or the guest would cache pages of both files.
                kind == super::kind(current)
                    && (kind == FileType::Directory || node.open_files.is_empty())
                    && self.view(node.parent, &node.name, current).is_ok()
            })
    }

    /// Searches the share for a node's file. A node whose search has failed is not searched for
    /// again.
    fn search(&mut self, id: u64) -> Result<Arc<OwnedFd>> {
        let node = self.get(id)?;
        let budget = match (self.tracking, node.file_id.kind()) {
            _ if node.is_lost => return Err(Errno::STALE),
            (Tracking::Exact, FileType::Directory) => LONG_SEARCH,
            (Tracking::Exact, _) | (Tracking::Lazy, FileType::Directory) => SHORT_SEARCH,
            _ => return Err(Errno::STALE),
        };
        let search = Search { wanted: node.file_id, fs_kind: node.fs_kind, budget };
        let parents = std::iter::successors(Some(node), |node| self.get(node.parent).ok());
        let parents = parents.skip(1).take(SEARCH_STARTS).filter_map(|node| node.fd());
        let mut starts: Vec<_> = parents.chain(self.get(ROOT_ID)?.fd()).collect();
        starts.dedup_by(|one, other| Arc::ptr_eq(one, other));
        let found = search.run(starts.iter().map(|fd| &**fd)).map(Arc::new);
        self.get_mut(id)?.is_lost = found.is_none();
        let fd = found.ok_or(Errno::STALE)?;
        self.cache_unlinked_fd(id, fd.clone());
        Ok(fd)
    }
}
