//! Requests that find, make, move and remove directory entries.

use std::ffi::CStr;
use std::os::fd::OwnedFd;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result};

use super::attributes::set_owner;
use super::nodes::{kind, open_path, stat};
use super::protocol::{CreateIn, CreateOut, EntryOut, InHeader, Rename2In};
use super::server::Server;

/// New files start without setuid and setgid bits, which follow once they have their owner.
fn initial(mode: u32) -> Mode {
    Mode::from_raw_mode(mode) - Mode::SUID - Mode::SGID
}

impl Server {
    pub(super) fn lookup(&mut self, parent: u64, name: &CStr) -> Result<EntryOut> {
        let stat = stat(self.nodes.fd(parent)?, name)?;
        let id = self.nodes.remember(parent, name, &stat)?;
        Ok(self.entry(id, &stat))
    }

    pub(super) fn mkdir(&mut self, caller: &InHeader, name: &CStr, mode: u32) -> Result<EntryOut> {
        let parent = self.nodes.fd(caller.nodeid)?;
        fs::mkdirat(&parent, name, initial(mode))?;
        self.adopt(caller, name, &open_path(&parent, name)?, mode)
    }

    pub(super) fn mknod(&mut self, caller: &InHeader, name: &CStr, mode: u32) -> Result<EntryOut> {
        let kind = FileType::from_raw_mode(mode);
        // A device node would open the host's hardware to whoever can reach the directory.
        if !matches!(kind, FileType::RegularFile | FileType::Fifo | FileType::Socket) {
            return Err(Errno::PERM);
        }
        let parent = self.nodes.fd(caller.nodeid)?;
        fs::mknodat(&parent, name, kind, initial(mode), 0)?;
        self.adopt(caller, name, &open_path(&parent, name)?, mode)
    }

    pub(super) fn symlink(
        &mut self,
        caller: &InHeader,
        name: &CStr,
        to: &CStr,
    ) -> Result<EntryOut> {
        let parent = self.nodes.fd(caller.nodeid)?;
        fs::symlinkat(to, &parent, name)?;
        self.adopt(caller, name, &open_path(&parent, name)?, 0)
    }

    pub(super) fn create(
        &mut self,
        caller: &InHeader,
        name: &CStr,
        create: &CreateIn,
    ) -> Result<CreateOut> {
        let asked = OFlags::from_bits_retain(create.flags);
        let flags = self.host_flags(asked) | OFlags::CREATE | OFlags::EXCL;
        let file =
            match fs::openat(self.nodes.fd(caller.nodeid)?, name, flags, initial(create.mode)) {
                // Someone else made it first. Have the guest look it up and check its permissions.
                Err(Errno::EXIST) if !asked.contains(OFlags::EXCL) => Err(Errno::STALE),
                result => result,
            }?;
        let entry = self.adopt(caller, name, &file, create.mode)?;
        let open = self.keep_open(entry.nodeid, file);
        Ok(CreateOut { entry, open: open.inspect_err(|_| self.nodes.forget(entry.nodeid, 1))? })
    }

    /// Gives a new file the owner and mode that the guest's kernel would have given it.
    fn adopt(
        &mut self,
        caller: &InHeader,
        name: &CStr,
        file: &OwnedFd,
        mode: u32,
    ) -> Result<EntryOut> {
        let mut new = stat(file, c"")?;
        if self.is_root && (new.stx_uid, new.stx_gid) != (caller.uid, caller.gid) {
            let parent = stat(self.nodes.fd(caller.nodeid)?, c"")?;
            let inherits_group = Mode::from_raw_mode(parent.stx_mode.into()).contains(Mode::SGID);
            match set_owner(file, Some(caller.uid), (!inherits_group).then_some(caller.gid)) {
                // Root in a user namespace, or on a network file system, can't give files away.
                Ok(()) | Err(Errno::PERM | Errno::INVAL) => new = stat(file, c"")?,
                Err(errno) => return Err(errno),
            }
        }
        // The guest has applied its umask, and ours must not apply on top.
        let has = Mode::from_raw_mode(new.stx_mode.into());
        let missing = Mode::from_raw_mode(mode) - has;
        if kind(&new) != FileType::Symlink
            && !missing.is_empty()
            && fs::chmod(self.path_of(file), has | missing).is_ok()
        {
            new = stat(file, c"")?;
        }
        let id = self.nodes.remember(caller.nodeid, name, &new)?;
        Ok(self.entry(id, &new))
    }

    pub(super) fn link(&mut self, node: u64, parent: u64, name: &CStr) -> Result<EntryOut> {
        let (file, directory) = (self.nodes.fd(node)?, self.nodes.fd(parent)?);
        // This follows the link in /proc, and stops there even if the file is a symbolic link.
        fs::linkat(fs::CWD, self.path_of(&file), directory, name, AtFlags::SYMLINK_FOLLOW)?;
        self.lookup(parent, name)
    }

    pub(super) fn remove(&mut self, parent: u64, name: &CStr, flags: AtFlags) -> Result<()> {
        let parent = self.nodes.fd(parent)?;
        let removed = stat(&parent, name)?;
        fs::unlinkat(&parent, name, flags)?;
        self.nodes.unlinked(&removed);
        Ok(())
    }

    pub(super) fn rename(
        &mut self,
        parent: u64,
        name: &CStr,
        target: &Rename2In,
        new_name: &CStr,
    ) -> Result<()> {
        let flags = RenameFlags::from_bits_retain(target.flags);
        let (from, to) = (self.nodes.fd(parent)?, self.nodes.fd(target.newdir)?);
        let (moved, displaced) = (stat(&from, name)?, stat(&to, new_name));
        fs::renameat_with(&from, name, &to, new_name, flags)?;
        match displaced {
            Ok(other) if flags.contains(RenameFlags::EXCHANGE) => {
                self.nodes.moved(&other, parent, name)
            }
            Ok(other) => self.nodes.unlinked(&other),
            Err(_) => {}
        }
        self.nodes.moved(&moved, target.newdir, new_name);
        Ok(())
    }
}
