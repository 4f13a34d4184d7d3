//! The record of how the guest's view of a file differs from the host's, and where it is stored.
//!
//! A record is an extended attribute of its file. Linux allows `user.*` attributes only on regular
//! files and directories, so any other file's record is an attribute of its directory.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ringlet_state::fs as state;
use rustix::fs::{FileType, Statx, XattrFlags};
use rustix::io::{Errno, Result};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, IntoBytes};

use crate::fs::nodes::{FileId, HostFile, Location, kind};
use crate::fs::protocol::Attr;
use crate::fs::server::Server;

const ATTRIBUTE: &CStr = c"user.ringlet.stat";
const VERSION: u32 = 1;
/// In place of an id, this means the host's id.
const NO_ID: u32 = u32::MAX;

/// The version, and then the fields of a [`OwnerRecord`] in their order.
type Stored = [U32; 6];

/// The records that the host's file system can't store. They last as long as the VM.
pub(in crate::fs) type MemoryRecords = HashMap<FileId, OwnerRecord>;

#[derive(Clone, Copy, PartialEq)]
pub(in crate::fs) struct OwnerRecord {
    uid: u32,
    gid: u32,
    /// The bits of the mode that only the guest sees. They may include a device's file type.
    added: u32,
    /// The bits of the mode that only the host sees.
    removed: u32,
    rdev: u32,
}

impl From<OwnerRecord> for state::OwnerRecord {
    fn from(OwnerRecord { uid, gid, added, removed, rdev }: OwnerRecord) -> Self {
        Self { uid, gid, added, removed, rdev }
    }
}

impl From<state::OwnerRecord> for OwnerRecord {
    fn from(state::OwnerRecord { uid, gid, added, removed, rdev }: state::OwnerRecord) -> Self {
        Self { uid, gid, added, removed, rdev }
    }
}

impl OwnerRecord {
    pub(super) const NONE: Self = Self { uid: NO_ID, gid: NO_ID, added: 0, removed: 0, rdev: 0 };

    /// The record that makes a file with the attributes `real` appear with those of `wanted`.
    pub(super) fn between(real: &Attr, wanted: &Attr) -> Self {
        Self {
            uid: if wanted.uid == real.uid { NO_ID } else { wanted.uid },
            gid: if wanted.gid == real.gid { NO_ID } else { wanted.gid },
            added: wanted.mode & !real.mode,
            removed: real.mode & !wanted.mode,
            rdev: if wanted.rdev == real.rdev { 0 } else { wanted.rdev },
        }
    }

    /// The record without its owner, which no longer applies once the host has changed the file's
    /// owner.
    pub(super) fn without_owner(self) -> Self {
        Self { uid: NO_ID, gid: NO_ID, ..self }
    }

    pub(super) fn apply(self, attr: &mut Attr) {
        let real_type = attr.mode & libc::S_IFMT;
        let mode = attr.mode & !self.removed | self.added;
        let is_device = matches!(mode & libc::S_IFMT, libc::S_IFCHR | libc::S_IFBLK);
        if is_device && real_type == libc::S_IFREG && attr.size == 0 {
            attr.mode = mode & (libc::S_IFMT | 0o7777);
            attr.rdev = self.rdev;
        } else {
            attr.mode = real_type | mode & 0o7777;
        }
        if self.uid != NO_ID {
            attr.uid = self.uid;
        }
        if self.gid != NO_ID {
            attr.gid = self.gid;
        }
    }

    fn encode(self) -> Stored {
        [VERSION, self.uid, self.gid, self.added, self.removed, self.rdev].map(U32::new)
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let [version, uid, gid, added, removed, rdev] =
            Stored::read_from_bytes(bytes).ok()?.map(U32::get);
        (version == VERSION).then_some(Self { uid, gid, added, removed, rdev })
    }
}

fn holds_own_record(stat: &Statx) -> bool {
    matches!(kind(stat), FileType::RegularFile | FileType::Directory)
}

