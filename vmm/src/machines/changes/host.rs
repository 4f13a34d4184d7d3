//! A shared directory on the host. The guest chooses the paths, so none may pass through a symlink.

use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ringlet_agent::archive;
use ringlet_devices::fs::Filter;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use twox_hash::XxHash3_128;

use super::Version;
use crate::config::Share;
use crate::error::{Error, Result};

/// Passes a file's contents on, and describes them.
pub struct Hashing<W> {
    out: W,
    hasher: XxHash3_128,
    len: u64,
    max_len: u64,
}

impl<W: Write> Hashing<W> {
    pub fn new(out: W, max_len: u64) -> Self {
        Self { out, hasher: XxHash3_128::new(), len: 0, max_len }
    }

    pub fn version(&self, mode: u32) -> Version {
        Version::File { mode, len: self.len, hash: self.hasher.finish_128() }
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if bytes.len() as u64 > self.max_len - self.len {
            return Err(io::Error::other("the changes are larger than the machine's disk"));
        }
        let len = self.out.write(bytes)?;
        self.hasher.write(&bytes[..len]);
        self.len += len as u64;
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

pub struct HostTree {
    pub path: PathBuf,
    root: File,
    filter: Filter,
}

impl HostTree {
    pub fn open(share: &Share) -> Result<Self> {
        let path = share.path.as_deref().unwrap_or("".as_ref());
        let root = File::open(path).map_err(Error::unusable("a shared directory", path))?;
        Ok(Self { path: path.into(), root, filter: Filter::hiding(share.patterns()?) })
    }

    pub fn hides(&self, name: &OsStr) -> bool {
        !CString::new(name.as_bytes()).is_ok_and(|name| self.filter.shows(&name))
    }

    fn open_below(&self, path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
        let how = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        let path = Path::new(".").join(path);
        fs::openat2(&self.root, path, flags | OFlags::CLOEXEC, Mode::empty(), how)
    }

    pub fn open_file(&self, path: &Path) -> io::Result<File> {
        Ok(self.open_below(path, OFlags::NONBLOCK)?.into())
    }

    /// The directory that has `path`, and the name in it.
    pub fn open_parent<'a>(&self, path: &'a Path) -> rustix::io::Result<(OwnedFd, &'a OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        Ok((self.open_below(parent, OFlags::PATH | OFlags::DIRECTORY)?, name))
    }

    pub fn list(&self, directory: &Path) -> io::Result<Vec<OsString>> {
        archive::list(self.open_below(directory, OFlags::DIRECTORY)?)
    }

    /// What is at `path`, and its ctime.
    pub fn version(&self, path: &Path) -> io::Result<(Version, Duration)> {
        let found = self.open_parent(path).and_then(|(parent, name)| {
            Ok((fs::statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW)?, parent, name))
        });
        let (stat, parent, name) = match found {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => {
                return Ok((Version::Absent, Duration::ZERO));
            }
            found => found?,
        };
        let mode = stat.st_mode & 0o777;
        let version = match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => Version::Directory { mode },
            FileType::RegularFile => {
                let mut contents = Hashing::new(io::sink(), u64::MAX);
                io::copy(&mut self.open_file(path)?, &mut contents)?;
                contents.version(mode)
            }
            FileType::Symlink => {
                Version::Symlink(OsString::from_vec(fs::readlinkat(parent, name, [])?.into_bytes()))
            }
            _ => Version::Special,
        };
        Ok((version, Duration::new(stat.st_ctime.max(0) as u64, stat.st_ctime_nsec as u32)))
    }
}
