//! A raw disk image, locked against conflicting use.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;

/// Why an image can't be used.
#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    /// Another user holds a conflicting lock.
    #[error("it is in use; stop its other user, or attach it read-only to both")]
    InUse,
    /// It is a directory, a pipe or the like.
    #[error("it is neither a file nor a block device")]
    NotAnImage,
    /// The host refused.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// An open image. Many may share a read-only one; a writable one has a single user.
#[derive(Debug)]
pub struct Image {
    pub(super) file: File,
    pub(super) len: u64,
    pub(super) read_only: bool,
}

impl Image {
    /// Opens and locks the file or block device at `path`.
    pub fn open(path: &Path, read_only: bool) -> Result<Self, ImageError> {
        // O_NONBLOCK keeps a FIFO from hanging the open, and means nothing to an image.
        let mut options = File::options();
        let mut file =
            options.read(true).write(!read_only).custom_flags(libc::O_NONBLOCK).open(path)?;
        let kind = file.metadata()?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(ImageError::NotAnImage);
        }
        lock(&file, read_only)?;
        let len = file.seek(SeekFrom::End(0))?;
        Ok(Self { file, len, read_only })
    }

    /// The file, for a look at what it holds.
    pub fn file(&self) -> &File {
        &self.file
    }
}

/// Takes an open-file-description lock, the kind that QEMU and Cloud Hypervisor take too.
fn lock(file: &File, shared: bool) -> Result<(), ImageError> {
    let whole_file = libc::flock {
        l_type: if shared { libc::F_RDLCK } else { libc::F_WRLCK } as _,
        l_whence: libc::SEEK_SET as _,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    };
    // SAFETY: F_OFD_SETLK only reads the `flock`, which outlives the call.
    if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &whole_file) } == 0 {
        return Ok(());
    }
    match io::Error::last_os_error() {
        error if error.kind() == io::ErrorKind::WouldBlock => Err(ImageError::InUse),
        error => Err(error.into()),
    }
}
