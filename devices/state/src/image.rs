//! Fingerprints, which tell whether a disk or pmem image has changed since a snapshot.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};

/// A hash of an image's contents, in which holes count as zeroes.
pub type Digest = [u8; 16];

/// The fields of `stat` that change whenever a file is written to, copied or replaced.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Stamp {
    /// The inode number.
    #[serde(rename = "inode")]
    pub inode: u64,
    /// The size in bytes.
    #[serde(rename = "len")]
    pub len: u64,
    /// The modification time, in seconds and nanoseconds since 1970.
    #[serde(rename = "mtime")]
    pub mtime: (i64, i64),
    /// The inode change time, in the same form.
    #[serde(rename = "ctime")]
    pub ctime: (i64, i64),
}

impl Stamp {
    /// The stamp of a regular file. A block device has none, since writes don't update its times.
    pub fn of(file: &Metadata) -> Option<Self> {
        file.is_file().then(|| Self {
            inode: file.ino(),
            len: file.len(),
            mtime: (file.mtime(), file.mtime_nsec()),
            ctime: (file.ctime(), file.ctime_nsec()),
        })
    }
}

/// What a snapshot records of an image. At least one field is present.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Fingerprint {
    /// Absent if the file's times can't be relied on.
    #[serde(rename = "stamp")]
    pub stamp: Option<Stamp>,
    /// Absent if only the original file may match, and no copy of it.
    #[serde(rename = "digest")]
    pub digest: Option<Digest>,
}
