//! Virtual owners: the guest sees every owner, setuid bit and device node that it has set, but the
//! host gets only what is harmless and within the server's rights. A [`OwnerRecord`] stores the
//! difference.

mod record;

use std::ffi::CStr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

pub(super) use record::{MemoryRecords, OwnerRecord};
use rustix::fs::{FileType, Mode, Statx, XattrFlags};
use rustix::io::{Errno, Result};

use super::attributes::{mode_of, set_owner};
use super::nodes::{HostFile, Location, kind, stat};
use super::options::{Access, Owners};
use super::protocol::Attr;
use super::server::Server;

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

    /// The part of a file's record that still applies, given who owns the file on the host.
    fn valid_record(&self, host_file: &HostFile) -> OwnerRecord {
        if host_file.stat.stx_uid == self.uid || is_device(&host_file.stat) {
            self.record(host_file)
        } else if kind(&host_file.stat) == FileType::RegularFile {
            self.record(host_file).without_owner()
        } else {
            OwnerRecord::NONE
        }
    }

    /// A file's attributes as the guest is to see them.
    pub(super) fn attr(&self, host_file: &HostFile) -> Attr {
        let mut attr = self.real_attr(&host_file.stat);
        if self.has_virtual_owners() {
            self.valid_record(host_file).apply(&mut attr);
        }
        attr
    }

    /// Like [`attr`](Self::attr), but reuses the owner and mode last sent for `node` if its file is
    /// unchanged. Reading the record takes longer than all the rest of a request, and a change to
    /// the record would show in the ctime.
    pub(super) fn attr_of_node(&self, host_file: &HostFile, node: Option<u64>) -> Attr {
        if !self.has_virtual_owners() {
            return self.real_attr(&host_file.stat);
        }
        let real = self.real_attr(&host_file.stat);
        let nodes = self.nodes.lock();
        let node = node.and_then(|id| nodes.get(id).ok());
        match node.filter(|node| node.is_attr_settled && !node.attr.differs_from(&real)) {
            Some(node) if node.is_file(&host_file.stat) => {
                let Attr { uid, gid, mode, rdev, .. } = node.attr;
                Attr { uid, gid, mode, rdev, ..real }
            }
            _ => {
                drop(nodes);
                self.attr(host_file)
            }
        }
    }

    /// The mode that the host's file gets, where the guest wants `mode`.
    pub(super) fn host_mode(&self, real: &Statx, mode: u32) -> u32 {
        // An unprivileged server needs these bits to read the record, and to give the guest's root
        // access.
        let needed = |bits| if self.is_root() { 0 } else { bits };
        match kind(real) {
            FileType::Directory => mode & 0o7777 | needed(libc::S_IRUSR | libc::S_IXUSR),
            FileType::RegularFile => mode & 0o7777 & !SET_ID | needed(libc::S_IRUSR),
            _ => mode & 0o7777 & !SET_ID,
        }
    }

    /// Changes the owner and the mode that the guest sees of `file`, which is in `parent`.
    pub(super) fn set_virtual_ownership(
        &self,
        file: &Arc<OwnedFd>,
        parent: u64,
        change: Ownership,
    ) -> Result<()> {
        let host_file = HostFile::of_open(file, parent)?;
        let old_record = self.valid_record(&host_file);
        let mut wanted = self.real_attr(&host_file.stat);
        old_record.apply(&mut wanted);
        // A guest must not change who may use one of the host's device nodes.
        let is_host_device = is_device(&host_file.stat);

        if change.uid.is_some() || change.gid.is_some() {
            let (uid, gid) = self.host_ids(change.uid, change.gid)?;
            if !is_host_device {
                self.try_real_chown(file, &host_file.stat, uid, gid)?;
            }
            wanted.uid = change.uid.unwrap_or(wanted.uid);
            wanted.gid = change.gid.unwrap_or(wanted.gid);
            wanted.mode &= !privileges(wanted.mode);
        }
        if let Some(mode) = change.mode {
            wanted.mode = wanted.mode & libc::S_IFMT | mode & 0o7777;
            if !is_host_device && kind(&host_file.stat) != FileType::Symlink {
                self.set_mode(file, Mode::from_raw_mode(self.host_mode(&host_file.stat, mode)))?;
            }
        }
        if let Some((file_type, rdev)) = change.device {
            wanted.mode = file_type | wanted.mode & 0o7777;
            wanted.rdev = rdev;
        }

        let now = stat(file, c"")?;
        let record = OwnerRecord::between(&self.real_attr(&now), &wanted);
        if record == old_record { Ok(()) } else { self.store(file, &now, parent, record) }
    }

    /// Changes the owner on the host too, if the server is root. Fails if the file belongs to
    /// another user, whose files the server may not change.
    fn try_real_chown(
        &self,
        file: &OwnedFd,
        real: &Statx,
        uid: Option<u32>,
        gid: Option<u32>,
    ) -> Result<()> {
        if real.stx_uid != self.uid {
            return set_owner(file, uid, gid);
        }
        if self.is_root() {
            match set_owner(file, uid, gid) {
                // Root in a user namespace, or on a network file system, may be refused too.
                Err(Errno::PERM | Errno::INVAL) => {}
                result => return result,
            }
        }
        // Even without ids, `chown` updates the ctime and clears the setuid bit and capabilities.
        set_owner(file, None, None)
    }

    /// Makes the real setuid and setgid bits of `file` virtual, before the guest changes the
    /// program or who may run it.
    pub(super) fn make_setid_virtual(&self, file: &Arc<OwnedFd>, parent: u64) -> Result<()> {
        let host_file = HostFile::of_open(file, parent)?;
        let has_bits = u32::from(host_file.stat.stx_mode) & SET_ID != 0;
        let may_change_mode = self.is_root() || host_file.stat.stx_uid == self.uid;
        if has_bits && may_change_mode && kind(&host_file.stat) == FileType::RegularFile {
            let mode = Some(self.attr(&host_file).mode);
            self.set_virtual_ownership(file, parent, Ownership { mode, ..Ownership::default() })?;
        }
        Ok(())
    }

    /// After an ACL has changed the permissions of the host's file, makes the guest see the same
    /// ones.
    pub(super) fn update_mode_from_acl(&self, file: &Arc<OwnedFd>, parent: u64) -> Result<()> {
        let host_file = HostFile::of_open(file, parent)?;
        let permissions = u32::from(host_file.stat.stx_mode) & 0o777;
        // The ACL may have removed the read permission that the server needs for the record.
        self.set_mode(
            file,
            Mode::from_raw_mode(self.host_mode(&host_file.stat, host_file.stat.stx_mode.into())),
        )?;
        let mode = Some(self.attr(&host_file).mode & !0o777 | permissions);
        self.set_virtual_ownership(file, parent, Ownership { mode, ..Ownership::default() })
    }

    /// Runs `task`, which reads or changes `files`. The guest's kernel has allowed that, perhaps to
    /// its root. If an unprivileged server is refused because its own files lack the owner's
    /// permissions, it adds them while the task runs.
    pub(super) fn with_owner_access<T>(
        &self,
        files: &[&OwnedFd],
        task: impl Fn() -> Result<T>,
    ) -> Result<T> {
        let result = task();
        let may_widen = self.has_virtual_owners()
            && !self.is_root()
            && matches!(self.options.access, Access::ReadWrite);
        if !may_widen || !matches!(result, Err(Errno::ACCESS)) {
            return result;
        }
        // Without the lock, another queue could take the temporary mode for the file's own, and
        // restore that.
        let _guard = self.mode_widening.lock();
        let needed = Mode::RUSR | Mode::WUSR;
        let mut widened = Vec::new();
        for &file in files {
            let mode = mode_of(&stat(file, c"")?);
            if !mode.contains(needed) && self.set_mode(file, mode | needed).is_ok() {
                widened.push((file, mode));
            }
        }
        let result = task();
        for (file, mode) in widened {
            self.set_mode(file, mode)?;
        }
        result
    }

    /// Prepares for a rename or a link of `host_file` into `directory`.
    pub(super) fn prepare_new_link(&self, host_file: &HostFile, directory: &OwnedFd) {
        let is_plain = match kind(&host_file.stat) {
            FileType::RegularFile => host_file.stat.stx_size > 0,
            other => other == FileType::Directory,
        };
        if self.has_virtual_owners() && !is_plain {
            self.copy_record(host_file, self.valid_record(host_file), directory);
            if self.attr(host_file).mode & libc::S_IFMT != kind(&host_file.stat).as_raw_mode() {
                self.mark_devices(directory);
            }
        }
    }

    pub(super) fn mark_devices(&self, directory: &OwnedFd) {
        let mark = || self.write_xattr(directory, HAS_DEVICES, b"", XattrFlags::empty());
        // If the attribute can't be stored, `may_have_devices` goes by the records in memory.
        let _ = self.with_owner_access(&[directory], mark);
    }

    /// Whether a regular file in `directory` may stand for a device node, so that its `d_type` is
    /// unknown.
    pub(super) fn may_have_devices(&self, directory: &Arc<OwnedFd>) -> bool {
        let is_marked =
            || self.read_xattr(&Location::Open(directory.clone()), HAS_DEVICES, &mut []).is_ok();
        self.has_virtual_owners() && (!self.memory_records.read().is_empty() || is_marked())
    }
}
