//! A file of the host, by its path or by a descriptor.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Console, Init, Root, VmConfig};

#[derive(Clone, Debug)]
pub(crate) struct Source {
    /// For a descriptor, the path that leads to it.
    path: PathBuf,
    descriptor: Option<Arc<OwnedFd>>,
}

impl Source {
    pub(crate) fn at(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), descriptor: None }
    }

    pub(crate) fn of(descriptor: impl Into<OwnedFd>) -> Self {
        let descriptor = descriptor.into();
        let path = format!("/proc/self/fd/{}", descriptor.as_raw_fd()).into();
        Self { path, descriptor: Some(descriptor.into()) }
    }

    /// A copy of the descriptor. Opening its path again would take permissions of our own.
    pub(crate) fn given(&self) -> io::Result<Option<File>> {
        self.descriptor.as_ref().map(|it| it.try_clone().map(File::from)).transpose()
    }

    /// Opens a regular file for reading, and returns its length.
    pub(crate) fn open(&self) -> io::Result<(File, u64)> {
        // O_NONBLOCK keeps a FIFO from hanging the open.
        let by_path = || File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&self.path);
        let file = self.given()?.map_or_else(by_path, Ok)?;
        match file.metadata()? {
            metadata if metadata.is_file() => Ok((file, metadata.len())),
            _ => Err(io::Error::other("it is not a regular file")),
        }
    }

    /// What a snapshot can keep of this, which for a descriptor is an empty path.
    pub(crate) fn to_saved(&self) -> std::ffi::OsString {
        if self.descriptor.is_some() { Default::default() } else { self.path.clone().into() }
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.path.as_os_str().is_empty()
    }
}

impl std::ops::Deref for Source {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.path
    }
}

impl VmConfig {
    /// Makes the paths of files absolute, so that they are found again from any working directory.
    /// A socket's path stays as it is, since it has little room to grow.
    pub(crate) fn anchor_paths(&mut self) {
        let init = match &mut self.init {
            Init::Agent(Root::Directory(path) | Root::Image(path)) => Some(path),
            Init::Agent(Root::Host) => None,
            Init::Own { initramfs } => initramfs.as_mut().map(|it| &mut it.path),
        };
        let logs = [&mut self.serial, &mut self.console].map(|console| match console {
            Console::File(path) => Some(path),
            _ => None,
        });
        let sources = (self.disks.iter_mut().filter(|it| !it.vhost_user).map(|it| &mut it.path))
            .chain(self.shares.iter_mut().filter(|it| !it.vhost_user).map(|it| &mut it.path))
            .chain(self.pmem.iter_mut().map(|it| &mut it.path))
            .chain(&mut self.kernel);
        let paths = sources.map(|it| &mut it.path).chain(init).chain(logs.into_iter().flatten());
        for path in paths.chain([&mut self.entropy_source]) {
            *path = std::path::absolute(&path).unwrap_or_else(|_| path.clone());
        }
    }
}
