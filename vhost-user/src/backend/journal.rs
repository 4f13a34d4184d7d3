//! The file from which a restarted daemon recovers the requests that were in flight.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use ringlet_virtqueue::{Journal, Memory};
use vm_memory::{Bytes, FileOffset, GuestAddress, GuestMemoryMmap};

use super::MAX_RING_SIZE;

/// The file's first bytes, with the version of its format.
const MAGIC: [u8; 16] = *b"ringlet journal1";
/// Where a block daemon records the device number, inode number and birth time of its image.
const IMAGE: GuestAddress = GuestAddress(16);
/// A byte that is 1 once a flush of that image has failed.
const FLUSH_FAILED: GuestAddress = GuestAddress(40);
const IN_HEADER: &str = "the header is mapped";
const FIRST_QUEUE: u64 = 128;
const QUEUE_LEN: u64 = Journal::size(MAX_RING_SIZE) as u64;

/// A mapped file with one journal for each virtqueue. It is never synced, since a host crash ends
/// the guest too.
///
/// Dropping this removes the file, unless a virtqueue was left running or a flush has failed.
pub struct JournalFile {
    path: PathBuf,
    store: Memory,
    queues: usize,
}

impl JournalFile {
    /// Opens or creates the journal at `path`.
    pub fn open(path: &Path, queues: usize) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        let file = options.open(path)?;
        let metadata = file.metadata()?;
        let mut magic = MAGIC;
        if !metadata.is_file()
            || metadata.uid() != rustix::process::geteuid().as_raw()
            || metadata.len() > 0 && (file.read_exact_at(&mut magic, 0).is_err() || magic != MAGIC)
        {
            return Err(io::Error::other("it is no journal of this user's; choose another path"));
        }
        file.try_lock().map_err(|_| io::Error::other("another daemon uses it"))?;
        file.write_all_at(&MAGIC, 0)?;
        // Allocate now, so that a full file system gives an error here and no SIGBUS later.
        let len = FIRST_QUEUE + queues as u64 * QUEUE_LEN;
        rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, len)?;
        let range = (GuestAddress(0), len as usize, Some(FileOffset::new(file, 0)));
        let mapping = GuestMemoryMmap::from_ranges_with_files([range]).map_err(io::Error::other)?;
        Ok(Self { path: std::path::absolute(path)?, store: Memory::new(mapping), queues })
    }

    /// Whether the journal was written by a daemon that served `image`.
    pub fn is_of_image(&self, image: &Metadata) -> bool {
        self.store.mapping().read_obj::<[u64; 3]>(IMAGE).expect(IN_HEADER) == identity(image)
    }

    /// Records `image` as the journal's image, and clears the record of a failed flush.
    pub fn set_image(&self, image: &Metadata) {
        self.store.mapping().write_obj(0u8, FLUSH_FAILED).expect(IN_HEADER);
        self.store.mapping().write_obj(identity(image), IMAGE).expect(IN_HEADER);
    }

    /// Whether a flush of the image has failed, in this process or before a restart.
    pub fn has_failed_flush(&self) -> bool {
        self.store.mapping().read_obj::<u8>(FLUSH_FAILED).expect(IN_HEADER) != 0
    }

    /// Records that a flush has failed.
    pub fn note_failed_flush(&self) {
        self.store.mapping().write_obj(1u8, FLUSH_FAILED).expect(IN_HEADER);
    }

    /// The journal's absolute path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn of_queue(&self, index: usize) -> Journal {
        let offset = FIRST_QUEUE + index as u64 * QUEUE_LEN;
        Journal {
            store: self.store.clone(),
            offset,
            guest: [0; 2],
            required: false,
            frontend_index: None,
        }
    }
}

/// Includes the birth time, since a new file may reuse the inode number of a removed one.
fn identity(file: &Metadata) -> [u64; 3] {
    let birth = file.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    [file.dev(), file.ino(), birth.unwrap_or_default().as_nanos() as u64]
}

impl Drop for JournalFile {
    fn drop(&mut self) {
        let is_clear = (0..self.queues).all(|index| self.of_queue(index).is_clear());
        if is_clear && !self.has_failed_flush() {
            let _ = fs::remove_file(&self.path);
        }
    }
}
