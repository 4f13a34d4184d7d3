//! Requests on open files.

use std::os::fd::{IntoRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::Relaxed};

use ringlet_virtqueue::{Readable, Writable};
use rustix::fs::{self, Access, FallocateFlags, FileType, Mode, OFlags, SeekFrom};
use rustix::io::{Errno, Result};
use rustix::path::DecInt;

use super::protocol::*;
use super::server::{Server, errno};

/// The most bytes of one `COPY_FILE_RANGE`. The reply has 32 bits for the count, and stopping the
/// device waits for the copy.
const MAX_COPY: u64 = 1 << 30;

pub(super) struct OpenFile {
    pub(super) fd: Arc<OwnedFd>,
    pub(super) node: u64,
    /// The flags with which the host has the file open. They include `O_APPEND` only for an
    /// append-only file.
    pub(super) access: OFlags,
    /// The type of the `flock` on this open file, as `F_RDLCK`, `F_WRLCK` or `F_UNLCK`.
    pub(super) flock: AtomicI32,
    /// Whether the file may have setuid bits or capabilities, which the first write must remove.
    pub(super) may_be_privileged: AtomicBool,
}

impl OpenFile {
    pub(super) fn new(fd: impl Into<Arc<OwnedFd>>, node: u64, access: OFlags) -> Arc<Self> {
        Arc::new(Self {
            fd: fd.into(),
            node,
            access,
            flock: libc::F_UNLCK.into(),
            may_be_privileged: true.into(),
        })
    }
}

/// Linux leaves it to the server to sync a direct write. For a cached write, Linux sends `FSYNC`.
pub(super) fn must_sync(write: &IoIn) -> bool {
    write.flags & libc::O_DSYNC as u32 != 0 && write.io_flags & (WRITE_CACHE | WRITE_MORE) == 0
}

/// Closes `fd` and, unlike dropping it, reports the error.
#[allow(unsafe_code)]
fn close(fd: OwnedFd) -> Result<()> {
    // SAFETY: the file descriptor was owned, and nothing uses it after this.
    unsafe { rustix::io::try_close(fd.into_raw_fd()) }
}

impl Server {
    pub(super) fn fd(&self, node: u64) -> Result<Arc<OwnedFd>> {
        self.nodes.lock().fd(node)
    }

    pub(super) fn file(&self, handle: u64) -> Result<Arc<OpenFile>> {
        self.files.read().get(handle as usize).cloned().ok_or(Errno::BADF)
    }

    /// The access mode with which the host must open a file. The guest's kernel handles the other
    /// flags.
    pub(super) fn host_access(&self, guest: OFlags) -> OFlags {
        // To cache a partial page, the guest reads the rest of the page. A DAX write needs read
        // access too.
        let reads = self.has_feature(init::WRITEBACK_CACHE) || self.options.window.is_some();
        match guest & OFlags::RWMODE {
            OFlags::WRONLY if reads => OFlags::RDWR,
            mode => mode,
        }
    }

    pub(super) fn open_node(&self, node: u64, access: OFlags) -> Result<OwnedFd> {
        // The guest's kernel opens devices and pipes itself. Opening one here would reach the
        // host's, and might block.
        if !matches!(self.nodes.lock().kind(node)?, FileType::RegularFile | FileType::Directory) {
            return Err(Errno::PERM);
        }
        if access != OFlags::RDONLY {
            self.begin_change()?;
            self.check_access(node, Access::WRITE_OK)?;
        }
        if access & OFlags::RWMODE != OFlags::WRONLY {
            self.check_access(node, Access::READ_OK)?;
        }
        let fd = self.fd(node)?;
        let flags = access | OFlags::CLOEXEC;
        self.with_owner_access(&[&fd], || {
            fs::openat(&self.root.fd_directory, DecInt::from_fd(&fd), flags, Mode::empty())
        })
    }

    pub(super) fn open(&self, node: u64, flags: OFlags) -> Result<OpenOut> {
        if self.is_layer() {
            self.before_open_in_layer(node)?;
        }
        let open = |access| Ok((self.open_node(node, access)?, access));
        let wide = self.host_access(flags);
        let asked = flags & OFlags::RWMODE;
        let (fd, access) = match open(wide) {
            Err(Errno::ACCESS) if wide != asked => open(asked),
            // The file may be append-only.
            Err(Errno::PERM) if flags.contains(OFlags::APPEND) => open(asked | OFlags::APPEND),
            result => result,
        }?;
        self.add_handle(OpenFile::new(fd, node, access), flags)
    }

    pub(super) fn add_handle(&self, file: Arc<OpenFile>, asked: OFlags) -> Result<OpenOut> {
        let open_flags = self.open_flags(&file, asked)?;
        self.nodes.lock().opened(file.clone())?;
        self.watch_size(&file);
        let node = file.node;
        let fh = self.files.write().insert(file) as u64;
        if let Some(merger) = self.page_merger()
            && asked & OFlags::RWMODE == OFlags::RDWR
            && open_flags & FOPEN_DIRECT_IO != 0
        {
            merger.opened(node, fh);
        }
        Ok(OpenOut { fh, open_flags, padding: 0 })
    }

