//! The version table: a file in memory that all servers of one directory map.
//!
//! It is a fixed hash table with no keys, so there is nothing to allocate, free or repair. Files
//! that share a slot only cause each other needless requests.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use ringlet_virtqueue::DeviceMemory;
use rustix::fs::FallocateFlags;
use rustix::time::{ClockId, clock_gettime};

use crate::fs::nodes::Identity;
use crate::fs::protocol::ROOT_ID;
use crate::regions::{Source, Window};

pub(in crate::fs) const SLOTS: u64 = 1 << 16;
pub(in crate::fs) const SIZE: u64 = SLOTS * size_of::<Slot>() as u64;
const DIRECTORY: &str = "/dev/shm";

/// The versions of the last change of any kind, and of the last to the contents.
///
/// Slot 0 is no file's. It has the latest version, and the second of the last sweep.
type Slot = [AtomicU64; 2];

#[derive(Clone, Copy, PartialEq)]
pub(in crate::fs) enum Change {
    Attributes,
    /// A file's bytes or a directory's entries, and so its attributes too.
    Contents,
}

/// The slot of `file`, on which all servers of `root` must agree.
pub(in crate::fs) fn slot(file: &Identity, root: &Identity) -> u64 {
    if (file.device, file.inode) == (root.device, root.inode) {
        return ROOT_ID;
    }
    let hash = (file.inode ^ file.device.rotate_left(32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    2 + (hash >> 32) % (SLOTS - 2)
}

/// The table that this user's servers of one directory have in common.
pub struct VersionTable {
    /// Each server has a shared lock on it, and the last one removes it.
    file: File,
    path: PathBuf,
    window: Window,
}

fn open(path: &Path, create: bool) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create(create).mode(0o600).custom_flags(libc::O_NOFOLLOW);
    let file = options.open(path)?;
    let is_ours = file.metadata()?.uid() == rustix::process::geteuid().as_raw();
    if is_ours { Ok(file) } else { Err(io::Error::other("it is another user's; have it removed")) }
}

/// Removes `path` if that is still `file`, and no other server has it.
fn remove_if_unused(file: &File, path: &Path) -> io::Result<()> {
    file.try_lock()?;
    let [ours, named] = [file.metadata()?, path.symlink_metadata()?].map(|it| (it.dev(), it.ino()));
    if ours == named { fs::remove_file(path) } else { Ok(()) }
}

fn join(path: &Path) -> io::Result<File> {
    loop {
        let file = open(path, true)?;
        file.lock_shared()?;
        // Or the last of its servers has just removed it.
        if file.metadata()?.nlink() > 0 {
            // A page that found no room later would raise SIGBUS.
            rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, SIZE)?;
            return Ok(file);
        }
    }
}

impl VersionTable {
    /// Opens the table of `directory`, or makes it.
    pub fn open(directory: &Path) -> io::Result<Self> {
        let root = directory.metadata()?;
        let prefix = format!("ringlet-versions-{}-", rustix::process::geteuid().as_raw());
        // Servers that were killed have left theirs.
        for entry in fs::read_dir(DIRECTORY).into_iter().flatten().flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()) {
                let _ =
                    open(&entry.path(), false).and_then(|it| remove_if_unused(&it, &entry.path()));
            }
        }
        let path = Path::new(DIRECTORY).join(format!("{prefix}{}-{}", root.dev(), root.ino()));
        let file = join(&path).map_err(|error| {
            io::Error::other(format!("can't use its version table {}: {error}", path.display()))
        })?;
        let window = Window::new(SIZE)?;
        window.map(0..SIZE, Some(Source { file: file.as_fd(), offset: 0, writable: true }))?;
        Ok(Self { file, path, window })
    }

    pub(in crate::fs) fn path(&self) -> &Path {
        &self.path
    }

    /// Removes the file unless another server has it. Dropping the table does this too.
    pub fn leave(&self) {
        let _ = remove_if_unused(&self.file, &self.path);
    }

    fn slots(&self) -> &[Slot] {
        let start = std::ptr::with_exposed_provenance(self.window.start());
        // SAFETY: the window maps this many slots until it is dropped. All servers treat them as
        // atomics, and guests only read them.
        unsafe { std::slice::from_raw_parts(start, SLOTS as usize) }
    }

    /// What is read after this has every change whose version is at most the result.
    pub(super) fn now(&self) -> u64 {
        self.slots()[0][0].load(SeqCst)
    }

    fn next(&self) -> u64 {
        self.slots()[0][0].fetch_add(1, SeqCst) + 1
    }

    /// Marks the slot of `node` as changed.
    pub(super) fn advance(&self, node: u64, change: Change) {
        if let index @ 1.. = (node % SLOTS) as usize {
            mark(&self.slots()[index], self.next(), change);
        }
    }

    pub(super) fn advance_all(&self, change: Change) {
        let version = self.next();
        self.slots()[1..].iter().for_each(|slot| mark(slot, version, change));
    }

    /// Marks everything as changed after `version`.
    pub(super) fn outdate(&self, version: u64) {
        self.slots()[0][0].fetch_max(version, SeqCst);
        self.advance_all(Change::Contents);
    }

    /// Has all guests check their names and attributes again, unless a server did within `period`.
    /// Returns the time until the next sweep.
    pub(super) fn sweep(&self, period: Duration) -> Duration {
        let (last, now) = (&self.slots()[0][1], clock_gettime(ClockId::Monotonic).tv_sec as u64);
        let is_due = |last: u64| now.wrapping_sub(last) >= period.as_secs();
        match last.fetch_update(SeqCst, SeqCst, |last| is_due(last).then_some(now)) {
            Ok(_) => {
                self.advance_all(Change::Attributes);
                period
            }
            Err(last) => period - Duration::from_secs(now - last),
        }
    }
}

fn mark([changed, written]: &Slot, version: u64, change: Change) {
    if change == Change::Contents {
        written.fetch_max(version, SeqCst);
    }
    changed.fetch_max(version, SeqCst);
}

impl AsFd for VersionTable {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for VersionTable {
    fn drop(&mut self) {
        self.leave();
    }
}
