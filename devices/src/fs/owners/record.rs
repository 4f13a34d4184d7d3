//! Where the host's file and the guest's view of it differ, and how that is stored.
//!
//! A record is an extended attribute of its file. Linux allows users' attributes only on regular
//! files and directories, so that of any other file is on its directory.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{FileType, Statx, XattrFlags};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, IntoBytes};

use crate::fs::nodes::{Found, Identity, Place, kind};
use crate::fs::protocol::Attr;
use crate::fs::server::Server;

const ATTRIBUTE: &CStr = c"user.ringlet.stat";
const VERSION: u32 = 1;
/// In place of an id, this says that the host's holds.
const NO_ID: u32 = u32::MAX;

/// The version, and then the fields of a [`Record`] in their order.
type Stored = [U32; 6];

/// The records that the host's file system has no room for. They last as long as the VM.
pub(in crate::fs) type Unstored = HashMap<Identity, Record>;

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
pub(in crate::fs) struct Record {
    uid: u32,
    gid: u32,
    /// The bits of the mode that only the guest sees. They may include a device's file type.
    added: u32,
    /// The bits of the mode that only the host sees.
    removed: u32,
    rdev: u32,
}

impl Record {
    pub(super) const NONE: Self = Self { uid: NO_ID, gid: NO_ID, added: 0, removed: 0, rdev: 0 };

    /// What makes a file that is `real` look as `wanted`.
    pub(super) fn between(real: &Attr, wanted: &Attr) -> Self {
        Self {
            uid: if wanted.uid == real.uid { NO_ID } else { wanted.uid },
            gid: if wanted.gid == real.gid { NO_ID } else { wanted.gid },
            added: wanted.mode & !real.mode,
            removed: real.mode & !wanted.mode,
            rdev: if wanted.rdev == real.rdev { 0 } else { wanted.rdev },
        }
    }

    /// Without the owner, which no longer holds once the host has given the file away.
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

/// The attribute of its directory that holds a file's record. It needn't change at a rename.
fn attribute_in_directory(stat: &Statx) -> CString {
    let born = stat.stx_btime;
    let suffix = format!(".{:x}.{:x}.{:x}", stat.stx_ino, born.tv_sec, born.tv_nsec);
    CString::new([ATTRIBUTE.to_bytes(), suffix.as_bytes()].concat()).expect("it has no NUL")
}

impl Server {
    pub(super) fn record(&self, found: &Found) -> Record {
        if let Some(&record) = self.unstored.read().get(&Identity::of(&found.stat)) {
            return record;
        }
        let mut buffer = [0; size_of::<Stored>()];
        let len = match &found.place {
            place if holds_own_record(&found.stat) => {
                self.read_xattr(place, ATTRIBUTE, &mut buffer)
            }
            _ => self.fd(found.parent).and_then(|directory| {
                let name = attribute_in_directory(&found.stat);
                self.read_xattr(&Place::Open(directory), &name, &mut buffer)
            }),
        };
        len.ok().and_then(|len| Record::decode(&buffer[..len])).unwrap_or(Record::NONE)
    }

    /// Stores the record of `file`, which is in the directory `parent`.
    pub(super) fn store(
        &self,
        file: &Arc<OwnedFd>,
        stat: &Statx,
        parent: u64,
        record: Record,
    ) -> Result<()> {
        let outcome = if holds_own_record(stat) {
            self.store_in(file, ATTRIBUTE, record)
        } else {
            self.store_in(&*self.fd(parent)?, &attribute_in_directory(stat), record)
        };
        match outcome {
            Ok(()) => self.unstored.write().remove(&Identity::of(stat)),
            Err(Errno::OPNOTSUPP | Errno::NOSPC | Errno::TOOBIG | Errno::PERM) => {
                self.unstored.write().insert(Identity::of(stat), record)
            }
            Err(error) => return Err(error),
        };
        Ok(())
    }

    fn store_in(&self, holder: &OwnedFd, name: &CStr, record: Record) -> Result<()> {
        self.as_owner(&[holder], || {
            if record != Record::NONE {
                return self.write_xattr(
                    holder,
                    name,
                    record.encode().as_bytes(),
                    XattrFlags::empty(),
                );
            }
            match self.delete_xattr(holder, name) {
                Err(Errno::NODATA) => Ok(()),
                outcome => outcome,
            }
        })
    }

    /// Gives a file's record to a directory that the file is about to get a name in.
    pub(super) fn copy_record(&self, found: &Found, record: Record, directory: &OwnedFd) {
        if !holds_own_record(&found.stat)
            && record != Record::NONE
            && self.store_in(directory, &attribute_in_directory(&found.stat), record).is_err()
        {
            self.unstored.write().insert(Identity::of(&found.stat), record);
        }
    }

    /// Removes what `directory` holds of a file that had its only name there.
    pub(in crate::fs) fn drop_record(&self, stat: &Statx, directory: &OwnedFd) {
        if self.has_virtual_owners() && !holds_own_record(stat) && stat.stx_nlink <= 1 {
            // A record that stays behind is never read again.
            let _ = self.store_in(directory, &attribute_in_directory(stat), Record::NONE);
        }
    }

    /// The same for a file that has been deleted.
    pub(in crate::fs) fn drop_record_of_deleted(&self, stat: &Statx, directory: &OwnedFd) {
        self.drop_record(stat, directory);
        if stat.stx_nlink <= 1 || kind(stat) == FileType::Directory {
            self.unstored.write().remove(&Identity::of(stat));
        }
    }
}
