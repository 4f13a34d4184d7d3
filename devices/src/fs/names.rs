//! Requests that find, move and remove directory entries.

use std::ffi::CStr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{self, Access, AtFlags, FileType, RenameFlags};
use rustix::io::{Errno, Result};
use rustix::path::DecInt;

use super::moved_directories::IfMoved;
use super::nodes::{FileId, HostFile, Location, Nodes, kind, open_path, stat};
use super::protocol::{ATTR_DAX, ATTR_SUBMOUNT, Attr, EntryOut, Rename2In, init};
use super::server::Server;
use super::versions::Validity;

impl Server {
    pub(super) fn entry_out(
        &self,
        nodeid: u64,
        attr: Attr,
        name_validity: Validity,
        attr_validity: Validity,
    ) -> EntryOut {
        let Validity(entry_valid, entry_valid_nsec) = name_validity;
        let Validity(attr_valid, attr_valid_nsec) = attr_validity;
        EntryOut {
            nodeid,
            generation: self.generation.load(Relaxed).into(),
            entry_valid,
            attr_valid,
            entry_valid_nsec,
            attr_valid_nsec,
            attr,
        }
    }
}

/// The entry `name` of `directory`, whose node is `parent`.
pub(super) fn find<'a>(
    directory: &Arc<OwnedFd>,
    parent: u64,
    name: &'a CStr,
) -> Result<HostFile<'a>> {
    let location = Location::Entry(directory.clone(), name.into());
    Ok(HostFile { stat: stat(directory, name)?, location, parent })
}

impl Server {
    /// Counts a lookup of `host_file`, and returns the reply. `validity` must have been obtained for
    /// the directory before the file was examined.
    pub(super) fn entry(
        &self,
        host_file: &HostFile,
        name: &CStr,
        validity: Validity,
    ) -> Result<EntryOut> {
        if let Some(entry) = self.outdated_entry(host_file.parent, name, Some(&host_file.stat)) {
            return Ok(entry);
        }
        let known = self.nodes.lock().named(host_file.parent, name);
        let mut attr = self.attr_of_node(host_file, known);
        let mut nodes = self.nodes.lock();
        let id = nodes.add_lookup(host_file, name)?;
        let node = nodes.get(id)?;
        if self.has_feature(init::SUBMOUNTS) && nodes.is_submount(node) {
            attr.flags |= ATTR_SUBMOUNT;
        }
        if self.needs_dax(node) {
            attr.flags |= ATTR_DAX;
        }
        if validity.version().is_none_or(|version| nodes.last_events_version > version) {
            // The directory has no watch, or another queue may have consumed an event for this
            // name.
            nodes.mark_name_unverified(id);
        }
        let file_validity = self.record_attr(&mut nodes, id, attr, validity)?;
        drop(nodes);
        Ok(match kind(&host_file.stat) {
            FileType::Directory if validity.version().is_some() && !self.is_watched(id) => {
                self.entry_out(id, attr, validity, Validity::NONE)
            }
            FileType::Directory => self.entry_out(id, attr, validity, validity),
            // A file's name expires with its attributes. For a hard-linked file that means a lookup
            // at each use, which keeps the recorded name valid.
            _ => self.entry_out(id, attr, file_validity, file_validity),
        })
    }

    pub(super) fn lookup(&self, parent: u64, name: &CStr, if_moved: IfMoved) -> Result<EntryOut> {
        let validity = self.validity(parent);
        let error = match self.open_entry(parent, name, validity, if_moved) {
            Ok(entry) => return Ok(entry),
            Err(error) => error,
        };
        match self.outdated_entry(parent, name, None) {
            Some(entry) => Ok(entry),
            // Node 0 lets the guest cache a negative dentry.
            None if error == Errno::NOENT && validity.version().is_some() => {
                Ok(self.entry_out(0, Attr::default(), validity, Validity::NONE))
            }
            None => Err(error),
        }
    }

    /// Looks a name up and keeps the file open, so that the next request finds the file even if the
    /// host replaces it in between.
    fn open_entry(
        &self,
        parent: u64,
        name: &CStr,
        validity: Validity,
        if_moved: IfMoved,
    ) -> Result<EntryOut> {
        self.check_access(parent, Access::EXEC_OK)?;
        let directory = self.fd(parent)?;
        let host_file = find(&directory, parent, name)?;
        if self.may_need_alias(&host_file, name) {
            match if_moved {
                IfMoved::Defer => return Err(Errno::AGAIN),
                IfMoved::AskAgent { thread } if self.agent.is_renaming(thread) => {
                    return self.alias_entry(&host_file, name);
                }
                IfMoved::AskAgent { .. } | IfMoved::Proceed => {}
            }
        }
        let nodes = self.nodes.lock();
        let known = nodes.named(parent, name).and_then(|id| nodes.get(id).ok());
        let is_open =
            known.is_some_and(|node| node.is_file(&host_file.stat) && node.fd().is_some());
        drop(nodes);
        if is_open {
            return self.entry(&host_file, name, validity);
        }
        let fd = match open_path(&directory, name) {
            // A failed lookup would make the guest unmount whatever is below the name.
            Err(Errno::MFILE | Errno::NFILE) => return self.entry(&host_file, name, validity),
            result => Arc::new(result?),
        };
        let host_file = HostFile { stat: stat(&fd, c"")?, ..host_file };
        let entry = self.entry(&host_file, name, validity)?;
        let mut nodes = self.nodes.lock();
        if nodes.get(entry.nodeid).is_ok_and(|node| node.file_id == FileId::of(&host_file.stat)) {
            // This fails for a file on procfs, and so will each request for the file.
            let _ = nodes.cache_fd(entry.nodeid, fd);
        }
        Ok(entry)
    }

