//! Requests that create files.
//!
//! The guest's kernel has checked the permissions, with the caller's groups and the ACLs. So the
//! server keeps its own credentials, and sets each new file's owner afterwards.

use std::ffi::CStr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{self, Access, FileType, Mode, OFlags, Statx};
use rustix::io::{Errno, Result};

use super::attributes::{mode_of, set_owner};
use super::files::OpenFile;
use super::moved_directories::IfMoved;
use super::nodes::{HostFile, kind, open_path, stat};
use super::owners::Ownership;
use super::protocol::{Attr, CreateOut, EntryOut, SetattrIn, init, setattr};
use super::server::Server;

/// How often `CREATE` starts again because another party has created and then removed the name.
const MAX_TRIES: usize = 16;

/// Who creates a file, where and with which mode, as the request has it.
#[derive(Clone, Copy)]
pub(super) struct Caller {
    pub(super) parent: u64,
    pub(super) uid: u32,
    pub(super) gid: u32,
    pub(super) mode: u32,
    pub(super) umask: u32,
}

/// A file to create, with the [`Caller`]'s ids and mode resolved for the host.
struct NewFile {
    caller: Caller,
    directory: Arc<OwnedFd>,
    /// The host's ids for the caller.
    uid: u32,
    gid: u32,
    mode: Mode,
    /// A default ACL takes the place of any umask.
    inherits_acl: bool,
    /// The file type and the device number, if the new file is an empty stand-in for a device node.
    device: Option<(u32, u32)>,
}

const SET_ID: Mode = Mode::SUID.union(Mode::SGID);

impl NewFile {
    /// A new file starts without setuid and setgid bits, which are set once it has its owner.
    fn initial_mode(&self) -> Mode {
        self.mode - SET_ID
    }

    /// The mode that the new file must end up with. The server's umask must not apply on top of the
    /// guest's.
    fn final_mode(&self, created: &Statx) -> Mode {
        mode_of(created) | if self.inherits_acl { self.mode & SET_ID } else { self.mode }
    }
}

impl Server {
    fn prepare_new_file(&self, caller: Caller) -> Result<NewFile> {
        let Caller { parent, uid, gid, mode, umask } = caller;
        self.check_access(parent, Access::WRITE_OK | Access::EXEC_OK)?;
        let directory = self.fd(parent)?;
        let is_unmasked = self.has_feature(init::DONT_MASK);
        let inherits_acl = is_unmasked && self.has_default_acl(&directory);
        let umask = if is_unmasked && !inherits_acl { umask & 0o777 } else { 0 };
        Ok(NewFile {
            caller,
            directory,
            uid: self.options.users.to_host(uid).ok_or(Errno::OVERFLOW)?,
            gid: self.options.groups.to_host(gid).ok_or(Errno::OVERFLOW)?,
            mode: Mode::from_raw_mode(mode & !umask),
            inherits_acl,
            device: None,
        })
    }

    /// Creates a directory entry with `make`, and returns the reply for the guest.
    fn make(
        &self,
        new_file: &NewFile,
        name: &CStr,
        make: impl Fn(&OwnedFd) -> Result<()>,
    ) -> Result<EntryOut> {
        self.with_owner_access(&[&new_file.directory], || make(&new_file.directory))?;
        let file = Arc::new(open_path(&new_file.directory, name)?);
        let entry = self.finish_new_file(new_file, name, &file)?;
        self.nodes.lock().cache_fd(entry.nodeid, file)?;
        Ok(entry)
    }

    pub(super) fn mkdir(&self, caller: Caller, name: &CStr) -> Result<EntryOut> {
        let new_file = self.prepare_new_file(caller)?;
        self.make(&new_file, name, |directory| {
            fs::mkdirat(directory, name, new_file.initial_mode())
        })
    }

    pub(super) fn mknod(&self, caller: Caller, name: &CStr, device: u32) -> Result<EntryOut> {
        let mut new_file = self.prepare_new_file(caller)?;
        let mut kind = FileType::from_raw_mode(caller.mode);
        if self.has_virtual_owners()
            && matches!(kind, FileType::CharacterDevice | FileType::BlockDevice)
        {
            new_file.device = Some((kind.as_raw_mode(), device));
            kind = FileType::RegularFile;
            self.mark_devices(&new_file.directory);
        }
        let mode = new_file.initial_mode();
        self.make(&new_file, name, |directory| {
            fs::mknodat(directory, name, kind, mode, device.into())
        })
    }

    pub(super) fn symlink(&self, caller: Caller, name: &CStr, to: &CStr) -> Result<EntryOut> {
        self.make(&self.prepare_new_file(caller)?, name, |directory| {
            fs::symlinkat(to, directory, name)
        })
    }

