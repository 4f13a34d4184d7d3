//! Requests that make files.
//!
//! The guest's kernel has checked the permissions, with the caller's groups and the ACLs. So the
//! server keeps its own credentials, and hands each new file over afterwards.

use std::ffi::CStr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{self, Access, FileType, Mode, OFlags, Statx};
use rustix::io::{Errno, Result};

use super::attributes::{mode_of, set_owner};
use super::files::OpenFile;
use super::moved_directories::IfMoved;
use super::nodes::{Found, Place, kind, open_path, stat};
use super::owners::Ownership;
use super::protocol::{Attr, CreateOut, EntryOut, SetattrIn, init, setattr};
use super::server::Server;

/// How often a name may come and go while a file of that name is being created.
const MAX_TRIES: usize = 16;

/// Who makes a file and where, as the guest puts it.
#[derive(Clone, Copy)]
pub(super) struct Caller {
    pub(super) parent: u64,
    pub(super) uid: u32,
    pub(super) gid: u32,
    pub(super) mode: u32,
    pub(super) umask: u32,
}

/// The same, ready to be carried out.
struct Order {
    caller: Caller,
    directory: Arc<OwnedFd>,
    /// The host's ids for the caller.
    uid: u32,
    gid: u32,
    mode: Mode,
    /// A default ACL takes the place of any umask.
    inherits_acl: bool,
    /// The file type and the device number, if the new file only stands for a device node.
    device: Option<(u32, u32)>,
}

const SET_ID: Mode = Mode::SUID.union(Mode::SGID);

impl Order {
    /// New files start without setuid and setgid bits, which follow once they have their owner.
    fn initial_mode(&self) -> Mode {
        self.mode - SET_ID
    }

    /// What the mode of a new file must have. Our own umask must not apply on top of the guest's.
    fn final_mode(&self, new: &Statx) -> Mode {
        mode_of(new) | if self.inherits_acl { self.mode & SET_ID } else { self.mode }
    }
}

impl Server {
    fn order(&self, caller: Caller) -> Result<Order> {
        let Caller { parent, uid, gid, mode, umask } = caller;
        self.check_access(parent, Access::WRITE_OK | Access::EXEC_OK)?;
        let directory = self.fd(parent)?;
        let is_unmasked = self.has(init::DONT_MASK);
        let inherits_acl = is_unmasked && self.has_default_acl(&directory);
        let umask = if is_unmasked && !inherits_acl { umask & 0o777 } else { 0 };
        Ok(Order {
            caller,
            directory,
            uid: self.options.users.to_host(uid).ok_or(Errno::OVERFLOW)?,
            gid: self.options.groups.to_host(gid).ok_or(Errno::OVERFLOW)?,
            mode: Mode::from_raw_mode(mode & !umask),
            inherits_acl,
            device: None,
        })
    }

    /// Makes an entry with `make`, and tells the guest of it.
    fn make(
        &self,
        order: &Order,
        name: &CStr,
        make: impl Fn(&OwnedFd) -> Result<()>,
    ) -> Result<EntryOut> {
        self.as_owner(&[&order.directory], || make(&order.directory))?;
        let file = Arc::new(open_path(&order.directory, name)?);
        let entry = self.adopt(order, name, &file)?;
        self.nodes.lock().keep(entry.nodeid, file)?;
        Ok(entry)
    }

    pub(super) fn mkdir(&self, caller: Caller, name: &CStr) -> Result<EntryOut> {
        let order = self.order(caller)?;
        self.make(&order, name, |directory| fs::mkdirat(directory, name, order.initial_mode()))
    }

    pub(super) fn mknod(&self, caller: Caller, name: &CStr, device: u32) -> Result<EntryOut> {
        let (mut order, mut kind) = (self.order(caller)?, FileType::from_raw_mode(caller.mode));
        if self.has_virtual_owners()
            && matches!(kind, FileType::CharacterDevice | FileType::BlockDevice)
        {
            order.device = Some((kind.as_raw_mode(), device));
            kind = FileType::RegularFile;
            self.mark_devices(&order.directory);
        }
        let mode = order.initial_mode();
        self.make(&order, name, |directory| fs::mknodat(directory, name, kind, mode, device.into()))
    }

    pub(super) fn symlink(&self, caller: Caller, name: &CStr, to: &CStr) -> Result<EntryOut> {
        self.make(&self.order(caller)?, name, |directory| fs::symlinkat(to, directory, name))
    }

