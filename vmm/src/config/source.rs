//! A file of the host, given by its path or by a file descriptor.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::formats::{AnyPath, describe_format};
use super::{Connection, Console, Root, VmConfig};

#[derive(Clone, Debug)]
pub(crate) struct Source {
    /// For an fd, its path in `/proc/self/fd`.
    path: PathBuf,
    fd: Option<Arc<OwnedFd>>,
}
describe_format!(Source, "PATH", { "type": "string" });

impl Source {
    pub(crate) fn from_path(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), fd: None }
    }

    pub(crate) fn from_fd(fd: impl Into<OwnedFd>) -> Self {
        let fd = fd.into();
        let path = format!("/proc/self/fd/{}", fd.as_raw_fd()).into();
        Self { path, fd: Some(fd.into()) }
    }

    /// Duplicates the fd, if there is one. Reopening its path would need permission to open the file.
    pub(crate) fn duplicate_fd(&self) -> io::Result<Option<File>> {
        match &self.fd {
            Some(fd) => Ok(Some(fd.try_clone()?.into())),
            None => Ok(None),
        }
    }

    /// Opens a regular file for reading, and returns it with its length.
    pub(crate) fn open(&self) -> io::Result<(File, u64)> {
        let file = match self.duplicate_fd()? {
            Some(file) => file,
            // O_NONBLOCK keeps a FIFO from hanging the open.
            None => File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&self.path)?,
        };
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        Ok((file, metadata.len()))
    }

    /// Whether this comes from a snapshot of a VM that was given an fd here.
    pub(crate) fn is_lost_fd(&self) -> bool {
        self.path.as_os_str().is_empty()
    }
}

impl std::ops::Deref for Source {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.path
    }
}

/// A snapshot has an empty path in place of an fd, whose number means nothing to another process.
impl Serialize for Source {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        if self.fd.is_some() && !out.is_human_readable() {
            return out.serialize_str("");
        }
        AnyPath::serialize(&self.path, out)
    }
}

impl<'de> Deserialize<'de> for Source {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        AnyPath::deserialize(input).map(Self::from_path)
    }
}

impl VmConfig {
    /// Whether any file or tap is given as an fd.
    pub(crate) fn has_fds(&self) -> bool {
        let mut sources = (self.disks.iter().flat_map(|disk| &disk.path))
            .chain(self.shares.iter().flat_map(|share| &share.path))
            .chain(self.pmem.iter().map(|pmem| &pmem.path))
            .chain(&self.payload.kernel);
        sources.any(|source| source.fd.is_some())
            || self
                .networks
                .iter()
                .any(|network| matches!(network.connection(), Connection::TapFds(_)))
    }

    /// Makes the paths of files absolute, so that a restore finds them from any working directory.
    /// Socket paths stay as they are, since they may have only 107 bytes.
    pub(crate) fn make_paths_absolute(&mut self) {
        let sources = (self.disks.iter_mut().flat_map(|disk| &mut disk.path))
            .chain(self.shares.iter_mut().flat_map(|share| &mut share.path))
            .chain(self.pmem.iter_mut().map(|pmem| &mut pmem.path))
            .chain(&mut self.payload.kernel)
            .chain(&mut self.payload.firmware)
            .chain(&mut self.payload.initramfs)
            .chain([&mut self.rng.source]);
        for source in sources {
            make_absolute(&mut source.path);
        }
        if let Some(Root::Directory(path) | Root::Image(path)) = &mut self.root {
            make_absolute(path);
        }
        for console in [&mut self.serial, &mut self.console] {
            if let Console::File(path) = console {
                make_absolute(path);
            }
        }
    }
}

fn make_absolute(path: &mut PathBuf) {
    if let Ok(absolute) = std::path::absolute(&path) {
        *path = absolute;
    }
}
