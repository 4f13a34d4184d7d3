//! Virtual owners: the guest sees every owner, setuid bit and device node that it has set, and the
//! host gets only what is harmless and within the server's rights. A [`Record`] has the rest.

mod record;

use std::ffi::CStr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

pub(super) use record::{Record, Unstored};
use rustix::fs::{FileType, Mode, Statx, XattrFlags};
use rustix::io::{Errno, Result};

use super::attributes::{mode_of, set_owner};
use super::nodes::{Found, Place, kind, stat};
use super::protocol::Attr;
use super::server::Server;
use super::{Access, Owners};

/// Marks a directory in which an empty file may stand for a device node.
const HAS_DEVICES: &CStr = c"user.ringlet.devices";
pub(super) const SET_ID: u32 = libc::S_ISUID | libc::S_ISGID;

/// What the guest asks to change, in its own ids.
#[derive(Clone, Copy, Default)]
pub(super) struct Ownership {
    pub(super) uid: Option<u32>,
    pub(super) gid: Option<u32>,
    /// Without the file type.
    pub(super) mode: Option<u32>,
    /// The file type and the device number, for an empty file that is to stand for a device node.
    pub(super) device: Option<(u32, u32)>,
}

fn is_device(stat: &Statx) -> bool {
    matches!(kind(stat), FileType::CharacterDevice | FileType::BlockDevice)
}

/// The bits that Linux clears when a file's owner changes, or an unprivileged user writes to it.
pub(super) fn privileges(mode: u32) -> u32 {
    match (mode & libc::S_IFMT, mode & libc::S_IXGRP) {
        (libc::S_IFDIR, _) => 0,
        // Without the group's permission to execute, setgid grants nothing.
        (_, 0) => mode & libc::S_ISUID,
        _ => mode & SET_ID,
    }
}

impl Server {
    pub(super) fn has_virtual_owners(&self) -> bool {
        self.options.owners == Owners::Virtual
    }

    /// The record as far as it holds.
    fn valid_record(&self, found: &Found) -> Record {
        if found.stat.stx_uid == self.uid || is_device(&found.stat) {
            self.record(found)
        } else if kind(&found.stat) == FileType::RegularFile {
            self.record(found).without_owner()
        } else {
            Record::NONE
        }
    }

    /// A file's attributes as the guest is to see them.
    pub(super) fn attr(&self, found: &Found) -> Attr {
        let mut attr = self.real_attr(&found.stat);
        if self.has_virtual_owners() {
            self.valid_record(found).apply(&mut attr);
        }
        attr
    }

    /// The same for what may be the file of `node`. Reading the record takes longer than all the
    /// rest of a request, and a change to it would show in the file's ctime.
    pub(super) fn attr_of_node(&self, found: &Found, node: Option<u64>) -> Attr {
        if !self.has_virtual_owners() {
            return self.real_attr(&found.stat);
        }
        let real = self.real_attr(&found.stat);
        let nodes = self.nodes.lock();
        let node = node.and_then(|id| nodes.get(id).ok());
        match node.filter(|node| node.is_attr_settled && !node.attr.differs_from(&real)) {
            Some(node) if node.is_file(&found.stat) => {
                let Attr { uid, gid, mode, rdev, .. } = node.attr;
                Attr { uid, gid, mode, rdev, ..real }
            }
            _ => {
                drop(nodes);
                self.attr(found)
            }
        }
    }

    /// The mode that the host's file gets, where the guest wants `mode`.
    pub(super) fn host_mode(&self, real: &Statx, mode: u32) -> u32 {
        // An ordinary user needs these to read the record, and to let the guest's root in.
        let needed = |bits| if self.is_root() { 0 } else { bits };
        match kind(real) {
            FileType::Directory => mode & 0o7777 | needed(libc::S_IRUSR | libc::S_IXUSR),
            FileType::RegularFile => mode & 0o7777 & !SET_ID | needed(libc::S_IRUSR),
            _ => mode & 0o7777 & !SET_ID,
        }
    }

    /// Changes the owner and the mode that the guest sees of `file`, which is in `parent`.
    pub(super) fn set_virtually(
        &self,
        file: &Arc<OwnedFd>,
        parent: u64,
        change: Ownership,
    ) -> Result<()> {
        let found = Found { stat: stat(file, c"")?, place: Place::Open(file.clone()), parent };
        let old_record = self.valid_record(&found);
        let mut wanted = self.real_attr(&found.stat);
        old_record.apply(&mut wanted);
        // Who may use one of the host's own devices is not for a guest to say.
        let is_host_device = is_device(&found.stat);

        if change.uid.is_some() || change.gid.is_some() {
            let (uid, gid) = self.host_ids(change.uid, change.gid)?;
            if !is_host_device {
                self.try_to_give_away(file, &found.stat, uid, gid)?;
            }
            wanted.uid = change.uid.unwrap_or(wanted.uid);
            wanted.gid = change.gid.unwrap_or(wanted.gid);
            wanted.mode &= !privileges(wanted.mode);
        }
        if let Some(mode) = change.mode {
            wanted.mode = wanted.mode & libc::S_IFMT | mode & 0o7777;
            if !is_host_device && kind(&found.stat) != FileType::Symlink {
                self.set_mode(file, Mode::from_raw_mode(self.host_mode(&found.stat, mode)))?;
            }
        }
        if let Some((file_type, rdev)) = change.device {
            wanted.mode = file_type | wanted.mode & 0o7777;
            wanted.rdev = rdev;
        }

        let now = stat(file, c"")?;
        let record = Record::between(&self.real_attr(&now), &wanted);
        if record == old_record { Ok(()) } else { self.store(file, &now, parent, record) }
    }

