//! Finds a file that the host has moved, by its identity.
//!
//! `open_by_handle_at` would find it at once, but needs privilege, and could lead out of the share.

use std::os::fd::OwnedFd;

use rustix::fs::{self, Dir, FileType, Mode, OFlags};

use super::{FileId, FsKind, open_path, stat};

/// How deep a search goes. Each level holds two file descriptors.
const MAX_DEPTH: usize = 32;

pub(super) struct Search {
    pub(super) wanted: FileId,
    pub(super) fs_kind: FsKind,
    /// How many more directory entries may be read.
    pub(super) budget: usize,
}

impl Search {
    /// Searches below each of the file's former `ancestors`, nearest first.
    pub(super) fn run<'a>(
        mut self,
        ancestors: impl IntoIterator<Item = &'a OwnedFd>,
    ) -> Option<OwnedFd> {
        let mut searched = None;
        for ancestor in ancestors {
            let Ok(attributes) = stat(ancestor, c"") else { continue };
            if let Some(file) = self.search_below(ancestor, searched, MAX_DEPTH) {
                return Some(file);
            }
            searched = Some(FileId::of(&attributes));
        }
        None
    }

    fn search_below(
        &mut self,
        directory: &OwnedFd,
        searched: Option<FileId>,
        depth: usize,
    ) -> Option<OwnedFd> {
        let mount = stat(directory, c"").ok()?.stx_mnt_id;
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let entries = Dir::new(fs::openat(directory, c".", flags, Mode::empty()).ok()?).ok()?;
        let mut subdirectories = Vec::new();
        for entry in entries.map_while(Result::ok) {
            self.budget = self.budget.checked_sub(1)?;
            let name = entry.file_name();
            let may_be_directory =
                matches!(entry.file_type(), FileType::Directory | FileType::Unknown);
            // On overlayfs, a directory's `d_ino` may differ from its `st_ino`, so open every
            // directory.
            if name == c"."
                || name == c".."
                || !may_be_directory && entry.ino() != self.wanted.inode
            {
                continue;
            }
            let Ok(file) = open_path(directory, name) else { continue };
            let Ok(attributes) = stat(&file, c"") else { continue };
            if self.wanted.matches(&attributes, self.fs_kind) {
                return Some(file);
            }
            // A rename can't have moved the file to another mount.
            if attributes.stx_mnt_id == mount && Some(FileId::of(&attributes)) != searched {
                subdirectories.push(name.to_owned());
            }
        }
        let depth = depth.checked_sub(1)?;
        subdirectories.iter().find_map(|name| {
            let subdirectory = open_path(directory, name).ok()?;
            self.search_below(&subdirectory, None, depth)
        })
    }
}