    pub(super) fn link(&self, node: u64, parent: u64, name: &CStr) -> Result<EntryOut> {
        self.check_access(node, Access::READ_OK | Access::WRITE_OK)?;
        self.check_entry(parent, name)?;
        let file = self.fd(node)?;
        let directory = self.fd(parent)?;
        self.prepare_new_link(&self.stat_node(node)?, &directory);
        // This follows the link in /proc, and stops there even if the file itself is a symbolic
        // link.
        let from = &self.root.fd_directory;
        let flags = AtFlags::SYMLINK_FOLLOW;
        self.with_owner_access(&[&directory], || {
            fs::linkat(from, DecInt::from_fd(&file), &directory, name, flags)
        })?;
        self.sync_version_table();
        self.nodes.lock().mark_name_unverified(node);
        let validity = self.validity(parent);
        self.entry(&find(&directory, parent, name)?, name, validity)
    }

    pub(super) fn remove(&self, parent: u64, name: &CStr, flags: AtFlags) -> Result<()> {
        self.check_entry(parent, name)?;
        let directory = self.fd(parent)?;
        let removed = stat(&directory, name)?;
        let pending = self.nodes.lock().before_unlink(parent, name, &removed);
        self.with_owner_access(&[&directory], || fs::unlinkat(&directory, name, flags))?;
        if let Some(pending) = pending {
            self.nodes.lock().unlinked(pending);
        }
        self.drop_record_of_deleted(&removed, &directory);
        Ok(())
    }

    pub(super) fn rename(
        &self,
        parent: u64,
        name: &CStr,
        target: &Rename2In,
        new_name: &CStr,
    ) -> Result<()> {
        self.check_entry(parent, name)?;
        self.check_entry(target.newdir, new_name)?;
        let flags = RenameFlags::from_bits_retain(target.flags);
        let is_exchange = flags.contains(RenameFlags::EXCHANGE);
        let from = self.fd(parent)?;
        let to = self.fd(target.newdir)?;
        let moved = find(&from, parent, name)?;
        let displaced = find(&to, target.newdir, new_name).ok();
        let mut changing_parent = Vec::new();
        if parent != target.newdir {
            changing_parent.push((&moved, &from, &to));
            if is_exchange && let Some(other) = &displaced {
                changing_parent.push((other, &to, &from));
            }
        }
        let mut changed = vec![from.clone(), to.clone()];
        for (file, _, new_directory) in &changing_parent {
            self.prepare_new_link(file, new_directory);
            // Moving a directory changes its `..` entry, which takes write permission.
            if let (Location::Entry(directory, name), FileType::Directory) =
                (&file.location, kind(&file.stat))
            {
                changed.push(open_path(directory, name)?.into());
            }
        }
        // Between two links to one file, a rename does nothing.
        let is_no_op = displaced
            .as_ref()
            .is_some_and(|other| FileId::of(&other.stat) == FileId::of(&moved.stat));

        // Hold the lock across the rename, so that no other queue reopens a node by its old name.
        let mut nodes = self.nodes.lock();
        let moved_id = nodes.find(parent, name, &moved.stat);
        let other = displaced.as_ref().map(|other| other.stat);
        let other_id = other.and_then(|other| nodes.find(target.newdir, new_name, &other));
        let replaced = other.filter(|_| !is_exchange && !is_no_op);
        let pending =
            replaced.and_then(|other| nodes.before_unlink(target.newdir, new_name, &other));
        self.with_owner_access(&Vec::from_iter(changed.iter().map(|fd| &**fd)), || {
            fs::renameat_with(&from, name, &to, new_name, flags)
        })?;
        if let Some(pending) = pending {
            nodes.unlinked(pending);
        }
        // If the guest has renamed an alias, the directory's own dentry has stayed where it was.
        let has_dentry_in = |nodes: &Nodes, id, parent| {
            nodes.is_child(id, parent) || nodes.kind(id) != Ok(FileType::Directory)
        };
        if let Some(id) = moved_id
            && has_dentry_in(&nodes, id, parent)
        {
            nodes.moved(id, target.newdir, new_name);
        }
        if let Some(id) = other_id
            && is_exchange
            && has_dentry_in(&nodes, id, target.newdir)
        {
            nodes.moved(id, parent, name);
        }
        drop(nodes);

        if let Some(replaced) = replaced {
            self.drop_record_of_deleted(&replaced, &to);
        }
        for (file, old_directory, _) in changing_parent {
            self.drop_record(&file.stat, old_directory);
        }
        Ok(())
    }
}