    /// Serves `FLUSH`, which the guest sends when a process closes a file descriptor.
    pub(super) fn flush(&self, flush: &FlushIn) -> Result<()> {
        let file = self.file(flush.fh)?;
        self.locks.end_owner(file.node, flush.lock_owner);
        if file.access == OFlags::RDONLY {
            return Ok(());
        }
        // NFS and others report a failed write only at `close`. Closing a duplicate gets that error
        // too.
        let duplicate = rustix::io::fcntl_dupfd_cloexec(&file.fd, 0)?;
        close(duplicate)
    }

    pub(super) fn release(&self, handle: u64) -> Result<()> {
        self.appends.forget(handle);
        if let Some(merger) = self.page_merger() {
            merger.closed(self.file(handle)?.node, handle);
        }
        let file = self.files.write().try_remove(handle as usize).ok_or(Errno::BADF)?;
        if let Some(watcher) = self.size_watcher() {
            watcher.closed(&file);
        }
        let was_last = self.nodes.lock().closed(&file);
        self.locks.release(file, was_last);
        Ok(())
    }

    /// With virtual owners, makes sure that what the guest writes gets no privilege on the host.
    pub(super) fn before_write(&self, file: &OpenFile) -> Result<()> {
        if self.has_virtual_owners() && file.may_be_privileged.load(Relaxed) {
            let parent = self.nodes.lock().get(file.node)?.parent;
            self.make_setid_virtual(&file.fd, parent)?;
            self.drop_capabilities(&file.fd);
            file.may_be_privileged.store(false, Relaxed);
        }
        Ok(())
    }

    pub(super) fn read(&self, read: &IoIn, out: Writable) -> Result<usize> {
        let file = self.file(read.fh)?;
        let out = out.limit(read.size as usize);
        // Linux names a lock owner in each read that bypasses its page cache.
        if read.io_flags & READ_LOCKOWNER == 0
            && let Some(merger) = self.page_merger()
            && let Some(result) = merger.read(&file, read.offset, out)
        {
            return result;
        }
        out.read_at(&file.fd, read.offset).map_err(errno)
    }

    pub(super) fn write(&self, write: &IoIn, data: Readable) -> Result<WriteOut> {
        let file = self.file(write.fh)?;
        let (data, _) = data.split_at(write.size as usize).ok_or(Errno::INVAL)?;
        if write.io_flags & WRITE_KILL_SUIDGID != 0 {
            self.drop_privileges(file.node)?;
        }
        self.before_write(&file)?;
        // The guest's offset is stale if others append too. A writeback from the page cache never
        // appends.
        let appends = OFlags::from_bits_retain(write.flags).contains(OFlags::APPEND)
            && write.io_flags & WRITE_CACHE == 0
            && !self.has_feature(init::WRITEBACK_CACHE);
        let written = if appends {
            self.appends.write(&file, write, data)
        } else if file.access.contains(OFlags::APPEND) {
            // The host would append the data, whatever the offset, and report success.
            return Err(Errno::PERM);
        } else if write.io_flags & WRITE_CACHE != 0
            && let Some(merger) = self.page_merger()
            && let Some(result) = merger.write(&file, write.offset, data)
        {
            result?;
            Ok(data.len())
        } else {
            data.write_at(&file.fd, write.offset)
        };
        let written = written.map_err(errno)?;
        if let Some(watcher) = self.size_watcher() {
            let end = write.offset.saturating_add(written as u64);
            watcher.resized_by_guest(file.node, |size| size.max(end));
        }
        Ok(WriteOut { size: written as u32, padding: 0 })
    }

    pub(super) fn copy_file_range(&self, copy: &CopyFileRangeIn) -> Result<WriteOut> {
        let from = self.file(copy.fh_in)?;
        let to = self.file(copy.fh_out)?;
        self.before_write(&to)?;
        let CopyFileRangeIn { mut off_in, mut off_out, len, .. } = *copy;
        let len = len.min(MAX_COPY) as usize;
        let copied =
            fs::copy_file_range(&from.fd, Some(&mut off_in), &to.fd, Some(&mut off_out), len)?;
        Ok(WriteOut { size: copied as u32, padding: 0 })
    }

    pub(super) fn fallocate(&self, range: &FallocateIn) -> Result<()> {
        let file = self.file(range.fh)?;
        let mode = FallocateFlags::from_bits_retain(range.mode);
        self.before_write(&file)?;
        let fallocate = || fs::fallocate(&file.fd, mode, range.offset, range.length);
        if mode.intersects(FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE) {
            let end = range.offset.saturating_add(range.length);
            return self.zero_range(&file, range.offset..end, fallocate);
        }
        fallocate()
    }

    pub(super) fn fsync(&self, sync: &FsyncIn) -> Result<()> {
        let file = self.file(sync.fh)?;
        if sync.fsync_flags & FSYNC_FDATASYNC != 0 {
            fs::fdatasync(&file.fd)
        } else {
            fs::fsync(&file.fd)
        }
    }

    pub(super) fn syncfs(&self, node: u64) -> Result<()> {
        // `syncfs` waits for all of the host's dirty data, so skip it for a guest that has written
        // nothing.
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
