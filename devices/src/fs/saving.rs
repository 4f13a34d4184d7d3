//! Saves a mount, and takes it up again.
//!
//! Files are found again by their names. In the very same directory, a name that has come to mean
//! another file counts as replaced by the host. In a copy, any file will do.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ringlet_state::malformed;
use ringlet_sys::warn_limited;
use rustix::fs::{self, FileType, Gid, MemfdFlags, Mode, OFlags, Uid};
use rustix::io::Errno;
use rustix::path::DecInt;
use serde::{Deserialize, Serialize};

use super::Access;
use super::dax::Mapping;
use super::files::OpenFile;
use super::locks::SavedLocks;
use super::nodes::{self, Identity, SavedNodes};
use super::owners::Record;
use super::page_merge::SavedPages;
use super::server::Server;

/// A snapshot holds the files that are open and have no name, up to this much in all.
const MAX_NAMELESS: u64 = 256 << 20;
/// Handles are indices, so a made-up one could ask for any amount of memory.
const MAX_HANDLE: usize = 1 << 24;

#[derive(Deserialize, Serialize)]
pub(super) struct Saved {
    agreed: u64,
    is_dirty: bool,
    nodes: SavedNodes,
    nameless: Vec<Nameless>,
    handles: Vec<Handle>,
    locks: SavedLocks,
    mappings: Vec<(Range<u64>, Mapping)>,
    /// The latest in the version table, if the guest reads that.
    version: Option<u64>,
    /// Pieces of appends that wait for their last, by handle.
    #[serde(default)]
    appends: Vec<(u64, serde_bytes::ByteBuf)>,
    #[serde(default)]
    unstored: Vec<(Identity, Record)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pages: Vec<SavedPages>,
}

#[derive(Deserialize, Serialize)]
struct Nameless {
    node: u64,
    lookups: u64,
    mode: u16,
    owner: [u32; 2],
    #[serde(with = "serde_bytes")]
    contents: Vec<u8>,
}

#[derive(Deserialize, Serialize)]
struct Handle {
    handle: usize,
    node: u64,
    access: u32,
}

pub(super) fn empty_file() -> rustix::io::Result<OwnedFd> {
    fs::memfd_create("virtio-fs", MemfdFlags::CLOEXEC)
}

impl Server {
    /// No request may be under way.
    pub(super) fn save(&self) -> io::Result<Saved> {
        let files = self.files.read();
        let handles = files.iter().map(|(handle, file)| Handle {
            handle,
            node: file.node,
            access: file.access.bits(),
        });
        let (mut nameless, mut room) = (Vec::new(), MAX_NAMELESS);
        for node in files.iter().map(|(_, file)| file.node).collect::<BTreeSet<_>>() {
            nameless.extend(self.save_if_nameless(node, &mut room)?);
        }
        let nodes = self.nodes.lock();
        Ok(Saved {
            agreed: self.agreed.load(Relaxed),
            is_dirty: self.is_dirty.load(Relaxed),
            nodes: nodes.save(),
            nameless,
            handles: handles.collect(),
            locks: self.locks.save(&files),
            mappings: self.mappings.lock().iter().map(|(at, &it)| (at.clone(), it)).collect(),
            version: nodes.table.as_ref().map(|table| table.now()),
            appends: self.appends.save(),
            pages: self.page_merger.save(),
            unstored: self.unstored.read().iter().map(|(&file, &record)| (file, record)).collect(),
        })
    }

    fn save_if_nameless(&self, node: u64, room: &mut u64) -> io::Result<Option<Nameless>> {
        let mut nodes = self.nodes.lock();
        let Some((name, lookups)) = nodes.astray(node) else { return Ok(None) };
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
        *room = room.checked_sub(file.stx_size).ok_or_else(|| {
            io::Error::other(format!(
                "the guest has over {} MiB of deleted files open, such as {name:?}; close some",
                MAX_NAMELESS >> 20
            ))
        })?;
        let mut contents = vec![0; file.stx_size as usize];
        File::from(self.open_node(node, OFlags::RDONLY)?).read_exact_at(&mut contents, 0)?;
        let (mode, owner) = (file.stx_mode, [file.stx_uid, file.stx_gid]);
        Ok(Some(Nameless { node, lookups, mode, owner, contents }))
    }