    /// Only root gives a file away for real. An error means that the file is somebody else's.
    fn try_to_give_away(
        &self,
        file: &OwnedFd,
        real: &Statx,
        uid: Option<u32>,
        gid: Option<u32>,
    ) -> Result<()> {
        if real.stx_uid != self.uid {
            return set_owner(file, uid, gid);
        }
        match self.is_root().then(|| set_owner(file, uid, gid)) {
            // Root in a user namespace, or on a network file system, may be refused too. Even
            // without ids, the call changes the time and clears what a new owner would.
            None | Some(Err(Errno::PERM | Errno::INVAL)) => set_owner(file, None, None),
            Some(outcome) => outcome,
        }
    }

    /// Makes the host's own setuid and setgid bits of `file` virtual, before the guest changes
    /// what the program does or who may run it.
    pub(super) fn defuse(&self, file: &Arc<OwnedFd>, parent: u64) -> Result<()> {
        let found = Found { stat: stat(file, c"")?, place: Place::Open(file.clone()), parent };
        let has_bits = u32::from(found.stat.stx_mode) & SET_ID != 0;
        let may_change_mode = self.is_root() || found.stat.stx_uid == self.uid;
        if has_bits && may_change_mode && kind(&found.stat) == FileType::RegularFile {
            let mode = Some(self.attr(&found).mode);
            self.set_virtually(file, parent, Ownership { mode, ..Ownership::default() })?;
        }
        Ok(())
    }

    /// Takes the permissions that a new ACL has given the host's file for the guest's.
    pub(super) fn follow_acl(&self, file: &Arc<OwnedFd>, parent: u64) -> Result<()> {
        let found = Found { stat: stat(file, c"")?, place: Place::Open(file.clone()), parent };
        let permissions = u32::from(found.stat.stx_mode) & 0o777;
        // The record can't be read before this.
        self.set_mode(
            file,
            Mode::from_raw_mode(self.host_mode(&found.stat, found.stat.stx_mode.into())),
        )?;
        let mode = Some(self.attr(&found).mode & !0o777 | permissions);
        self.set_virtually(file, parent, Ownership { mode, ..Ownership::default() })
    }

    /// Runs `task`, which reads or changes `files`. The guest's kernel has allowed that, perhaps
    /// to its root. If the host refuses only because an ordinary user's own files have no
    /// permission for their owner, they get it for the moment.
    pub(super) fn as_owner<T>(
        &self,
        files: &[&OwnedFd],
        task: impl Fn() -> Result<T>,
    ) -> Result<T> {
        let outcome = task();
        let may_lend = self.has_virtual_owners()
            && !self.is_root()
            && matches!(self.options.access, Access::ReadWrite);
        if !may_lend || !matches!(outcome, Err(Errno::ACCESS)) {
            return outcome;
        }
        // One at a time, or another queue could take a lent mode for the file's own.
        let _lending = self.lending.lock();
        let needed = Mode::RUSR | Mode::WUSR;
        let mut lent = Vec::new();
        for &file in files {
            let mode = mode_of(&stat(file, c"")?);
            if !mode.contains(needed) && self.set_mode(file, mode | needed).is_ok() {
                lent.push((file, mode));
            }
        }
        let outcome = task();
        for (file, mode) in lent {
            self.set_mode(file, mode)?;
        }
        outcome
    }

    /// Prepares for a rename or a link of `found` into `directory`.
    pub(super) fn before_entering(&self, found: &Found, directory: &OwnedFd) {
        let is_plain = match kind(&found.stat) {
            FileType::RegularFile => found.stat.stx_size > 0,
            other => other == FileType::Directory,
        };
        if self.has_virtual_owners() && !is_plain {
            self.copy_record(found, self.valid_record(found), directory);
            if self.attr(found).mode & libc::S_IFMT != kind(&found.stat).as_raw_mode() {
                self.mark_devices(directory);
            }
        }
    }

    pub(super) fn mark_devices(&self, directory: &OwnedFd) {
        let mark = || self.write_xattr(directory, HAS_DEVICES, b"", XattrFlags::empty());
        // Where attributes can't be stored, `may_have_devices` goes by the unstored records.
        let _ = self.as_owner(&[directory], mark);
    }

    /// Whether a listing can't trust the host's word that an entry is a regular file.
    pub(super) fn may_have_devices(&self, directory: &Arc<OwnedFd>) -> bool {
        let is_marked =
            || self.read_xattr(&Place::Open(directory.clone()), HAS_DEVICES, &mut []).is_ok();
        self.has_virtual_owners() && (!self.unstored.read().is_empty() || is_marked())
    }
}
