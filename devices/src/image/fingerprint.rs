//! Tells whether an image still holds what it held at a snapshot.
//!
//! A digest of the contents decides, so that any faithful copy passes. The file's inode and times
//! are a shortcut: while they are the same, nothing has to be read.
//!
//! [`Fingerprint`] and the way to its digest are a part of the snapshot format.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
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
/// File times move in steps of the kernel's tick, so a write this soon after another may not show.
const TICK: Duration = Duration::from_millis(20);
/// The same on a file system that keeps whole seconds, or pairs of them.
const COARSE_TICK: Duration = Duration::from_secs(3);

/// How long to wait until any further write is sure to change `stamp`.
fn time_to_settle(stamp: &Stamp) -> Duration {
    let (seconds, nanoseconds) = stamp.ctime;
    let changed = Duration::new(seconds.max(0) as u64, nanoseconds as u32);
    let tick = if nanoseconds == 0 { COARSE_TICK } else { TICK };
    (changed + tick).saturating_sub(UNIX_EPOCH.elapsed().unwrap_or_default())
}

/// What is known of an image's contents, so that a digest takes only what was written since.
#[derive(Debug, Default)]
pub(crate) struct Tracker {
    /// A bit for each chunk that a request has written to, from the first digest on.
    written: OnceLock<Box<[AtomicU64]>>,
    scan: Mutex<Option<Scan>>,
    /// The fingerprint that a restore has found to be right.
    restored: OnceLock<Fingerprint>,
}

#[derive(Debug)]
struct Scan {
    /// From before the scan.
    stamp: Option<Stamp>,
    /// By their indices, the hashes of the chunks that aren't all zeroes.
    chunks: BTreeMap<u64, u128>,
}

impl Tracker {
    /// Call this after the write, so that a scan that has missed it is sure to find its bit.
    #[inline]
    pub(crate) fn note_write(&self, offset: u64, len: u64) {
        let Some(written) = self.written.get() else { return };
        for index in offset / CHUNK..(offset + len).div_ceil(CHUNK) {
            written[index as usize / 64].fetch_or(1 << (index % 64), SeqCst);
        }
    }

    /// The indices of the chunks that were written to since the last call.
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
        indices
    }
}

/// Reads chunks in a way that suits direct I/O too.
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
            // A block device knows no holes.
            Err(_) => index * CHUNK,
        };
        (offset < self.len).then_some(offset / CHUNK)
    }

    /// The hash of a chunk, which zeroes pad at the image's end. One of nothing but zeroes has none.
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

    /// The digest, from all of the image's data.
    pub fn read_digest(&self) -> io::Result<Digest> {
        Ok(digest_of(&Reader::new(&self.file)?.hash_all()?))
    }

    /// The digest of an image that isn't written through a mapping. Only the first call reads all of
    /// it, and requests may be in flight, so a call before a pause makes the pause short.
    pub fn update_digest(&self) -> io::Result<Digest> {
        let mut kept_scan = self.tracker.scan.lock();
        // After an error there is no scan, so the bits that are taken aren't missed.
        let last_scan = kept_scan.take();
        let written = self.tracker.take_written(self.len);
        let stamp = self.stamp()?;
        if let Some(Fingerprint { stamp: known, digest: Some(digest) }) =
            self.tracker.restored.get()
            && *known == stamp
        {
            return Ok(*digest);
        }
        let mut reader = Reader::new(&self.file)?;
        let chunks = match last_scan {
            // A new stamp with no write of the guest's means that another program has written.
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

    /// The stamp, if every later write is sure to change it. Nothing may write meanwhile.
    pub(crate) fn settled_stamp(&self) -> io::Result<Option<Stamp>> {
        let stamp = self.stamp()?.filter(|stamp| time_to_settle(stamp) <= TICK);
        if let Some(stamp) = stamp {
            std::thread::sleep(time_to_settle(&stamp));
        }
        Ok(stamp)
    }

    /// The fingerprint of an image that isn't written through a mapping, and has no write in flight.
    pub fn fingerprint(&self, wants_digest: bool) -> io::Result<Fingerprint> {
        let stamp = self.settled_stamp()?;
        let needs_digest = wants_digest || stamp.is_none();
        Ok(Fingerprint { stamp, digest: needs_digest.then(|| self.update_digest()).transpose()? })
    }

    /// Whether the image has the `saved` contents. Nothing has written to it since it had `stamp`.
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
    /// Its stamp is the same.
    SameFile,
    /// Its digest is the same. It stays so for as long as the image has this stamp.
    SameContents(Option<Stamp>),
    /// It holds something else.
    Changed,
}

/// The error for an image in some `role`, such as "the disk", that a restored guest mustn't get.
pub fn changed_since_snapshot(role: &str, path: &Path) -> io::Error {
    io::Error::other(format!(
        "{role} {} has changed since the snapshot, and the guest would misread or corrupt it; \
         give a copy from the time of the snapshot, or boot the VM anew",
        path.display()
    ))
}
