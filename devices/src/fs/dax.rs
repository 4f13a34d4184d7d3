//! Requests that map files into the DAX window.

use std::io;
use std::ops::Range;
use std::os::fd::AsFd;

use rustix::fs::{FileType, OFlags};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use super::WINDOW_REGION;
use super::protocol::{RemoveMappingOne, SETUPMAPPING_FLAG_WRITE, SetupMappingIn};
use super::saving::empty_file;
use super::server::{Server, errno};
use crate::regions::{CHUNK, Source};
use crate::warn_limited;

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
pub(super) struct Mapping {
    node: u64,
    /// The offset in the file less that in the window, wrapping.
    shift: u64,
    writable: bool,
}

impl Server {
    fn fill_window(&self, start: u64, len: u64, source: Option<Source>) -> Result<()> {
        let (mapper, size) = self.mapper.as_ref().zip(self.options.window).ok_or(Errno::NOSYS)?;
        let range @ Range { end, .. } = start..start.saturating_add(len);
        if len == 0 || end > size || !(start | len).is_multiple_of(CHUNK) {
            return Err(Errno::INVAL);
        }
        self.mappings.lock().remove(range.clone());
        mapper.map(WINDOW_REGION, range, source).map_err(errno)
    }

    pub(super) fn set_up_mapping(&self, node: u64, request: &SetupMappingIn) -> Result<()> {
        let writable = request.flags & SETUPMAPPING_FLAG_WRITE != 0;
        let access = if writable { OFlags::RDWR } else { OFlags::RDONLY };
        // Linux names no handle. But one that is open works even if the mode has changed since.
        let nodes = self.nodes.lock();
        if nodes.kind(node)? != FileType::RegularFile {
            return Err(Errno::INVAL);
        }
        let open =
            nodes.open_files(node)?.iter().find(|it| [access, OFlags::RDWR].contains(&it.access));
        let open = open.map(|file| file.fd.clone());
        drop(nodes);
        let fd = open.map_or_else(|| self.open_node(node, access).map(Into::into), Ok)?;
        let source = Source { file: fd.as_fd(), offset: request.foffset, writable };
        self.fill_window(request.moffset, request.len, Some(source))?;
        let SetupMappingIn { moffset, foffset, len, .. } = *request;
        let mapping = Mapping { node, shift: foffset.wrapping_sub(moffset), writable };
        self.mappings.lock().insert(moffset..moffset + len, mapping);
        Ok(())
    }

    /// Makes a saved mapping again.
    pub(super) fn remap(&self, range: Range<u64>, mapping: Mapping) -> io::Result<()> {
        let (moffset, len) = (range.start, range.end.saturating_sub(range.start));
        let request = SetupMappingIn {
            moffset,
            len,
            foffset: moffset.wrapping_add(mapping.shift),
            flags: if mapping.writable { SETUPMAPPING_FLAG_WRITE } else { 0 },
            ..Default::default()
        };
        if let Err(error) = self.set_up_mapping(mapping.node, &request) {
            warn_limited!("the guest loses a shared file that it had mapped: {error}");
            // A guest survives a touch of a file that has shrunk, but not of an empty window.
            let empty = empty_file()?;
            let source = Source { file: empty.as_fd(), offset: 0, writable: true };
            self.fill_window(moffset, len, Some(source))?;
            self.mappings.lock().insert(range, mapping);
        }
        Ok(())
    }

    pub(super) fn remove_mapping(&self, range: &RemoveMappingOne) -> Result<()> {
        self.fill_window(range.moffset, range.len, None)
    }

    pub(super) fn empty_window(&self) {
        // This fails if there is none, or if the VMM has gone and taken it along.
        let _ = self.fill_window(0, self.options.window.unwrap_or(0), None);
    }
}
