//! Saves a mount for a snapshot, and restores it.
//!
//! A restore finds files by their names. In the directory that was saved, a name that now leads to
//! another inode counts as replaced by the host. In a copy of the directory, any file of that name
//! will do.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ringlet_state::fs::{FsState, Handle, LockDescription, UnlinkedFile};
use ringlet_state::malformed;
use ringlet_sys::warn_limited;
use rustix::fs::{self, FileType, Gid, MemfdFlags, Mode, OFlags, Uid};
use rustix::io::Errno;
use rustix::path::DecInt;

use super::files::OpenFile;
use super::host_events::HostEvents;
use super::nodes::{self, FsKind};
use super::options::Access;
use super::protocol::ROOT_ID;
use super::server::Server;

/// A snapshot holds the contents of deleted files that are still open, up to this many bytes in
/// all.
const MAX_UNLINKED_BYTES: u64 = 256 << 20;
/// Handles are indices into a slab, so a forged handle could make a restore allocate any amount of
/// memory.
const MAX_HANDLE: usize = 1 << 24;

pub(super) fn empty_file() -> rustix::io::Result<OwnedFd> {
    fs::memfd_create("virtio-fs", MemfdFlags::CLOEXEC)
}

impl Server {
    /// Saves the mount. No request may be in flight.
    pub(super) fn save(&self) -> io::Result<FsState> {
        let files = self.files.read();
        let handles = files.iter().map(|(handle, file)| Handle {
            handle,
            node: file.node,
            access: file.access.bits(),
        });
        let mut unlinked_files = Vec::new();
        let mut budget = MAX_UNLINKED_BYTES;
        for node in files.iter().map(|(_, file)| file.node).collect::<BTreeSet<_>>() {
            unlinked_files.extend(self.save_if_unlinked(node, &mut budget)?);
        }
        let watched_nodes = self.host_events().map(HostEvents::watched_nodes);
        let nodes = self.nodes.lock();
        Ok(FsState {
            watched_nodes,
            generation: self.generation.load(Relaxed),
            features: self.features.load(Relaxed),
            is_dirty: self.is_dirty.load(Relaxed),
            nodes: nodes.save(),
            unlinked_files,
            handles: handles.collect(),
            locks: self.locks.save(&files),
            mappings: self
                .mappings
                .lock()
                .iter()
                .map(|(range, &mapping)| (range.clone(), mapping))
                .collect(),
            version: nodes.table.as_ref().map(|table| table.now()),
            appends: self.appends.save(),
            mapped_files: self.page_merger.save(),
            memory_records: self
                .memory_records
                .read()
                .iter()
                .map(|(&file, &record)| (file.into(), record.into()))
                .collect(),
        })
    }

    /// A server on another host sees only what has reached the network's file server, and that includes
    /// stores to DAX mappings.
    pub(super) fn write_back(&self) -> io::Result<()> {
        let is_remote = self.nodes.lock().get(ROOT_ID)?.fs_kind == FsKind::Remote;
        if is_remote && self.is_dirty.load(Relaxed) {
            fs::syncfs(self.open_node(ROOT_ID, OFlags::RDONLY)?)?;
        }
        Ok(())
    }

    fn save_if_unlinked(&self, node: u64, budget: &mut u64) -> io::Result<Option<UnlinkedFile>> {
        let mut nodes = self.nodes.lock();
        let Some((name, lookups)) = nodes.if_name_is_stale(node) else { return Ok(None) };
        drop(nodes);
        let file = nodes::stat(self.fd(node)?, c"")?;
        if file.stx_nlink > 0 {
            return Err(io::Error::other(format!(
                "the guest has the shared file {name:?} open, which no longer has that name; close \
                 it, or move it back"
            )));
        }
        if nodes::kind(&file) != FileType::RegularFile {
            return Ok(None);
        }
        *budget = budget.checked_sub(file.stx_size).ok_or_else(|| {
            io::Error::other(format!(
                "the guest has over {} MiB of deleted files open, such as {name:?}; close some",
                MAX_UNLINKED_BYTES >> 20
            ))
        })?;
        let mut contents = vec![0; file.stx_size as usize];
        File::from(self.open_node(node, OFlags::RDONLY)?).read_exact_at(&mut contents, 0)?;
        let owner = [file.stx_uid, file.stx_gid];
        Ok(Some(UnlinkedFile { node, lookups, mode: file.stx_mode, owner, contents }))
    }

