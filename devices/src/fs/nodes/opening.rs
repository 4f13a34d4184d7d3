//! Gets a file descriptor for a node, and keeps the latest ones.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{FileType, Statx};
use rustix::io::{Errno, Result};

use super::search::Search;
use super::{Backing, Nodes, Tracking, open_path, stat};
use crate::fs::protocol::ROOT_ID;

/// The size of each of the three lists in [`Recent`].
const RECENT: usize = 64;
/// How many directory entries are read in search of a moved directory, and of another file.
const LONG_SEARCH: usize = 1 << 20;
const SHORT_SEARCH: usize = 1 << 13;
/// How many of a moved file's former ancestors are held open to search from.
const SEARCH_STARTS: usize = 16;

/// Keeps the nodes' `O_PATH` file descriptors open. The lists are separate, so that a walk through
/// many files doesn't push out the working directory.
#[derive(Default)]
pub(super) struct Recent {
    directories: VecDeque<Arc<OwnedFd>>,
    files: VecDeque<Arc<OwnedFd>>,
    /// Those that their recorded name would not lead back to.
    nameless: VecDeque<Arc<OwnedFd>>,
}

fn push(list: &mut VecDeque<Arc<OwnedFd>>, fd: Arc<OwnedFd>) {
    list.truncate(RECENT - 1);
    list.push_front(fd);
}

impl Nodes {
    /// Closes the node's `O_PATH` file descriptor, which would keep a deleted file's blocks.
    pub(in crate::fs) fn close(&mut self, id: u64) {
        let Some(node) = self.nodes.get_mut(&id).filter(|_| id != ROOT_ID) else { return };
        let fd = std::mem::take(&mut node.fd);
        if fd.strong_count() > 0 {
            let Recent { directories, files, nameless } = &mut self.recent;
            for list in [directories, files, nameless] {
                list.retain(|kept| Arc::as_ptr(kept) != fd.as_ptr());
            }
        }
    }

    /// Keeps `fd`, which is the node's file, open for a while.
    pub(in crate::fs) fn keep(&mut self, id: u64, fd: Arc<OwnedFd>) -> Result<()> {
        let node = self.get(id)?;
        if self.get(node.parent).is_ok_and(|parent| parent.identity.device != node.identity.device)
        {
            Backing::of(&fd)?;
        }
        self.close(id);
        let node = self.get_mut(id)?;
        node.fd = Arc::downgrade(&fd);
        match node.identity.kind() {
            FileType::Directory => push(&mut self.recent.directories, fd),
            _ => push(&mut self.recent.files, fd),
        }
        Ok(())
    }

    pub(super) fn keep_nameless(&mut self, id: u64, fd: Arc<OwnedFd>) {
        self.close(id);
        if let Ok(node) = self.get_mut(id) {
            node.fd = Arc::downgrade(&fd);
            push(&mut self.recent.nameless, fd);
        }
    }

    /// A file descriptor of the node, reopened from its nearest open ancestor if need be.
    pub(in crate::fs) fn fd(&mut self, id: u64) -> Result<Arc<OwnedFd>> {
        if let Some(fd) = self.get(id)?.fd() {
            return Ok(fd);
        }
        let outcome = match self.reopen_path(id) {
            // It may have left a directory that has been deleted since.
            Err(Errno::STALE) => self.search(id),
            outcome => outcome,
        };
        let is_directory = self.kind(id) == Ok(FileType::Directory);
        match (outcome, self.tracking) {
            // Linux answers ESTALE with a fresh lookup of the path, which can't help a process
            // whose working directory is gone.
            (Err(Errno::STALE), Tracking::Exact) if is_directory => Err(Errno::NOENT),
            (Err(Errno::STALE), Tracking::ByName) => Err(Errno::NOENT),
            (outcome, _) => outcome,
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
                outcome => outcome,
            }?;
        }
        Ok(fd)
    }

    /// This runs under the table's lock, which keeps the guest's renames out.
    fn reopen(&mut self, id: u64, directory: &OwnedFd) -> Result<Arc<OwnedFd>> {
        let node = self.get(id)?;
        let fd = match open_path(directory, &node.name) {
            Err(Errno::NOENT | Errno::NOTDIR) => Err(Errno::STALE),
            result => result,
        }?;
        let found = stat(&fd, c"")?;
        let backing = self.backing_of(node.parent, &found, || Backing::of(&fd))?;
        if !node.identity.matches(&found, backing) && !self.may_rebind(id, &found) {
            return Err(Errno::STALE);
        }
        self.bind(id, &found, backing);
        let fd = Arc::new(fd);
        self.keep(id, fd.clone())?;
        Ok(fd)
    }

    /// Whether a node of a layer may stand for `found`, which now has the node's name.
    pub(super) fn may_rebind(&self, id: u64, found: &Statx) -> bool {
        self.tracking == Tracking::ByName
            && self.get(id).is_ok_and(|node| {
                let kind = node.identity.kind();
                // A file that is open stays the old one, or the guest would cache pages of both.
                kind == super::kind(found)
                    && (kind == FileType::Directory || node.open_files.is_empty())
                    && self.view(node.parent, &node.name, found).is_ok()
            })
    }

    /// Looks for a node's file elsewhere in the share, once.
    fn search(&mut self, id: u64) -> Result<Arc<OwnedFd>> {
        let node = self.get(id)?;
        let budget = match (self.tracking, node.identity.kind()) {
            _ if node.is_lost => return Err(Errno::STALE),
            (Tracking::Exact, FileType::Directory) => LONG_SEARCH,
            (Tracking::Exact, _) | (Tracking::Lazy, FileType::Directory) => SHORT_SEARCH,
            _ => return Err(Errno::STALE),
        };
        let search = Search { wanted: node.identity, backing: node.backing, budget };
        let parents = std::iter::successors(Some(node), |node| self.get(node.parent).ok());
        let parents = parents.skip(1).take(SEARCH_STARTS).filter_map(|node| node.fd());
        let mut starts: Vec<_> = parents.chain(self.get(ROOT_ID)?.fd()).collect();
        starts.dedup_by(|one, other| Arc::ptr_eq(one, other));
        let found = search.run(starts.iter().map(|fd| &**fd)).map(Arc::new);
        self.get_mut(id)?.is_lost = found.is_none();
        let fd = found.ok_or(Errno::STALE)?;
        self.keep_nameless(id, fd.clone());
        Ok(fd)
    }
}
