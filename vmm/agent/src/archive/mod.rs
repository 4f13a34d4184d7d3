//! Trees of files on their way into or out of a guest. Both ends run the same code.
//!
//! An archive is a sequence of [`protocol`](crate::protocol) messages. An entry has a single name and
//! never a path, and a directory's entries follow it. So a receiver that opens one name at a time, and
//! follows no symlink, stays in its directory whatever the sender claims.

mod read;
mod unpack;
mod write;

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub use read::Reader;
use rustix::fs::{Dir, Mode, OFlags, openat};
use serde::{Deserialize, Serialize};
pub use unpack::{replace_file, replace_with_symlink, unpack};
pub use write::Writer;

/// The deepest nesting of directories. Each level takes file descriptors at both ends.
pub const MAX_DEPTH: usize = 256;

/// A file of any kind.
#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    /// Its name in its directory.
    pub name: OsString,
    /// What it is.
    pub kind: Kind,
    /// Its permission bits.
    pub mode: u32,
    /// Its mtime, in seconds and nanoseconds.
    pub modified: (i64, u32),
}

/// The kind of an [`Entry`].
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    /// A regular file, whose contents follow.
    File,
    /// A directory, all of whose entries follow.
    Directory,
    /// A directory of an overlay, of which only the changed entries follow.
    ChangedDirectory,
    /// A symlink with this target.
    Symlink(OsString),
    /// A name that was removed from an overlay.
    Removed,
    /// A device, a FIFO or a socket, which can't be copied.
    Special,
}

#[derive(Serialize, Deserialize)]
enum Part {
    Entry(Entry),
    Data(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Ends a file's data, or a directory's entries.
    End,
    /// The sender gives up, for this reason.
    Failed(String),
}

/// Opens the directory `name`, unless that is a symlink.
pub fn open_directory(parent: impl AsFd, name: impl AsRef<Path>) -> io::Result<OwnedFd> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(openat(parent, name.as_ref(), flags, Mode::empty())?)
}

/// The names in a directory, sorted.
pub fn list(directory: impl AsFd) -> io::Result<Vec<OsString>> {
    let mut names = Vec::new();
    for entry in Dir::read_from(directory)? {
        let name = std::ffi::OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned();
        if name != "." && name != ".." {
            names.push(name);
        }
    }
    names.sort_unstable();
    Ok(names)
}

/// Says which file an error is about.
pub fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{path:?}: {error}"))
}