    /// Restores into a new server what a server of the same directory, or of a copy, has saved.
    pub(super) fn load(&self, saved: FsState) -> io::Result<()> {
        self.is_dirty.store(saved.is_dirty, Relaxed);
        let count_with_root = saved.nodes.nodes.len() + 1;
        self.nodes.lock().load(saved.nodes)?;
        self.features.store(saved.features, Relaxed);
        self.generation.store(saved.generation, Relaxed);
        self.appends.load(saved.appends);
        self.page_merger.load(saved.mapped_files);
        *self.memory_records.write() = saved
            .memory_records
            .into_iter()
            .map(|(file, record)| (file.into(), record.into()))
            .collect();
        if self.options.refuses_changes {
            self.check_unchanged(count_with_root)?;
        }
        if let Some(version) = saved.version {
            self.resume_table(version)?;
        }

        let copies = saved.unlinked_files.iter().map(|file| self.recreate(file));
        let copies = copies.collect::<io::Result<Vec<_>>>()?;
        let mut handles = HashMap::new();
        for Handle { handle, node, access } in saved.handles {
            if handle > MAX_HANDLE {
                return Err(malformed("a file's handle is too large"));
            }
            handles.insert(handle, self.reopen(handle, node, OFlags::from_bits_retain(access))?);
        }
        *self.files.write() = handles.into_iter().collect();
        // Set owners and modes last, since they may forbid opening the files.
        for (file, copy) in saved.unlinked_files.iter().zip(copies) {
            let user = Uid::from_raw_unchecked(file.owner[0]);
            let group = Gid::from_raw_unchecked(file.owner[1]);
            let _ = fs::fchown(&copy, Some(user), Some(group));
            fs::fchmod(&copy, Mode::from_raw_mode(file.mode.into()))?;
        }

        if self.locks.are_shared() {
            self.share_locks(saved.locks)?;
        } else {
            self.load_locks(saved.locks)?;
        }
        self.locks.inherited.lock().clear();
        if let Some(nodes) = saved.watched_nodes {
            self.resume_watches(nodes)?;
        }
        for (range, mapping) in saved.mappings {
            self.remap(range, mapping)?;
        }
        Ok(())
    }

    fn recreate(&self, saved: &UnlinkedFile) -> io::Result<Arc<OwnedFd>> {
        let file = File::from(match self.options.access {
            Access::ReadWrite => {
                let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
                let root = self.fd(ROOT_ID)?;
                fs::openat(root, c".", flags, Mode::RUSR | Mode::WUSR)?
            }
            Access::ReadOnly | Access::Partial(_) => empty_file()?,
        });
        file.write_all_at(&saved.contents, 0)?;
        let fd = Arc::new(OwnedFd::from(file));
        self.nodes.lock().insert_unlinked(saved.node, saved.lookups, &fd)?;
        Ok(fd)
    }

    fn reopen(&self, handle: usize, node: u64, access: OFlags) -> io::Result<Arc<OpenFile>> {
        let access = access & (OFlags::RWMODE | OFlags::APPEND);
        match self.open_node(node, access) {
            Ok(fd) => {
                let fd = self.locks.inherited_or(LockDescription::Flock(handle as u64), fd);
                let file = OpenFile::new(fd, node, access);
                self.nodes.lock().opened(file.clone())?;
                self.watch_size(&file);
                Ok(file)
            }
            Err(error @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => Err(error.into()),
            Err(error) => {
                let name = self.nodes.lock().name_of(node).to_owned();
                warn_limited!("the guest loses a shared file that it had open, {name:?}: {error}");
                // The handle must not be reused for another file. All I/O fails on an `O_PATH` file
                // descriptor.
                let empty = empty_file()?;
                let flags = OFlags::PATH | OFlags::CLOEXEC;
                let number = DecInt::from_fd(&empty);
                let unusable = fs::openat(&self.root.fd_directory, number, flags, Mode::empty())?;
                Ok(OpenFile::new(unusable, LOST_NODE, access))
            }
        }
    }
}

/// The node id of a restored handle whose file is gone.
pub(super) const LOST_NODE: u64 = 0;
