//! Finds a file that the host has moved, by its identity.
//!
//! `open_by_handle_at` would do that at once, but it takes privilege, and leads out of the share.

use std::os::fd::OwnedFd;

use rustix::fs::{self, Dir, FileType, Mode, OFlags};

use super::{Backing, Identity, open_path, stat};

/// Each level holds two file descriptors.
const MAX_DEPTH: usize = 32;

pub(super) struct Search {
    pub(super) wanted: Identity,
    pub(super) backing: Backing,
    /// How many more directory entries may be read.
    pub(super) budget: usize,
}

impl Search {
    /// Looks below each of the file's former `ancestors`, which begin with the nearest.
    pub(super) fn run<'a>(
        mut self,
        ancestors: impl IntoIterator<Item = &'a OwnedFd>,
    ) -> Option<OwnedFd> {
        let mut searched = None;
        for ancestor in ancestors {
            let Ok(about) = stat(ancestor, c"") else { continue };
            if let Some(file) = self.below(ancestor, searched, MAX_DEPTH) {
                return Some(file);
            }
            searched = Some(Identity::of(&about));
        }
        None
    }

    fn below(
        &mut self,
        directory: &OwnedFd,
        searched: Option<Identity>,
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
            // On an overlay, a listing may have another number for a directory than `stat` has.
            if name == c"."
                || name == c".."
                || !may_be_directory && entry.ino() != self.wanted.inode
            {
                continue;
            }
            let Ok(file) = open_path(directory, name) else { continue };
            let Ok(about) = stat(&file, c"") else { continue };
            if self.wanted.matches(&about, self.backing) {
                return Some(file);
            }
            // No rename leads to another mount.
            if about.stx_mnt_id == mount && Some(Identity::of(&about)) != searched {
                subdirectories.push(name.to_owned());
            }
        }
        let depth = depth.checked_sub(1)?;
        subdirectories.iter().find_map(|name| {
            let subdirectory = open_path(directory, name).ok()?;
            self.below(&subdirectory, None, depth)
        })
    }
}
