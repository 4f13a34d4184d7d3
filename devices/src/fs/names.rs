//! Requests that find, move and remove directory entries.

use std::ffi::CStr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{self, Access, AtFlags, FileType, RenameFlags};
use rustix::io::{Errno, Result};
use rustix::path::DecInt;

use super::moved_directories::IfMoved;
use super::nodes::{Found, Identity, Nodes, Place, kind, open_path, stat};
use super::protocol::{ATTR_DAX, ATTR_SUBMOUNT, Attr, EntryOut, Rename2In, init};
use super::server::Server;
use super::versions::Validity;

pub(super) fn entry_out(nodeid: u64, attr: Attr, of_name: Validity, of_attr: Validity) -> EntryOut {
    let Validity(entry_valid, entry_valid_nsec) = of_name;
    let Validity(attr_valid, attr_valid_nsec) = of_attr;
    EntryOut {
        nodeid,
        generation: 0,
        entry_valid,
        attr_valid,
        entry_valid_nsec,
        attr_valid_nsec,
        attr,
    }
}

/// The entry `name` of `directory`, whose node is `parent`.
pub(super) fn find<'a>(directory: &Arc<OwnedFd>, parent: u64, name: &'a CStr) -> Result<Found<'a>> {
    let place = Place::Entry(directory.clone(), name.into());
    Ok(Found { stat: stat(directory, name)?, place, parent })
}

