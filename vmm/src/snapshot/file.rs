//! The file that holds a snapshot: a header, pages, images, and the state. `docs/snapshots.md` describes it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crc32fast::Hasher;
use ringlet_state::snapshot::FORMAT;
use ringlet_sys::sigxfsz;
use ringlet_sys::{MIN_PAGE_SIZE, page_size};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::config::Source;

const NAME: &str = "vm.snapshot";
const PARTIAL_NAME: &str = "vm.snapshot.partial";
/// A receipt records that a file has been verified, so that it isn't read again. This one is for the
/// snapshot's pages.
const RECEIPT_NAME: &str = "vm.snapshot.verified";
/// The receipts for copies of images, each a digest and a stamp.
pub const IMAGE_RECEIPTS_NAME: &str = "images.verified";

const MAGIC: [u8; 16] = *b"ringlet snapshot";
pub const FIRST_PAGE: u64 = MIN_PAGE_SIZE;
/// How much is read or written at once.
pub const BATCH: u64 = 1 << 20;

/// Only the magic and the version keep their offsets in every format.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Header {
    magic: [u8; 16],
    version: u32,
    pages_checksum: u32,
    state_offset: u64,
    state_len: u64,
    state_checksum: u32,
    header_checksum: u32,
    /// The bytes of images between the pages and the state.
    images_len: u64,
}

pub fn damaged(part: &str) -> io::Error {
    let cause = format!("it is damaged ({part}); get another copy");
    io::Error::new(io::ErrorKind::InvalidData, cause)
}

impl Header {
    fn checksum(&self) -> u32 {
        let mut hasher = Hasher::new();
        hasher.update(&self.as_bytes()[..std::mem::offset_of!(Self, header_checksum)]);
        // Formats up to 3 have zeroes here, outside the checksum.
        if self.images_len != 0 {
            hasher.update(self.images_len.as_bytes());
        }
        hasher.finalize()
    }

    fn end_of_pages(&self) -> u64 {
        self.state_offset.saturating_sub(self.images_len)
    }

    fn read(file: &File, len: u64) -> io::Result<Self> {
        let refuse = |cause: String| Err(io::Error::new(io::ErrorKind::InvalidData, cause));
        let mut header = Self::new_zeroed();
        let found = len.min(size_of::<Self>() as u64) as usize;
        file.read_exact_at(&mut header.as_mut_bytes()[..found], 0)?;
        if !MAGIC.starts_with(&header.magic[..found.min(MAGIC.len())]) {
            return refuse(format!("its {NAME} is not a snapshot of Ringlet's, or is damaged"));
        }
        if header.version > FORMAT {
            let version = header.version;
            return refuse(format!(
                "it has format {version}, and this Ringlet knows up to {FORMAT}; use a newer one"
            ));
        }
        let is_whole = found == size_of::<Self>();
        if is_whole && header.header_checksum != header.checksum() {
            return Err(damaged("the header's checksum is wrong"));
        }
        match header.state_offset.saturating_add(header.state_len) {
            _ if !is_whole => refuse(format!("it is cut short at {len} bytes; get another copy")),
            end if end > len => {
                refuse(format!("it is cut short, at {len} of {end} bytes; get another copy"))
            }
            end if end < len => Err(damaged("bytes follow its end")),
            _ => Ok(header),
        }
    }

    /// Changes whenever the file is written to, copied or replaced.
    fn receipt(&self, file: &File) -> io::Result<Vec<u8>> {
        let metadata = file.metadata()?;
        let modified = (metadata.mtime(), metadata.mtime_nsec());
        let changed = (metadata.ctime(), metadata.ctime_nsec());
        Ok(format!("{} {modified:?} {changed:?} {}\n", metadata.ino(), self.header_checksum).into())
    }

    fn verify_pages(&self, file: &File) -> io::Result<()> {
        let mut hasher = Hasher::new();
        let mut buffer = vec![0; BATCH as usize];
        for offset in (FIRST_PAGE..self.end_of_pages()).step_by(buffer.len()) {
            let part = &mut buffer[..BATCH.min(self.end_of_pages() - offset) as usize];
            file.read_exact_at(part, offset)?;
            hasher.update(part);
        }
        if hasher.finalize() != self.pages_checksum {
            return Err(damaged("the memory's checksum is wrong"));
        }
        Ok(())
    }
}

/// A file whose checksums are right.
pub struct Opened {
    pub file: File,
    pub format: u32,
    pub end_of_pages: u64,
    pub end_of_images: u64,
    pub state: Vec<u8>,
}

