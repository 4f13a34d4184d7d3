//! A pmem image, mapped into this process for a guest.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ringlet_state::image::Fingerprint;
use ringlet_sys::page_size;
use ringlet_virtqueue::DeviceMemory;
use rustix::fs::{
    FallocateFlags, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT, fallocate, fstatfs, futimens,
};
use rustix::io::Errno;
use rustix::mm::ProtFlags;

use crate::image::Image;
use crate::regions::{Source, Window};

/// Linux requires the address and the size of pmem to be multiples of this.
pub const ALIGNMENT: u64 = 2 << 20;
const ZFS_MAGIC: i64 = 0x2fc1_2fc1;

/// What becomes of the guest's writes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Writes {
    /// Writes reach the file.
    Kept,
    /// Writes go to private copies of the file's pages.
    Discarded,
    /// The mapping is read-only.
    Refused,
}

/// An image that is mapped into this process. Only the guest and system calls access the mapping,
/// since touching a page that the file can't provide would raise SIGBUS.
pub struct MappedImage {
    image: Image,
    window: Window,
    writes: Writes,
    /// How many bytes of the window the file backs.
    mapped_len: u64,
    /// Whether a snapshot may have recorded the file's current stamp.
    is_stamped: AtomicBool,
}

/// Sets the mtime. This also updates the ctime, and so changes the file's stamp.
fn set_mtime(file: &File, mtime: Timespec) -> io::Result<()> {
    let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
    Ok(futimens(file, &Timestamps { last_access: now, last_modification: mtime })?)
}

/// Allocates and unshares the file's blocks, because a store to a mapping can't report a full file
/// system.
fn reserve_blocks(file: &File, len: u64) -> io::Result<()> {
    if !file.metadata()?.is_file() {
        return Ok(());
    }
    for mode in [FallocateFlags::empty(), FallocateFlags::UNSHARE_RANGE] {
        match fallocate(file, mode, 0, len) {
            Ok(()) | Err(Errno::OPNOTSUPP) => {}
            Err(Errno::NOSPC | Errno::DQUOT) => {
                let message = format!(
                    "its file system has no room for all {} MiB of it; free some space, or use it \
                     as a disk",
                    len >> 20
                );
                return Err(io::Error::new(io::ErrorKind::StorageFull, message));
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

impl MappedImage {
    /// Maps the first `size` bytes, which must be a multiple of [`ALIGNMENT`], or else the whole
    /// image. A shorter image is padded with zeroes, except with [`Writes::Kept`]: writes to the
    /// padding would be lost, so that is an error.
    pub fn new(image: Image, size: Option<u64>, writes: Writes) -> io::Result<Self> {
        let file = image.file();
        let len = image.size();
        let size = size.unwrap_or(len.next_multiple_of(ALIGNMENT)).max(ALIGNMENT);
        if len == 0 || writes == Writes::Kept && len < size {
            return Err(io::Error::other(format!(
                "it has {len} bytes and needs {size}; lengthen it with `truncate -s {}M`",
                size >> 20
            )));
        }
        let window = Window::new(size)?;
        let mapped_len = len.min(size);
        let pages = 0..mapped_len.next_multiple_of(page_size());
        let mut access = ProtFlags::READ;
        access.set(ProtFlags::WRITE, writes != Writes::Refused);
        if pages.end < size {
            window.clear(pages.end..size, access)?;
        }
        let source = Source { file: file.as_fd(), offset: 0, writable: writes == Writes::Kept };
        match writes {
            Writes::Discarded => window.map_private(pages, file.as_fd())?,
            Writes::Kept | Writes::Refused => window.map(pages, Some(source))?,
        }
        if writes == Writes::Kept {
            let reserved = reserve_blocks(file, size);
            // `fallocate` changes the mtime but not the contents. Restore the mtime, because
            // snapshots of format 1 compare it.
            let before = image.metadata_at_open();
            let _ =
                set_mtime(file, Timespec { tv_sec: before.mtime(), tv_nsec: before.mtime_nsec() });
            reserved?;
        }
        Ok(Self { image, window, writes, mapped_len, is_stamped: true.into() })
    }

    /// The image that is mapped.
    pub fn image(&self) -> &Image {
        &self.image
    }

    /// As in [`Image::fingerprint`]. The guest must be paused.
    pub fn fingerprint(&self, wants_digest: bool) -> io::Result<Fingerprint> {
        if self.writes != Writes::Kept {
            return self.image.fingerprint(wants_digest);
        }
        self.sync()?;
        self.is_stamped.store(true, Relaxed);
        let stamp = self.image.settled_stamp()?;
        let needs_digest = wants_digest || stamp.is_none();
        Ok(Fingerprint {
            stamp,
            digest: needs_digest.then(|| self.image.read_digest()).transpose()?,
        })
    }

    /// Changes the file's stamp. Call this before the guest runs: on some file systems, such as
    /// tmpfs, a store to a mapping doesn't update the file's times, so a restore would take the
    /// image as unchanged.
    pub fn expect_writes(&self) {
        if self.writes == Writes::Kept && self.is_stamped.swap(false, Relaxed) {
            // Only the file's owner may update the ctime and keep the mtime.
            let set = |tv_nsec| set_mtime(self.image.file(), Timespec { tv_sec: 0, tv_nsec });
            if let Err(error) = set(UTIME_OMIT).or_else(|_| set(UTIME_NOW)) {
                tracing::warn!("can't mark {} as changed: {error}", self.image.path().display());
            }
        }
    }

    /// What becomes of the guest's writes.
    pub fn writes(&self) -> Writes {
        self.writes
    }

    /// Makes all writes so far durable, if they are kept.
    pub fn sync(&self) -> io::Result<()> {
        match self.writes {
            Writes::Kept => self.image.file().sync_data().and_then(|()| self.check_length()),
            Writes::Discarded | Writes::Refused => Ok(()),
        }
    }

    /// Fails if a page fault in the mapping might fail, because the file was truncated or its file
    /// system is full.
    pub fn check(&self) -> io::Result<()> {
        self.check_length()?;
        let metadata = self.image.file().metadata()?;
        let disk = fstatfs(self.image.file())?;
        let is_sparse = metadata.blocks() * 512 < self.mapped_len;
        let is_written = self.writes == Writes::Kept;
        let may_need_blocks = match disk.f_type {
            // On tmpfs, even reading a hole allocates a page.
            libc::TMPFS_MAGIC => is_sparse,
            // These are copy-on-write, so every write needs a new block.
            libc::BTRFS_SUPER_MAGIC | ZFS_MAGIC => is_written,
            _ => is_sparse && is_written,
        };
        let is_full = disk.f_blocks > 0 && disk.f_bavail == 0;
        if metadata.is_file() && may_need_blocks && is_full {
            return Err(io::Error::new(io::ErrorKind::StorageFull, "its file system is full"));
        }
        Ok(())
    }

    fn check_length(&self) -> io::Result<()> {
        match self.image.file().seek(SeekFrom::End(0))? {
            len if len < self.mapped_len => {
                Err(io::Error::other(format!("it was truncated to {len} bytes while in use")))
            }
            _ => Ok(()),
        }
    }
}

#[allow(unsafe_code)]
// SAFETY: this is the range of the window, which the image owns and never replaces.
unsafe impl DeviceMemory for MappedImage {
    fn start(&self) -> usize {
        self.window.start()
    }

    fn size(&self) -> u64 {
        self.window.size()
    }
}
