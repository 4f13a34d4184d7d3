//! Tells whether an image still has the contents that it had at a snapshot.
//!
//! A digest of the contents decides, so that an exact copy matches too. The [`Stamp`] is a
//! shortcut: if the inode and times are unchanged, the image isn't read.
//!
//! The way in which the digest is computed is part of the snapshot format.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, UNIX_EPOCH};

use parking_lot::Mutex;
use ringlet_state::image::{Digest, Fingerprint, Stamp};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use twox_hash::XxHash3_128;

use super::{Image, PAGE_SIZE};

const CHUNK: u64 = 1 << 20;
/// File times advance with the kernel's timer tick, so a write this soon after another may leave
/// them unchanged.
const TICK: Duration = Duration::from_millis(20);
/// The same interval on a file system whose times have a resolution of one or two seconds.
const COARSE_TICK: Duration = Duration::from_secs(3);

/// How long to wait until any further write is sure to change `stamp`.
fn time_to_settle(stamp: &Stamp) -> Duration {
    let (seconds, nanoseconds) = stamp.ctime;
    let changed = Duration::new(seconds.max(0) as u64, nanoseconds as u32);
    let tick = if nanoseconds == 0 { COARSE_TICK } else { TICK };
    (changed + tick).saturating_sub(UNIX_EPOCH.elapsed().unwrap_or_default())
}

/// Caches the hashes of an image's chunks, so that a later digest reads only the chunks that were
/// written since.
#[derive(Debug, Default)]
pub(crate) struct Tracker {
    /// A dirty bitmap with one bit for each chunk. It exists from the first digest on, and doesn't
    /// grow with the image.
    written: OnceLock<Box<[AtomicU64]>>,
    scan: Mutex<Option<Scan>>,
    /// The fingerprint that a restore has verified.
    restored: OnceLock<Fingerprint>,
}

#[derive(Debug)]
struct Scan {
    /// The file's stamp from before the scan.
    stamp: Option<Stamp>,
    /// The hash of each chunk that isn't all zeroes, by chunk index.
    chunks: BTreeMap<u64, u128>,
}

impl Tracker {
    /// Marks a range as dirty. Call this after the write: if a concurrent scan misses the new data,
    /// the bit is then still set for the next scan.
    #[inline]
    pub(crate) fn note_write(&self, offset: u64, len: u64) {
        let Some(written) = self.written.get() else { return };
        for index in offset / CHUNK..(offset + len).div_ceil(CHUNK) {
            let Some(word) = written.get(index as usize / 64) else { break };
            word.fetch_or(1 << (index % 64), SeqCst);
        }
    }

    pub(super) fn forget_scan(&self) {
        *self.scan.lock() = None;
    }

    /// The indices of the chunks that were written to since the last call, or that the bitmap lacks.
    fn take_written(&self, image_len: u64) -> Vec<u64> {
        let words = image_len.div_ceil(64 * CHUNK);
        let written = self.written.get_or_init(|| (0..words).map(|_| 0.into()).collect());
        let mut indices = Vec::new();
        for (first, word) in (0..).step_by(64).zip(written) {
            let mut bits = word.swap(0, SeqCst);
            while bits != 0 {
                indices.push(first + u64::from(bits.trailing_zeros()));
                bits &= bits - 1;
            }
        }
        indices.extend(64 * written.len() as u64..image_len.div_ceil(CHUNK));
        indices
    }
}

/// Reads chunks into an aligned buffer, so that it works with O_DIRECT too.
struct Reader<'a> {
    file: &'a File,
    len: u64,
    buffer: Vec<u8>,
}

impl<'a> Reader<'a> {
    fn new(file: &'a File) -> io::Result<Self> {
        let buffer = vec![0; (CHUNK + u64::from(PAGE_SIZE)) as usize];
        Ok(Self { file, len: seek(file, SeekFrom::End(0))?, buffer })
    }

    /// The first chunk from `index` on that isn't a hole.
    fn next_with_data(&self, index: u64) -> Option<u64> {
        let offset = match seek(self.file, SeekFrom::Data(index * CHUNK)) {
            Ok(offset) => offset,
            Err(Errno::NXIO) => return None,
            // A block device doesn't support SEEK_DATA.
            Err(_) => index * CHUNK,
        };
        (offset < self.len).then_some(offset / CHUNK)
    }

    /// The hash of a chunk, or `None` if it is all zeroes. The image's last chunk is padded with
    /// zeroes.
    fn hash(&mut self, index: u64) -> io::Result<Option<u128>> {
        const ZEROES: [u8; PAGE_SIZE as usize] = [0; _];
        let start = self.buffer.as_ptr().align_offset(PAGE_SIZE as usize);
        let chunk = &mut self.buffer[start..][..CHUNK as usize];
        let wanted = self.len.saturating_sub(index * CHUNK).min(CHUNK) as usize;
        let mut filled = 0;
        while filled < wanted {
            match self.file.read_at(&mut chunk[filled..], index * CHUNK + filled as u64)? {
                0 => break,
                len => filled += len,
            }
        }
        chunk[filled..].fill(0);
        let is_empty = chunk.chunks(ZEROES.len()).all(|page| page == ZEROES);
        Ok((!is_empty).then(|| XxHash3_128::oneshot(chunk)))
    }