    /// Without a name, this is `O_TMPFILE`.
    pub(super) fn create(
        &self,
        caller: Caller,
        name: Option<&CStr>,
        asked: OFlags,
    ) -> Result<CreateOut> {
        let new_file = self.prepare_new_file(caller)?;
        let access = self.host_access(asked);
        let create_flags =
            if name.is_some() { OFlags::CREATE | OFlags::EXCL } else { OFlags::TMPFILE };
        let path = name.unwrap_or(c".");
        let flags = create_flags | access | OFlags::CLOEXEC;
        let create = || fs::openat(&new_file.directory, path, flags, new_file.initial_mode());
        let mut tries = 1;
        let fd = loop {
            match self.with_owner_access(&[&new_file.directory], create) {
                Err(Errno::EXIST) if !asked.contains(OFlags::EXCL) => {}
                result => break Arc::new(result?),
            }
            match self.open_existing(caller, path, asked) {
                // The other party has removed the file again.
                Err(Errno::NOENT) if tries < MAX_TRIES => tries += 1,
                result => return result,
            }
        };
        let mut entry = self.finish_new_file(&new_file, name.unwrap_or_default(), &fd)?;
        // Linux decrements a temporary file's link count, so the reply must have one link.
        entry.attr.nlink = entry.attr.nlink.max(1);
        let file = OpenFile::new(fd, entry.nodeid, access);
        file.may_be_privileged.store(false, Relaxed);
        Ok(CreateOut { entry, open: self.add_handle(file, asked)? })
    }

    /// Opens a file that another party has created since the guest's lookup failed.
    fn open_existing(&self, caller: Caller, name: &CStr, asked: OFlags) -> Result<CreateOut> {
        let mut entry = self.lookup(caller.parent, name, IfMoved::Proceed)?;
        let node = entry.nodeid;
        if node == 0 {
            return Err(Errno::NOENT);
        }
        let Attr { mode, uid, .. } = entry.attr;
        let is_allowed = caller.uid == 0 || caller.uid == uid && mode & 0o600 == 0o600;
        let mut open = || {
            if mode & libc::S_IFMT != libc::S_IFREG || !is_allowed {
                // The guest then looks the file up, and checks the caller's permissions itself.
                return Err(Errno::STALE);
            }
            if asked.contains(OFlags::TRUNC) {
                let kill_flag = if caller.uid == 0 { 0 } else { setattr::KILL_SUIDGID };
                let truncate = SetattrIn { valid: setattr::SIZE | kill_flag, ..Default::default() };
                entry.attr = self.setattr(node, &truncate)?.attr;
            }
            self.open(node, asked)
        };
        // A file that the guest never got has no watch to end, and the watches may be locked here.
        let open = open().inspect_err(|_| _ = self.nodes.lock().forget(node, 1))?;
        Ok(CreateOut { entry, open })
    }

    /// Gives a new file the owner and mode that the guest's kernel would have given it.
    fn finish_new_file(
        &self,
        new_file: &NewFile,
        name: &CStr,
        file: &Arc<OwnedFd>,
    ) -> Result<EntryOut> {
        if self.has_virtual_owners() {
            self.set_virtual_owner_of_new(new_file, file)?;
        } else {
            self.set_real_owner_of_new(new_file, file)?;
        }
        // Otherwise the inotify events of this change would invalidate its own reply.
        self.sync_version_table();
        let parent = new_file.caller.parent;
        let validity = self.validity(parent);
        let host_file = HostFile::of_open(file, parent)?;
        self.entry(&host_file, name, validity)
    }

    fn set_real_owner_of_new(&self, new_file: &NewFile, file: &OwnedFd) -> Result<()> {
        let created = stat(file, c"")?;
        if self.is_root() && (created.stx_uid, created.stx_gid) != (new_file.uid, new_file.gid) {
            let inherits_group = mode_of(&stat(&new_file.directory, c"")?).contains(Mode::SGID);
            match set_owner(file, Some(new_file.uid), (!inherits_group).then_some(new_file.gid)) {
                // Root in a user namespace, or on a network file system, may not change owners.
                Err(Errno::PERM | Errno::INVAL) => {}
                result => result?,
            }
        }
        if kind(&created) != FileType::Symlink && mode_of(&created) != new_file.final_mode(&created)
        {
            // Some file systems have no modes.
            let _ = self.set_mode(file, new_file.final_mode(&created));
        }
        Ok(())
    }

    fn set_virtual_owner_of_new(&self, new_file: &NewFile, file: &Arc<OwnedFd>) -> Result<()> {
        let Caller { parent, uid, mut gid, .. } = new_file.caller;
        let created = stat(file, c"")?;
        // The guest has just checked the caller's permissions on the parent, so these attributes
        // are current.
        let mut directory = self.nodes.lock().get(parent)?.attr;
        if directory.ctime == 0 {
            directory = self.attr(&self.stat_node(parent)?);
        }
        if directory.mode & libc::S_ISGID != 0 {
            gid = directory.gid;
        }
        let real = self.real_attr(&created);
        let mode = new_file.final_mode(&created).bits();
        let is_mode_right = kind(&created) == FileType::Symlink
            || mode == mode_of(&created).bits() && mode == self.host_mode(&created, mode);
        // Set only the ids that differ. A setgid directory passes its group on by itself, even a
        // group that the guest has no id for.
        let gid = (gid != real.gid).then_some(gid);
        let uid = (uid != real.uid).then_some(uid);
        if uid.is_none() && gid.is_none() && is_mode_right && new_file.device.is_none() {
            return Ok(());
        }
        let mode = (kind(&created) != FileType::Symlink).then_some(mode);
        match self.set_virtual_ownership(
            file,
            parent,
            Ownership { uid, gid, mode, device: new_file.device },
        ) {
            // Some file systems have neither owners nor modes.
            Err(Errno::PERM | Errno::OPNOTSUPP) if new_file.device.is_none() => Ok(()),
            result => result,
        }
    }
}
