//! A disk image, locked against conflicting use.
#![allow(unsafe_code)]

use std::fs::{File, Metadata};
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use rustix::fs::{AtFlags, OFlags, StatxFlags, fcntl_getfl, fcntl_setfl, statx};

use super::fingerprint::Tracker;
use super::{Format, PAGE_SIZE, SECTOR_SIZE};

/// Why an image can't be used.
#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    /// Another open file holds a conflicting lock.
    #[error("it is in use; stop its other user, or attach it read-only to both")]
    InUse,
    /// The path names a directory, a pipe or some other kind of file.
    #[error("it is neither a file nor a block device")]
    NotAnImage,
    /// The file's access mode doesn't allow the requested use.
    #[error("it is not open for both reading and writing; open it so, or make it read-only")]
    WrongMode,
    /// The image has the signature of this format. The second field is its path, quoted for a
    /// shell.
    #[error(
        "it is a {} file; convert it with `{}`. If it is raw and only looks like one, as a guest \
         can make it, give image_type=raw (--image-type raw to the daemon, force_raw in the library)",
        .0.name,
        .0.conversion(.1)
    )]
    NotRaw(Format, String),
    /// The image has qcow2's signature, but was not said to be qcow2.
    #[error(
        "it is a qcow2 file. For a disk, give image_type=qcow2 (--image-type qcow2 to the daemon, qcow2 \
         in the library), or a name that ends in .qcow2. For anything else, convert it with `{0}`. If it \
         is raw and only looks like qcow2, as a guest can make it, give image_type=raw"
    )]
    UndeclaredQcow2(String),
    /// The file system doesn't support `O_DIRECT`.
    #[error("its file system has no direct I/O; use it without")]
    NoDirect,
    /// A system call failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<ImageError> for io::Error {
    fn from(error: ImageError) -> Self {
        match error {
            ImageError::Io(error) => error,
            ImageError::InUse => Self::new(io::ErrorKind::ResourceBusy, error),
            _ => Self::new(io::ErrorKind::InvalidInput, error),
        }
    }
}

/// How to open an image.
#[derive(Clone, Copy, Debug, Default)]
pub struct ImageOptions {
    /// Refuse writes, and share the image with other readers.
    pub read_only: bool,
    /// Bypass the host's page cache.
    pub direct: bool,
    /// Treat the image as raw, without checking for other formats.
    pub raw: bool,
    /// Lock only the bytes that the image has now. Some network file systems enforce a lock on a whole
    /// file against all other programs.
    pub locks_byte_range: bool,
    /// Leave a writable image unlocked until [`Image::acquire`], since its guest still runs elsewhere.
    pub starts_released: bool,
}

/// An open, locked image. A read-only image may have many users, and a writable image only one.
#[derive(Debug)]
pub struct Image {
    pub(crate) file: File,
    /// For messages.
    pub(crate) path: PathBuf,
    len: AtomicU64,
    /// The logical block size, which is larger than a sector only if direct I/O requires it.
    pub(crate) block_size: u32,
    pub(crate) options: ImageOptions,
    pub(crate) tracker: Tracker,
    at_open: Metadata,
    is_temporary: bool,
    is_released: AtomicBool,
}

impl Image {
    /// Opens and locks the file or block device at `path`.
    pub fn open(path: &Path, options: ImageOptions) -> Result<Self, ImageError> {
        // O_NONBLOCK keeps a FIFO from hanging the open.
        let file = (File::options().read(true).write(!options.read_only))
            .custom_flags(libc::O_NONBLOCK)
            .open(path)?;
        Self::adopt(file, path, options)
    }

