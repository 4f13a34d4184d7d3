//! Requests on open files.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use ringlet_virtqueue::{Readable, Writable};
use rustix::fs::{self, FallocateFlags, FileType, Mode, OFlags, SeekFrom};
use rustix::io::{Errno, Result};
use rustix::path::DecInt;

use super::Cache;
use super::protocol::*;
use super::server::{Server, errno};
use super::versions::Change;

/// The reply has 32 bits for the count, and a stop of the device waits for the copy.
const MAX_COPY: u64 = 1 << 30;

pub(super) struct OpenFile {
    pub(super) fd: Arc<OwnedFd>,
    pub(super) node: u64,
    /// How the host has it open.
    pub(super) access: OFlags,
    /// The kind of lock that `flock` has put on it.
    pub(super) flock: AtomicI32,
}

impl OpenFile {
    pub(super) fn new(fd: OwnedFd, node: u64, access: OFlags) -> Arc<Self> {
        Arc::new(Self { fd: fd.into(), node, access, flock: libc::F_UNLCK.into() })
    }
}

/// Linux leaves it to the server to sync a direct write. It syncs others with a request.
pub(super) fn must_sync(write: &IoIn) -> bool {
    write.flags & libc::O_DSYNC as u32 != 0 && write.io_flags & WRITE_CACHE == 0
}

impl Server {
    pub(super) fn fd(&self, node: u64) -> Result<Arc<OwnedFd>> {
        self.nodes.lock().fd(node)
    }

    pub(super) fn file(&self, handle: u64) -> Result<Arc<OpenFile>> {
        self.files.read().get(handle as usize).cloned().ok_or(Errno::BADF)
    }

    /// How the host must open a file. The guest's kernel deals with the other flags itself.
    pub(super) fn host_access(&self, guest: OFlags) -> OFlags {
        // To cache a part of a page, the guest reads the rest of it. A mapping reads too.
        let reads = self.has(init::WRITEBACK_CACHE | init::MAP_ALIGNMENT);
        match guest & OFlags::RWMODE {
            OFlags::WRONLY if reads => OFlags::RDWR,
            mode => mode,
        }
    }

    pub(super) fn open_node(&self, node: u64, access: OFlags) -> Result<OwnedFd> {
        // Devices and pipes are the guest's to open. Here they would be the host's, and may block.
        if !matches!(self.nodes.lock().kind(node)?, FileType::RegularFile | FileType::Directory) {
            return Err(Errno::PERM);
        }
        if access != OFlags::RDONLY {
            self.begin_change()?;
        }
        let (fd, flags) = (self.fd(node)?, access | OFlags::CLOEXEC);
        fs::openat(&self.root.descriptors, DecInt::from_fd(&fd), flags, Mode::empty())
    }

    pub(super) fn open(&self, node: u64, flags: OFlags) -> Result<OpenOut> {
        let open = |access| Ok((self.open_node(node, access)?, access));
        let (wide, asked) = (self.host_access(flags), flags & OFlags::RWMODE);
        let (fd, access) = match open(wide) {
            Err(Errno::ACCESS) if wide != asked => open(asked),
            outcome => outcome,
        }?;
        self.keep_open(node, fd, access)
    }

    pub(super) fn keep_open(&self, node: u64, fd: OwnedFd, access: OFlags) -> Result<OpenOut> {
        let file = OpenFile::new(fd, node, access);
        let mut nodes = self.nodes.lock();
        let is_directory = nodes.kind(node)? == FileType::Directory;
        nodes.opened(file.clone())?;
        drop(nodes);
        let open_flags = match self.options.cache {
            Cache::Never if !is_directory => FOPEN_DIRECT_IO,
            Cache::Never | Cache::Auto(_) => 0,
            Cache::Shared(_) if !self.has(init::VERSION_TABLE) => 0,
            _ if is_directory => FOPEN_KEEP_CACHE | FOPEN_CACHE_DIR,
            _ => FOPEN_KEEP_CACHE,
        };
        Ok(OpenOut { fh: self.files.write().insert(file) as u64, open_flags, padding: 0 })
    }

    pub(super) fn release(&self, handle: u64) -> Result<()> {
        let file = self.files.write().try_remove(handle as usize).ok_or(Errno::BADF)?;
        self.nodes.lock().closed(&file);
        self.locks.release(file);
        Ok(())
    }

    pub(super) fn read(&self, read: &IoIn, room: Writable) -> Result<usize> {
        room.limit(read.size as usize).read_at(&self.file(read.fh)?.fd, read.offset).map_err(errno)
    }

    pub(super) fn write(&self, write: &IoIn, data: Readable) -> Result<WriteOut> {
        let (file, (data, _)) =
            (self.file(write.fh)?, data.split_at(write.size as usize).ok_or(Errno::INVAL)?);
        if write.io_flags & WRITE_KILL_SUIDGID != 0 {
            self.drop_privileges(&file.fd)?;
        }
        // The guest's idea of the end is stale if others append too. Cached pages never append.
        let appends = OFlags::from_bits_retain(write.flags).contains(OFlags::APPEND)
            && write.io_flags & WRITE_CACHE == 0
            && !self.has(init::WRITEBACK_CACHE);
        let written =
            if appends { data.append_to(&file.fd) } else { data.write_at(&file.fd, write.offset) };
        self.announce(file.node, Change::Contents);
        if must_sync(write) {
            fs::fsync(&file.fd)?;
        }
        Ok(WriteOut { size: written.map_err(errno)? as u32, padding: 0 })
    }

    pub(super) fn copy_file_range(&self, copy: &CopyFileRangeIn) -> Result<WriteOut> {
        let (from, to) = (self.file(copy.fh_in)?, self.file(copy.fh_out)?);
        let CopyFileRangeIn { mut off_in, mut off_out, len, .. } = *copy;
        let (from_at, to_at, len) = (Some(&mut off_in), Some(&mut off_out), len.min(MAX_COPY));
        let copied = fs::copy_file_range(&from.fd, from_at, &to.fd, to_at, len as usize);
        self.announce(to.node, Change::Contents);
        Ok(WriteOut { size: copied? as u32, padding: 0 })
    }

    pub(super) fn fallocate(&self, range: &FallocateIn) -> Result<()> {
        let (file, mode) = (self.file(range.fh)?, FallocateFlags::from_bits_retain(range.mode));
        let outcome = fs::fallocate(&file.fd, mode, range.offset, range.length);
        self.announce(file.node, Change::Contents);
        outcome
    }

    pub(super) fn fsync(&self, sync: &FsyncIn) -> Result<()> {
        let OpenFile { fd, .. } = &*self.file(sync.fh)?;
        if sync.fsync_flags & FSYNC_FDATASYNC != 0 { fs::fdatasync(fd) } else { fs::fsync(fd) }
    }

    pub(super) fn syncfs(&self, node: u64) -> Result<()> {
        // This waits for all of the host's dirty data, so spare the guests that added none.
        if self.is_dirty.load(Relaxed) {
            fs::syncfs(self.open_node(node, OFlags::RDONLY)?)?;
        }
        Ok(())
    }

    pub(super) fn lseek(&self, seek: &LseekIn) -> Result<u64> {
        let target = match seek.whence as i32 {
            libc::SEEK_DATA => SeekFrom::Data(seek.offset),
            libc::SEEK_HOLE => SeekFrom::Hole(seek.offset),
            _ => return Err(Errno::INVAL),
        };
        fs::seek(&self.file(seek.fh)?.fd, target)
    }
}