    /// Takes up what a server of the same directory, or of a copy, has saved. This one is new.
    pub(super) fn load(&self, saved: Saved) -> io::Result<()> {
        self.is_dirty.store(saved.is_dirty, Relaxed);
        let count = saved.nodes.count();
        self.nodes.lock().load(saved.nodes)?;
        self.agreed.store(saved.agreed, Relaxed);
        self.appends.load(saved.appends);
        self.page_merger.load(saved.pages);
        *self.unstored.write() = saved.unstored.into_iter().collect();
        if self.options.refuses_changes {
            self.check_unchanged(count)?;
        }
        if let Some(version) = saved.version {
            self.resume_table(version)?;
        }

        let copies = saved.nameless.iter().map(|it| self.recreate(it));
        let copies = copies.collect::<io::Result<Vec<_>>>()?;
        let mut handles = HashMap::new();
        for Handle { handle, node, access } in saved.handles {
            if handle > MAX_HANDLE {
                return Err(malformed("a file's handle is too large"));
            }
            handles.insert(handle, self.reopen(node, OFlags::from_bits_retain(access))?);
        }
        *self.files.write() = handles.into_iter().collect();
        // Only now, since the mode may forbid opening them.
        for (Nameless { mode, owner: [user, group], .. }, copy) in saved.nameless.iter().zip(copies)
        {
            let (user, group) = (Uid::from_raw_unchecked(*user), Gid::from_raw_unchecked(*group));
            let _ = fs::fchown(&copy, Some(user), Some(group));
            fs::fchmod(&copy, Mode::from_raw_mode((*mode).into()))?;
        }

        self.load_locks(saved.locks)?;
        saved.mappings.into_iter().try_for_each(|(range, mapping)| self.remap(range, mapping))
    }

    fn recreate(&self, saved: &Nameless) -> io::Result<Arc<OwnedFd>> {
        let file = File::from(match self.options.access {
            Access::ReadWrite => {
                let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
                let root = self.fd(super::protocol::ROOT_ID)?;
                fs::openat(root, c".", flags, Mode::RUSR | Mode::WUSR)?
            }
            Access::ReadOnly | Access::Partial(_) => empty_file()?,
        });
        file.write_all_at(&saved.contents, 0)?;
        let fd = Arc::new(OwnedFd::from(file));
        self.nodes.lock().adopt(saved.node, saved.lookups, &fd)?;
        Ok(fd)
    }

    fn reopen(&self, node: u64, access: OFlags) -> io::Result<Arc<OpenFile>> {
        let access = access & (OFlags::RWMODE | OFlags::APPEND);
        match self.open_node(node, access) {
            Ok(fd) => {
                let file = OpenFile::new(fd, node, access);
                self.nodes.lock().opened(file.clone())?;
                self.watch_size(&file);
                Ok(file)
            }
            Err(error @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => Err(error.into()),
            Err(error) => {
                let name = self.nodes.lock().name_of(node).to_owned();
                warn_limited!("the guest loses a shared file that it had open, {name:?}: {error}");
                // The handle must not pass to another file. Nothing works on this descriptor.
                let (empty, flags) = (empty_file()?, OFlags::PATH | OFlags::CLOEXEC);
                let number = DecInt::from_fd(&empty);
                let dead = fs::openat(&self.root.descriptors, number, flags, Mode::empty())?;
                Ok(OpenFile::new(dead, LOST, access))
            }
        }
    }
}

/// The node of a handle whose file is gone.
pub(super) const LOST: u64 = 0;