    /// Like [`open`](Self::open), for a file that is already open.
    pub fn adopt(mut file: File, path: &Path, options: ImageOptions) -> Result<Self, ImageError> {
        let mode = fcntl_getfl(&file).map_err(io::Error::from)? & (OFlags::RWMODE | OFlags::PATH);
        if mode != OFlags::RDWR && !(options.read_only && mode == OFlags::RDONLY) {
            return Err(ImageError::WrongMode);
        }
        let kind = file.metadata()?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(ImageError::NotAnImage);
        }
        let is_released = options.starts_released && !options.read_only;
        if !is_released {
            lock(&file, options)?;
        }
        let flags = if options.direct { OFlags::DIRECT } else { OFlags::empty() };
        fcntl_setfl(&file, flags).map_err(|_| ImageError::NoDirect)?;
        let block_size = if options.direct { direct_io_alignment(&file)? } else { SECTOR_SIZE };
        let image = Self {
            len: file.seek(SeekFrom::End(0))?.into(),
            at_open: file.metadata()?,
            file,
            path: path.into(),
            block_size,
            options,
            tracker: Tracker::default(),
            is_temporary: false,
            is_released: is_released.into(),
        };
        if !options.raw {
            image.check_format()?;
        }
        Ok(image)
    }

    /// Unlocks a writable image, for the process that its guest moves to.
    pub fn release(&self) -> io::Result<()> {
        // A second unlock could hit the lock that the other process has on the same open file.
        if !self.is_read_only() && !self.is_released() {
            lock_request(&self.file, libc::F_OFD_SETLK, libc::F_UNLCK, 0..0)?;
            self.is_released.store(true, Relaxed);
        }
        Ok(())
    }

    /// Whether another process may be writing to the image.
    pub fn is_released(&self) -> bool {
        self.is_released.load(Relaxed)
    }

    /// Locks a released image again, and calls `reload` to drop whatever was known of its contents.
    pub fn acquire(&self, reload: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        if self.is_released() {
            lock(&self.file, self.options)?;
            self.len.store((&self.file).seek(SeekFrom::End(0))?, Relaxed);
            self.tracker.forget_scan();
            reload()?;
            self.is_released.store(false, Relaxed);
        }
        Ok(())
    }

    /// Marks an image that ends with this process, and so is never worth a flush.
    pub fn into_temporary(self) -> Self {
        Self { is_temporary: true, ..self }
    }

    /// See [`into_temporary`](Self::into_temporary).
    pub fn is_temporary(&self) -> bool {
        self.is_temporary
    }

    /// Whether writes are refused.
    pub fn is_read_only(&self) -> bool {
        self.options.read_only
    }

    /// Fails if the image has the signature of a format other than raw.
    pub fn check_format(&self) -> Result<(), ImageError> {
        let Some(format) = Format::of(&self.file, self.size())? else { return Ok(()) };
        // The suggested command can't mistake an absolute path for an option or a protocol prefix.
        let path = std::path::absolute(&self.path)?.display().to_string();
        let quoted = format!("'{}'", path.replace('\'', r"'\''"));
        Err(match format.name {
            "qcow2" => ImageError::UndeclaredQcow2(format.conversion(&quoted)),
            _ => ImageError::NotRaw(format, quoted),
        })
    }

    /// The path with which the image was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The file's metadata from just after it was locked.
    pub fn metadata_at_open(&self) -> &Metadata {
        &self.at_open
    }

    /// The image's length in bytes, as it was opened or has been grown.
    #[inline]
    pub fn size(&self) -> u64 {
        self.len.load(Relaxed)
    }

    /// Lengthens the image with a hole, unless another program has lengthened it already.
    pub(crate) fn grow(&self, len: u64) -> io::Result<()> {
        if (&self.file).seek(SeekFrom::End(0))? < len {
            if !self.at_open.is_file() {
                let why = "its block device is too small; grow that first";
                return Err(io::Error::new(io::ErrorKind::StorageFull, why));
            }
            self.file.set_len(len)?;
        }
        self.len.fetch_max(len, Relaxed);
        Ok(())
    }

    /// A serial number that tells this image from the host's others. It is the one that Cloud Hypervisor
    /// gives, so a guest that comes from there keeps its names in `/dev/disk/by-id`.
    pub fn default_serial(&self) -> String {
        let file = &self.at_open;
        let mut serial = format!("{}{}{}", file.dev(), file.rdev(), file.ino());
        serial.truncate(crate::block::MAX_SERIAL_LEN);
        serial
    }

    /// The open file.
    pub fn file(&self) -> &File {
        &self.file
    }
}

fn direct_io_alignment(file: &File) -> io::Result<u32> {
    Ok(match statx(file, c"", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN)?.stx_dio_offset_align {
        0 => PAGE_SIZE,
        unit => unit.max(SECTOR_SIZE),
    })
}

/// Takes an open file description (OFD) lock, the kind that QEMU and Cloud Hypervisor also take.
fn lock(mut file: &File, options: ImageOptions) -> Result<(), ImageError> {
    // QEMU read-locks one byte for each thing that it does with an image, and one for each that it
    // forbids. So a reader that locked the whole file would forbid QEMU to read.
    const QEMU_WRITES: i64 = 101;
    const QEMU_FORBIDS_CHANGES: Range<i64> = 201..204;
    if !options.read_only {
        // A length of 0 means the whole file.
        let len = if options.locks_byte_range { file.seek(SeekFrom::End(0))? } else { 0 };
        return lock_request(file, libc::F_OFD_SETLK, libc::F_WRLCK, 0..len as i64).map(drop);
    }
    lock_request(file, libc::F_OFD_SETLK, libc::F_RDLCK, QEMU_FORBIDS_CHANGES)?;
    let other = lock_request(file, libc::F_OFD_GETLK, libc::F_WRLCK, QEMU_WRITES..QEMU_WRITES + 1)?;
    // A lock from the file's start is that of another program's reader.
    if i32::from(other.l_type) != libc::F_UNLCK && other.l_start != 0 {
        return Err(ImageError::InUse);
    }
    Ok(())
}

fn lock_request(
    file: &File,
    command: i32,
    kind: i32,
    bytes: Range<i64>,
) -> Result<libc::flock, ImageError> {
    let mut range = libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: bytes.start,
        l_len: bytes.end - bytes.start,
        l_pid: 0,
    };
    // SAFETY: both commands access only the `flock`, which outlives the call.
    if unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut range) } == 0 {
        return Ok(range);
    }
    match io::Error::last_os_error() {
        error if error.kind() == io::ErrorKind::WouldBlock => Err(ImageError::InUse),
        error => Err(error.into()),
    }
}
