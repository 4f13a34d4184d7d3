//! How a disk's blocks are laid out in its image.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ringlet_virtqueue::{Readable, Writable};

/// The formats that a disk's image can have. None is ever chosen by an image's contents, which a guest
/// can write.
#[derive(Clone, Debug, Default)]
pub enum DiskFormat {
    /// The image is the disk.
    #[default]
    Raw,
    /// QEMU's format.
    Qcow2 {
        /// Where a backing file's relative path begins. With `None`, a backing file is refused.
        backing_directory: Option<PathBuf>,
    },
}

impl DiskFormat {
    /// qcow2, for the image at `path`.
    pub fn qcow2(path: &Path, follows_backing_files: bool) -> Self {
        let directory = path.parent().unwrap_or(Path::new(""));
        Self::Qcow2 { backing_directory: follows_backing_files.then(|| directory.into()) }
    }

    /// Whether the image's name says that it is qcow2.
    pub fn is_named_qcow2(path: &Path) -> bool {
        path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("qcow2"))
    }
}

/// The place in the image that has all of a request's data.
pub(super) struct Extent {
    pub offset: u64,
    /// While this exists, the format gives that place to nothing else.
    pub _hold: Option<Arc<()>>,
}

/// Offsets and lengths are in bytes, and lie within the disk's last block. Every method but
/// [`locate`](Self::locate) may block.
pub(super) trait Format: Send + Sync {
    /// The disk's size in bytes.
    fn size(&self) -> u64;

    /// Finds a transfer that an engine can make with one call on the image.
    fn locate(&self, offset: u64, len: usize, is_write: bool) -> Option<Extent>;

    fn read(&self, offset: u64, buffers: Writable) -> io::Result<()>;

    /// Like [`read`](Self::read), into the host's memory.
    fn read_bytes(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()>;

    fn write(&self, offset: u64, data: Readable) -> io::Result<()>;

    /// Frees as much of the range as is cheap to free.
    fn discard(&self, offset: u64, len: u64) -> io::Result<()>;

    fn zero(&self, offset: u64, len: u64, unmap: bool) -> io::Result<()>;

    fn grow(&self, size: u64) -> io::Result<()>;

    /// Makes all completed writes durable, with `sync` in place of `fdatasync`. Calls must not overlap.
    fn flush(&self, sync: &mut dyn FnMut() -> io::Result<()>) -> io::Result<()> {
        sync()
    }

    /// Reads the image's metadata again, which another process may have changed. Nothing is unsaved.
    fn reload(&self) -> io::Result<()> {
        Ok(())
    }

    /// Whether some change would end with this process.
    fn has_unsaved_changes(&self) -> bool {
        false
    }

    /// Whether a request that has changed the disk must flush before it completes.
    fn needs_flush(&self) -> bool {
        false
    }
}