impl Server {
    /// Tells the guest of an entry. `validity` was taken for its directory before it was `found`.
    pub(super) fn entry(&self, found: &Found, name: &CStr, validity: Validity) -> Result<EntryOut> {
        if let Some(entry) = self.outdated_entry(found.parent, name, Some(&found.stat)) {
            return Ok(entry);
        }
        let known = self.nodes.lock().named(found.parent, name);
        let mut attr = self.attr_of_node(found, known);
        let mut nodes = self.nodes.lock();
        let id = nodes.remember(found, name)?;
        let node = nodes.get(id)?;
        if self.has(init::SUBMOUNTS) && nodes.is_submount(node) {
            attr.flags |= ATTR_SUBMOUNT;
        }
        if self.needs_dax(node) {
            attr.flags |= ATTR_DAX;
        }
        if validity.version().is_none_or(|version| nodes.last_events > version) {
            // Its directory has no watch, or another queue may have passed over an event for it.
            nodes.leave_name(id);
        }
        let of_file = self.note(&mut nodes, id, attr, validity)?;
        drop(nodes);
        Ok(match kind(&found.stat) {
            FileType::Directory if validity.version().is_some() && !self.is_watched(id) => {
                entry_out(id, attr, validity, Validity::NONE)
            }
            FileType::Directory => entry_out(id, attr, validity, validity),
            // A lookup at each use also keeps a name on record that leads to a hard-linked file.
            _ => entry_out(id, attr, of_file, of_file),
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
            // Node 0 lets the guest remember that there is no such name.
            None if error == Errno::NOENT && validity.version().is_some() => {
                Ok(entry_out(0, Attr::default(), validity, Validity::NONE))
            }
            None => Err(error),
        }
    }

    /// Keeps the file open, so that the request that follows finds it even if the host replaces
    /// it in between.
    fn open_entry(
        &self,
        parent: u64,
        name: &CStr,
        validity: Validity,
        if_moved: IfMoved,
    ) -> Result<EntryOut> {
        self.check_access(parent, Access::EXEC_OK)?;
        let directory = self.fd(parent)?;
        let found = find(&directory, parent, name)?;
        if self.may_need_alias(&found, name) {
            match if_moved {
                IfMoved::Defer => return Err(Errno::AGAIN),
                IfMoved::AskAgent { thread } if self.agent.is_renaming(thread) => {
                    return self.alias_entry(&found, name);
                }
                IfMoved::AskAgent { .. } | IfMoved::Proceed => {}
            }
        }
        let nodes = self.nodes.lock();
        let known = nodes.named(parent, name).and_then(|id| nodes.get(id).ok());
        let is_open = known.is_some_and(|node| node.is_file(&found.stat) && node.fd().is_some());
        drop(nodes);
        if is_open {
            return self.entry(&found, name, validity);
        }
        let fd = match open_path(&directory, name) {
            // A lookup that fails would have the guest unmount what is below the name.
            Err(Errno::MFILE | Errno::NFILE) => return self.entry(&found, name, validity),
            outcome => Arc::new(outcome?),
        };
        let found = Found { stat: stat(&fd, c"")?, ..found };
        let entry = self.entry(&found, name, validity)?;
        let mut nodes = self.nodes.lock();
        if nodes.get(entry.nodeid).is_ok_and(|node| node.identity == Identity::of(&found.stat)) {
            // If the file is refused, so is each request for it.
            let _ = nodes.keep(entry.nodeid, fd);
        }
        Ok(entry)
    }

    pub(super) fn link(&self, node: u64, parent: u64, name: &CStr) -> Result<EntryOut> {
        self.check_access(node, Access::READ_OK | Access::WRITE_OK)?;
        self.check_entry(parent, name)?;
        let (file, directory) = (self.fd(node)?, self.fd(parent)?);
        self.before_entering(&self.look_at(node)?, &directory);
        // This follows the link in /proc, and stops there even if the file is a symbolic link.
        let (from, flags) = (&self.root.descriptors, AtFlags::SYMLINK_FOLLOW);
        self.as_owner(&[&directory], || {
            fs::linkat(from, DecInt::from_fd(&file), &directory, name, flags)
        })?;
        self.catch_up();
        self.nodes.lock().leave_name(node);
        let validity = self.validity(parent);
        self.entry(&find(&directory, parent, name)?, name, validity)
    }

    pub(super) fn remove(&self, parent: u64, name: &CStr, flags: AtFlags) -> Result<()> {
        self.check_entry(parent, name)?;
        let directory = self.fd(parent)?;
        let removed = stat(&directory, name)?;
        let held = self.nodes.lock().before_unlink(parent, name, &removed);
        self.as_owner(&[&directory], || fs::unlinkat(&directory, name, flags))?;
        if let Some(held) = held {
            self.nodes.lock().unlinked(held);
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
        let (from, to) = (self.fd(parent)?, self.fd(target.newdir)?);
        let moved = find(&from, parent, name)?;
        let displaced = find(&to, target.newdir, new_name).ok();
        let mut travellers = Vec::new();
        if parent != target.newdir {
            travellers.push((&moved, &from, &to));
            travellers
                .extend(displaced.iter().filter(|_| is_exchange).map(|other| (other, &to, &from)));
        }
        let mut changed = vec![from.clone(), to.clone()];
        for (file, _, new_directory) in &travellers {
            self.before_entering(file, new_directory);
            // A directory that moves gets another `..`.
            if let (Place::Entry(directory, name), FileType::Directory) =
                (&file.place, kind(&file.stat))
            {
                changed.push(open_path(directory, name)?.into());
            }
        }
        // Between two links to one file, a rename does nothing.
        let is_void = displaced
            .as_ref()
            .is_some_and(|other| Identity::of(&other.stat) == Identity::of(&moved.stat));

        // Held throughout, so that no node is looked for under the name that it has just lost.
        let mut nodes = self.nodes.lock();
        let moved_id = nodes.find(parent, name, &moved.stat);
        let other = displaced.as_ref().map(|other| other.stat);
        let other_id = other.and_then(|other| nodes.find(target.newdir, new_name, &other));
        let replaced = other.filter(|_| !is_exchange && !is_void);
        let held = replaced.and_then(|other| nodes.before_unlink(target.newdir, new_name, &other));
        self.as_owner(&Vec::from_iter(changed.iter().map(|fd| &**fd)), || {
            fs::renameat_with(&from, name, &to, new_name, flags)
        })?;
        if let Some(held) = held {
            nodes.unlinked(held);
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
        for (file, old_directory, _) in travellers {
            self.drop_record(&file.stat, old_directory);
        }
        Ok(())
    }
}
