//! Requests on open files.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use ringlet_virtqueue::{Readable, Writable};
use rustix::fs::{self, FallocateFlags, FileType, Mode, OFlags, SeekFrom};
use rustix::io::{Errno, Result};

use super::Cache;
use super::protocol::*;
use super::server::Server;

pub(super) struct OpenFile {
    pub(super) fd: Arc<OwnedFd>,
    pub(super) node: u64,
    /// Keeps the node usable after its file is unlinked.
    _node_fd: Arc<OwnedFd>,
}

fn errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

pub(super) fn read(file: &OwnedFd, read: &IoIn, room: Writable) -> Result<usize> {
    room.limit(read.size as usize).read_at(file, read.offset).map_err(errno)
}

pub(super) fn write(
    file: &OwnedFd,
    write: &IoIn,
    data: Readable,
    writeback: bool,
) -> Result<WriteOut> {
    let (data, _) = data.split_at(write.size as usize).ok_or(Errno::INVAL)?;
    // The guest's idea of the end is stale if others append too. Cached pages never append.
    let appends = OFlags::from_bits_retain(write.flags).contains(OFlags::APPEND)
        && write.io_flags & WRITE_CACHE == 0
        && !writeback;
    let written = if appends { data.append_to(file) } else { data.write_at(file, write.offset) };
    Ok(WriteOut { size: written.map_err(errno)? as u32, padding: 0 })
}

pub(super) fn fsync(file: &OwnedFd, sync: &FsyncIn) -> Result<()> {
    if sync.fsync_flags & FSYNC_FDATASYNC != 0 { fs::fdatasync(file) } else { fs::fsync(file) }
}

impl Server {
    pub(super) fn file(&self, handle: u64) -> Result<Arc<OwnedFd>> {
        Ok(self.files.get(handle as usize).ok_or(Errno::BADF)?.fd.clone())
    }

    /// A path to exactly the file behind `fd`, for the calls that take no `O_PATH` descriptor.
    pub(super) fn path_of(&self, fd: &OwnedFd) -> String {
        format!("{}/{}", self.options.descriptor_directory, fd.as_raw_fd())
    }

    /// The open flags that the host must see. The guest's kernel deals with the others itself.
    pub(super) fn host_flags(&self, guest: OFlags) -> OFlags {
        OFlags::CLOEXEC
            | match guest & OFlags::RWMODE {
                // To cache a part of a page, the guest reads the rest of it.
                OFlags::WRONLY if self.writeback => OFlags::RDWR,
                mode => mode,
            }
    }

    pub(super) fn open_node(&mut self, node: u64, flags: OFlags) -> Result<OwnedFd> {
        // Devices and pipes are the guest's to open. Here they would be the host's, and may block.
        if !matches!(self.nodes.kind(node)?, FileType::RegularFile | FileType::Directory) {
            return Err(Errno::PERM);
        }
        if flags.intersects(OFlags::RWMODE) {
            self.begin_change()?;
        }
        let fd = self.nodes.fd(node)?;
        fs::open(self.path_of(&fd), self.host_flags(flags), Mode::empty())
    }

    pub(super) fn open(&mut self, node: u64, flags: OFlags) -> Result<OpenOut> {
        let fd = self.open_node(node, flags)?;
        self.keep_open(node, fd)
    }

    pub(super) fn keep_open(&mut self, node: u64, fd: OwnedFd) -> Result<OpenOut> {
        let open_flags = match (self.options.cache, self.nodes.kind(node)?) {
            (Cache::Never, FileType::RegularFile) => FOPEN_DIRECT_IO,
            (Cache::Never | Cache::Auto, _) => 0,
            (Cache::Always, FileType::Directory) => FOPEN_KEEP_CACHE | FOPEN_CACHE_DIR,
            (Cache::Always, _) => FOPEN_KEEP_CACHE,
        };
        let file = OpenFile { fd: fd.into(), node, _node_fd: self.nodes.fd(node)? };
        Ok(OpenOut { fh: self.files.insert(file) as u64, open_flags, padding: 0 })
    }

    pub(super) fn release(&mut self, handle: u64) -> Result<()> {
        self.files.try_remove(handle as usize).map(drop).ok_or(Errno::BADF)
    }

    pub(super) fn syncfs(&mut self) -> Result<()> {
        // This waits for all of the host's dirty data, so spare the guests that added none.
        if self.dirty {
            fs::syncfs(self.open_node(ROOT_ID, OFlags::RDONLY)?)?;
            self.dirty = false;
        }
        Ok(())
    }

    pub(super) fn fallocate(&self, range: &FallocateIn) -> Result<()> {
        let mode = FallocateFlags::from_bits_retain(range.mode);
        fs::fallocate(self.file(range.fh)?, mode, range.offset, range.length)
    }

    pub(super) fn lseek(&self, seek: &LseekIn) -> Result<u64> {
        let target = match seek.whence as i32 {
            libc::SEEK_DATA => SeekFrom::Data(seek.offset),
            libc::SEEK_HOLE => SeekFrom::Hole(seek.offset),
            _ => return Err(Errno::INVAL),
        };
        fs::seek(self.file(seek.fh)?, target)
    }
}