    /// Without a name, this is `O_TMPFILE`.
    pub(super) fn create(
        &self,
        caller: Caller,
        name: Option<&CStr>,
        asked: OFlags,
    ) -> Result<CreateOut> {
        let (order, access) = (self.order(caller)?, self.host_access(asked));
        let how = if name.is_some() { OFlags::CREATE | OFlags::EXCL } else { OFlags::TMPFILE };
        let (path, flags) = (name.unwrap_or(c"."), how | access | OFlags::CLOEXEC);
        let create = || fs::openat(&order.directory, path, flags, order.initial_mode());
        let mut tries = 1..MAX_TRIES;
        let fd = loop {
            match self.as_owner(&[&order.directory], create) {
                Err(Errno::EXIST) if !asked.contains(OFlags::EXCL) => {}
                outcome => break Arc::new(outcome?),
            }
            match self.open_existing(caller, path, asked) {
                // It has gone again.
                Err(Errno::NOENT) if tries.next().is_some() => {}
                outcome => return outcome,
            }
        };
        let mut entry = self.adopt(&order, name.unwrap_or_default(), &fd)?;
        // Linux drops a link of a temporary file, as if it had been made with one.
        entry.attr.nlink = entry.attr.nlink.max(1);
        let file = OpenFile::new(fd, entry.nodeid, access);
        file.may_be_privileged.store(false, Relaxed);
        Ok(CreateOut { entry, open: self.keep_open(file, asked)? })
    }

    /// Opens a file that somebody else has made since the guest found its name free.
    fn open_existing(&self, caller: Caller, name: &CStr, asked: OFlags) -> Result<CreateOut> {
        let mut entry = self.lookup(caller.parent, name, IfMoved::Proceed)?;
        let node = Some(entry.nodeid).filter(|&node| node != 0).ok_or(Errno::NOENT)?;
        let Attr { mode, uid, .. } = entry.attr;
        let is_allowed = caller.uid == 0 || caller.uid == uid && mode & 0o600 == 0o600;
        let mut open = || {
            if mode & libc::S_IFMT != libc::S_IFREG || !is_allowed {
                // The guest then looks the file up, and checks the caller's permissions itself.
                return Err(Errno::STALE);
            }
            if asked.contains(OFlags::TRUNC) {
                let kills = if caller.uid == 0 { 0 } else { setattr::KILL_SUIDGID };
                let truncate = SetattrIn { valid: setattr::SIZE | kills, ..Default::default() };
                entry.attr = self.setattr(node, &truncate)?.attr;
            }
            self.open(node, asked)
        };
        let open = open().inspect_err(|_| self.forget(node, 1))?;
        Ok(CreateOut { entry, open })
    }

    /// Gives a new file the owner and mode that the guest's kernel would have given it.
    fn adopt(&self, order: &Order, name: &CStr, file: &Arc<OwnedFd>) -> Result<EntryOut> {
        if self.has_virtual_owners() {
            self.adopt_virtually(order, file)?;
        } else {
            self.adopt_really(order, file)?;
        }
        // Or the events of this very change would outdate the reply.
        self.catch_up();
        let parent = order.caller.parent;
        let validity = self.validity(parent);
        let found = Found { stat: stat(file, c"")?, place: Place::Open(file.clone()), parent };
        self.entry(&found, name, validity)
    }

    fn adopt_really(&self, order: &Order, file: &OwnedFd) -> Result<()> {
        let new = stat(file, c"")?;
        if self.is_root() && (new.stx_uid, new.stx_gid) != (order.uid, order.gid) {
            let inherits_group = mode_of(&stat(&order.directory, c"")?).contains(Mode::SGID);
            match set_owner(file, Some(order.uid), (!inherits_group).then_some(order.gid)) {
                // Root in a user namespace, or on a network file system, can't give files away.
                Err(Errno::PERM | Errno::INVAL) => {}
                outcome => outcome?,
            }
        }
        if kind(&new) != FileType::Symlink && mode_of(&new) != order.final_mode(&new) {
            // Some file systems have no modes.
            let _ = self.set_mode(file, order.final_mode(&new));
        }
        Ok(())
    }

    fn adopt_virtually(&self, order: &Order, file: &Arc<OwnedFd>) -> Result<()> {
        let Caller { parent, uid, mut gid, .. } = order.caller;
        let new = stat(file, c"")?;
        // The guest has just checked the caller's permissions there, so these are current.
        let mut directory = self.nodes.lock().get(parent)?.attr;
        if directory.ctime == 0 {
            directory = self.attr(&self.look_at(parent)?);
        }
        if directory.mode & libc::S_ISGID != 0 {
            gid = directory.gid;
        }
        let real = self.real_attr(&new);
        let mode = order.final_mode(&new).bits();
        let is_mode_right = kind(&new) == FileType::Symlink
            || mode == mode_of(&new).bits() && mode == self.host_mode(&new, mode);
        // A directory whose group the guest has no id for passes that group on by itself.
        let gid = Some(gid).filter(|&gid| gid != real.gid);
        let uid = Some(uid).filter(|&uid| uid != real.uid);
        if uid.is_none() && gid.is_none() && is_mode_right && order.device.is_none() {
            return Ok(());
        }
        let mode = (kind(&new) != FileType::Symlink).then_some(mode);
        match self.set_virtually(file, parent, Ownership { uid, gid, mode, device: order.device }) {
            // Some file systems have neither owners nor modes.
            Err(Errno::PERM | Errno::OPNOTSUPP) if order.device.is_none() => Ok(()),
            outcome => outcome,
        }
    }
}