    fn hash_all(&mut self) -> io::Result<BTreeMap<u64, u128>> {
        let mut chunks = BTreeMap::new();
        let mut next = self.next_with_data(0);
        while let Some(index) = next {
            if let Some(hash) = self.hash(index)? {
                chunks.insert(index, hash);
            }
            next = self.next_with_data(index + 1);
        }
        Ok(chunks)
    }
}

fn digest_of(chunks: &BTreeMap<u64, u128>) -> Digest {
    let mut hasher = XxHash3_128::new();
    for (index, hash) in chunks {
        hasher.write(&index.to_le_bytes());
        hasher.write(&hash.to_le_bytes());
    }
    hasher.finish_128().to_le_bytes()
}

impl Image {
    pub(crate) fn stamp(&self) -> io::Result<Option<Stamp>> {
        Ok(Stamp::of(&self.file.metadata()?))
    }

    /// The parts of the image that a disk has written to since the last call. The first call only begins
    /// to keep track.
    pub fn take_written(&self) -> Vec<Range<u64>> {
        self.tracker.forget_scan();
        let chunks = self.tracker.take_written(self.size()).into_iter();
        chunks.map(|index| index * CHUNK..self.size().min((index + 1) * CHUNK)).collect()
    }

    /// Computes the digest by reading the whole image.
    pub fn read_digest(&self) -> io::Result<Digest> {
        Ok(digest_of(&Reader::new(&self.file)?.hash_all()?))
    }

    /// Computes the digest incrementally. The image must not be written through a mapping.
    ///
    /// Only the first call reads the whole image, and requests may be in flight. So a call before
    /// pausing the VM keeps the pause short.
    pub fn update_digest(&self) -> io::Result<Digest> {
        let mut kept_scan = self.tracker.scan.lock();
        // Take the scan out, so that after an error the next call scans everything. The dirty bits
        // that are cleared below are then not needed.
        let last_scan = kept_scan.take();
        let written = self.tracker.take_written(self.size());
        let stamp = self.stamp()?;
        if let Some(Fingerprint { stamp: known, digest: Some(digest) }) =
            self.tracker.restored.get()
            && *known == stamp
        {
            return Ok(*digest);
        }
        let mut reader = Reader::new(&self.file)?;
        let chunks = match last_scan {
            // If the stamp has changed although the guest wrote nothing, another program has
            // written, and the old scan is useless.
            Some(Scan { stamp: before, mut chunks }) if before == stamp || !written.is_empty() => {
                for index in written {
                    match reader.hash(index)? {
                        Some(hash) => chunks.insert(index, hash),
                        None => chunks.remove(&index),
                    };
                }
                chunks
            }
            _ => reader.hash_all()?,
        };
        Ok(digest_of(&kept_scan.insert(Scan { stamp, chunks }).chunks))
    }

    /// The stamp, after waiting up to one tick so that any later write changes it. Returns `None`
    /// if that would take longer. The image must not be written meanwhile.
    pub(crate) fn settled_stamp(&self) -> io::Result<Option<Stamp>> {
        let stamp = self.stamp()?.filter(|stamp| time_to_settle(stamp) <= TICK);
        if let Some(stamp) = stamp {
            std::thread::sleep(time_to_settle(&stamp));
        }
        Ok(stamp)
    }

    /// The image's fingerprint. The image must not be written through a mapping, or have a write in
    /// flight.
    pub fn fingerprint(&self, wants_digest: bool) -> io::Result<Fingerprint> {
        let stamp = self.settled_stamp()?;
        let needs_digest = wants_digest || stamp.is_none();
        Ok(Fingerprint { stamp, digest: needs_digest.then(|| self.update_digest()).transpose()? })
    }

    /// Compares the image with `saved`. The caller must not have written to the image since it had
    /// `stamp`.
    pub fn compare(&self, saved: &Fingerprint, stamp: Option<Stamp>) -> io::Result<Comparison> {
        if stamp.is_some() && stamp == saved.stamp {
            let _ = self.tracker.restored.set(*saved);
            return Ok(Comparison::SameFile);
        }
        let settled = self.stamp()?.filter(|stamp| time_to_settle(stamp).is_zero());
        if saved.digest.is_none() || saved.digest != Some(self.read_digest()?) {
            return Ok(Comparison::Changed);
        }
        if settled.is_some() {
            let _ = self.tracker.restored.set(Fingerprint { stamp: settled, ..*saved });
        }
        Ok(Comparison::SameContents(settled))
    }
}

/// How an image compares with a [`Fingerprint`].
#[derive(Debug, PartialEq)]
pub enum Comparison {
    /// The stamp matches.
    SameFile,
    /// The digest matches, and will for as long as the image has this stamp.
    SameContents(Option<Stamp>),
    /// Neither matches.
    Changed,
}

/// The error for an image that has changed, and so must not be given to a restored guest. `role`
/// names the image, as in "the disk".
pub fn changed_since_snapshot(role: &str, path: &Path) -> io::Error {
    io::Error::other(format!(
        "{role} {} has changed since the snapshot, and the guest would misread or corrupt it; \
         give a copy from the time of the snapshot, or boot the VM anew",
        path.display()
    ))
}