/// The name of the directory's attribute that holds a file's record. A rename doesn't change that
/// name.
fn attribute_in_directory(stat: &Statx) -> CString {
    let birth_time = stat.stx_btime;
    let suffix = format!(".{:x}.{:x}.{:x}", stat.stx_ino, birth_time.tv_sec, birth_time.tv_nsec);
    CString::new([ATTRIBUTE.to_bytes(), suffix.as_bytes()].concat()).expect("the name has no NUL")
}

impl Server {
    pub(super) fn record(&self, host_file: &HostFile) -> OwnerRecord {
        if let Some(&record) = self.memory_records.read().get(&FileId::of(&host_file.stat)) {
            return record;
        }
        let mut buffer = [0; size_of::<Stored>()];
        let len = match &host_file.location {
            location if holds_own_record(&host_file.stat) => {
                self.read_xattr(location, ATTRIBUTE, &mut buffer)
            }
            _ => self.fd(host_file.parent).and_then(|directory| {
                let name = attribute_in_directory(&host_file.stat);
                self.read_xattr(&Location::Open(directory), &name, &mut buffer)
            }),
        };
        len.ok().and_then(|len| OwnerRecord::decode(&buffer[..len])).unwrap_or(OwnerRecord::NONE)
    }

    /// Stores the record of `file`, which is in the directory `parent`.
    pub(super) fn store(
        &self,
        file: &Arc<OwnedFd>,
        stat: &Statx,
        parent: u64,
        record: OwnerRecord,
    ) -> Result<()> {
        let result = if holds_own_record(stat) {
            self.store_in(file, ATTRIBUTE, record)
        } else {
            self.store_in(&*self.fd(parent)?, &attribute_in_directory(stat), record)
        };
        match result {
            Ok(()) => self.memory_records.write().remove(&FileId::of(stat)),
            Err(Errno::OPNOTSUPP | Errno::NOSPC | Errno::TOOBIG | Errno::PERM) => {
                self.memory_records.write().insert(FileId::of(stat), record)
            }
            Err(error) => return Err(error),
        };
        Ok(())
    }

    fn store_in(&self, holder: &OwnedFd, name: &CStr, record: OwnerRecord) -> Result<()> {
        self.with_owner_access(&[holder], || {
            if record != OwnerRecord::NONE {
                return self.write_xattr(
                    holder,
                    name,
                    record.encode().as_bytes(),
                    XattrFlags::empty(),
                );
            }
            match self.delete_xattr(holder, name) {
                Err(Errno::NODATA) => Ok(()),
                result => result,
            }
        })
    }

    /// Copies a file's record to a directory in which the file is about to get a name.
    pub(super) fn copy_record(
        &self,
        host_file: &HostFile,
        record: OwnerRecord,
        directory: &OwnedFd,
    ) {
        if !holds_own_record(&host_file.stat)
            && record != OwnerRecord::NONE
            && self.store_in(directory, &attribute_in_directory(&host_file.stat), record).is_err()
        {
            self.memory_records.write().insert(FileId::of(&host_file.stat), record);
        }
    }

    /// Removes from `directory` the record of a file that had its only name there.
    pub(in crate::fs) fn drop_record(&self, stat: &Statx, directory: &OwnedFd) {
        if self.has_virtual_owners() && !holds_own_record(stat) && stat.stx_nlink <= 1 {
            // If this fails, the record stays, but is never read again.
            let _ = self.store_in(directory, &attribute_in_directory(stat), OwnerRecord::NONE);
        }
    }

    /// Removes the record of a deleted file, from its directory and from memory.
    pub(in crate::fs) fn drop_record_of_deleted(&self, stat: &Statx, directory: &OwnedFd) {
        self.drop_record(stat, directory);
        if stat.stx_nlink <= 1 || kind(stat) == FileType::Directory {
            self.memory_records.write().remove(&FileId::of(stat));
        }
    }
}