/// Opens and verifies a snapshot. Reading all pages would undo the gain of mapping them, so their
/// checksum is verified only once for each copy of the file.
pub fn open(directory: &Path) -> io::Result<Opened> {
    let (file, len) =
        Source::from_path(directory.join(NAME)).open().map_err(|error| match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => {
                io::Error::new(error.kind(), format!("that is no directory with a {NAME} in it"))
            }
            _ => error,
        })?;
    let header = Header::read(&file, len)?;
    let mut state = vec![0; header.state_len as usize];
    file.read_exact_at(&mut state, header.state_offset)?;
    if crc32fast::hash(&state) != header.state_checksum {
        return Err(damaged("the state's checksum is wrong"));
    }
    let receipt = header.receipt(&file)?;
    if !fs::read(directory.join(RECEIPT_NAME)).is_ok_and(|found| found == receipt) {
        header.verify_pages(&file)?;
        write_receipt(&directory.join(RECEIPT_NAME), &receipt);
    }
    Ok(Opened {
        file,
        format: header.version,
        end_of_pages: header.end_of_pages(),
        end_of_images: header.state_offset,
        state,
    })
}

/// If this fails, as in a read-only directory, the file is just verified again next time.
pub fn write_receipt(path: &Path, receipt: &[u8]) {
    let _ = fs::remove_file(path);
    let _ = sigxfsz::blocked_during(|| File::create_new(path)?.write_all_at(receipt, 0));
}

/// A snapshot that is being written. Until it is committed, the directory keeps its earlier one.
pub struct Draft {
    path: PathBuf,
    /// Locked against other writers.
    directory: File,
    file: File,
    hasher: Hasher,
    end: u64,
    images_len: u64,
    is_committed: bool,
}

impl Draft {
    pub fn begin(path: &Path) -> io::Result<Self> {
        fs::create_dir_all(path)?;
        let directory = File::open(path)?;
        directory.try_lock().map_err(|error| match error {
            fs::TryLockError::WouldBlock => {
                io::Error::new(io::ErrorKind::ResourceBusy, "another VM is being saved there")
            }
            fs::TryLockError::Error(error) => error,
        })?;
        // A crash may have left one.
        let _ = fs::remove_file(path.join(PARTIAL_NAME));
        // The file will hold all of the guest's secrets.
        let file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(path.join(PARTIAL_NAME))?;
        Ok(Self {
            path: path.into(),
            directory,
            file,
            hasher: Hasher::new(),
            end: FIRST_PAGE,
            images_len: 0,
            is_committed: false,
        })
    }

    /// Leaves a hole of `gap` bytes, adds pages, and returns their offset.
    pub fn append(&mut self, gap: u64, pages: &[u8]) -> io::Result<u64> {
        let offset = (self.end + gap).next_multiple_of(page_size());
        for _ in 0..(offset - self.end) / MIN_PAGE_SIZE {
            self.hasher.update(&[0; MIN_PAGE_SIZE as usize]);
        }
        self.hasher.update(pages);
        self.file.write_all_at(pages, offset)?;
        self.end = offset + pages.len() as u64;
        Ok(offset)
    }

    /// Returns where to put `len` bytes of an image. No pages may follow.
    pub fn reserve_for_image(&mut self, len: u64) -> (&File, u64) {
        self.end += len;
        self.images_len += len;
        (&self.file, self.end - len)
    }

    /// Only a snapshot that `is_lasting` is flushed to the disk.
    pub fn commit(mut self, state: &[u8], is_lasting: bool) -> io::Result<()> {
        let mut header = Header {
            magic: MAGIC,
            version: FORMAT,
            pages_checksum: self.hasher.clone().finalize(),
            state_offset: self.end,
            state_len: state.len() as u64,
            state_checksum: crc32fast::hash(state),
            header_checksum: 0,
            images_len: self.images_len,
        };
        header.header_checksum = header.checksum();
        self.file.write_all_at(state, self.end)?;
        self.file.write_all_at(header.as_bytes(), 0)?;
        if is_lasting {
            self.file.sync_all()?;
        }
        fs::rename(self.path.join(PARTIAL_NAME), self.path.join(NAME))?;
        self.is_committed = true;
        if is_lasting {
            self.directory.sync_all()?;
        }
        // Those receipts were for the snapshot that has just been replaced.
        let _ = fs::remove_file(self.path.join(IMAGE_RECEIPTS_NAME));
        write_receipt(&self.path.join(RECEIPT_NAME), &header.receipt(&self.file)?);
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.is_committed {
            let _ = fs::remove_file(self.path.join(PARTIAL_NAME));
        }
    }
}
