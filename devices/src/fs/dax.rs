//! Requests that map files into the DAX window.

use std::io;
use std::ops::Range;
use std::os::fd::AsFd;

use ringlet_state::fs::Mapping;
use ringlet_sys::warn_limited;
use rustix::fs::{self, FallocateFlags, FileType, OFlags, SeekFrom};
use rustix::io::{Errno, Result};

use super::files::OpenFile;
use super::protocol::{RemoveMappingOne, SETUPMAPPING_FLAG_WRITE, SetupMappingIn, WINDOW_REGION};
use super::saving::empty_file;
use super::server::{Server, errno};
use crate::regions::{CHUNK, Source};

/// Allocates the holes in a range that is about to be mapped for writing. If a store found the disk
/// full, the whole VM would have to stop, whereas an error here is a SIGBUS for one process.
fn reserve(file: &OpenFile, request: &SetupMappingIn) -> Result<()> {
    let size = fs::fstat(&file.fd)?.st_size as u64;
    let end = request.foffset.saturating_add(request.len.min(CHUNK)).min(size);
    let hole = fs::seek(&file.fd, SeekFrom::Hole(request.foffset)).unwrap_or(end);
    if hole >= end {
        return Ok(());
    }
    match fs::fallocate(&file.fd, FallocateFlags::KEEP_SIZE, hole, end - hole) {
        Err(error @ (Errno::NOSPC | Errno::DQUOT)) => Err(error),
        _ => Ok(()),
    }
}

impl Server {
    fn map_window(&self, start: u64, len: u64, source: Option<Source>) -> Result<()> {
        let mapper = self.mapper.as_ref().ok_or(Errno::NOSYS)?;
        let size = self.options.window_size().ok_or(Errno::NOSYS)?;
        let range = start..start.saturating_add(len);
        if len == 0 || range.end > size || !(start | len).is_multiple_of(CHUNK) {
            return Err(Errno::INVAL);
        }
        self.mappings.lock().remove(range.clone());
        mapper.map(WINDOW_REGION, range, source).map_err(errno)
    }

    pub(super) fn set_up_mapping(&self, node: u64, request: &SetupMappingIn) -> Result<()> {
        let writable = request.flags & SETUPMAPPING_FLAG_WRITE != 0;
        let access = if writable { OFlags::RDWR } else { OFlags::RDONLY };
        // Linux sends no file handle. Prefer a file that is already open, which works even if its
        // mode has changed since.
        let nodes = self.nodes.lock();
        if nodes.kind(node)? != FileType::RegularFile {
            return Err(Errno::INVAL);
        }
        let mut open_files = nodes.get(node)?.open_files.iter();
        let open = open_files.find(|file| [access, OFlags::RDWR].contains(&file.access)).cloned();
        drop(nodes);
        let file = match open {
            Some(file) => file,
            None => OpenFile::new(self.open_node(node, access)?, node, access),
        };
        if writable {
            self.before_write(&file)?;
            reserve(&file, request)?;
        }
        let source = Source { file: file.fd.as_fd(), offset: request.foffset, writable };
        self.map_window(request.moffset, request.len, Some(source))?;
        let SetupMappingIn { moffset, foffset, len, .. } = *request;
        let mapping = Mapping { node, shift: foffset.wrapping_sub(moffset), writable };
        self.mappings.lock().insert(moffset..moffset + len, mapping);
        Ok(())
    }

    /// Restores a saved mapping.
    pub(super) fn remap(&self, range: Range<u64>, mapping: Mapping) -> io::Result<()> {
        let moffset = range.start;
        let len = range.end.saturating_sub(range.start);
        let request = SetupMappingIn {
            moffset,
            len,
            foffset: moffset.wrapping_add(mapping.shift),
            flags: if mapping.writable { SETUPMAPPING_FLAG_WRITE } else { 0 },
            ..Default::default()
        };
        if let Err(error) = self.set_up_mapping(mapping.node, &request) {
            warn_limited!("the guest loses a shared file that it had mapped: {error}");
            // A guest survives an access past the end of a mapped file, but not an access to an
            // unmapped part of the window.
            let empty = empty_file()?;
            let source = Source { file: empty.as_fd(), offset: 0, writable: true };
            self.map_window(moffset, len, Some(source))?;
            self.mappings.lock().insert(range, mapping);
        }
        Ok(())
    }

    pub(super) fn remove_mapping(&self, range: &RemoveMappingOne) -> Result<()> {
        self.map_window(range.moffset, range.len, None)
    }

    pub(super) fn unmap_window(&self) {
        if !self.mappings.lock().is_empty() {
            // This fails if the VMM has exited, and then there is no window to unmap.
            let _ = self.map_window(0, self.options.window_size().unwrap_or(0), None);
        }
    }
}
