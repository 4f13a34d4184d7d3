//! Judges an image by its file's times, for a snapshot of format 1, which has no fingerprints.
//!
//! A plain copy is younger than the snapshot too, and must pass. So a late mtime counts only against
//! the file at the saved path, and against a copy with that file's current contents.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use ringlet_devices::image::{Image, changed_since_snapshot};

use super::Snapshot;
use crate::config::{Root, Source};

/// A file server's clock may be this far ahead of the host that saved the guest.
const CLOCK_SKEW: Duration = Duration::from_secs(2);
/// Making a copy takes at most this long, plus the time to write it at `COPY_RATE` bytes a second.
const COPY_TIME: Duration = Duration::from_secs(2);
const COPY_RATE: u64 = 10 << 20;

/// The times of a file.
#[derive(Clone, Copy)]
struct Times {
    /// Not every file system keeps a birth time.
    born: Option<SystemTime>,
    modified: SystemTime,
    len: u64,
}

impl Times {
    /// A block device's times say nothing of its contents.
    fn of(file: &Metadata) -> Option<Self> {
        let modified = file.modified().ok().filter(|_| file.is_file())?;
        Some(Self { born: file.created().ok(), modified, len: file.len() })
    }

    /// Whether the file was written to after the snapshot. `saved_at` is the time inside the
    /// snapshot, and `written_at` is the mtime of the snapshot's file.
    fn show_change(self, saved_at: SystemTime, written_at: SystemTime) -> bool {
        match self.born {
            // A plain copy of the snapshot has a later mtime, so this goes by the time within it.
            Some(born) if born <= saved_at => self.modified > written_at.min(saved_at + CLOCK_SKEW),
            // This is a copy, and the writes that made it don't count. A copy that has kept the
            // original's mtime has an mtime before its birth, and goes to the next arm.
            Some(born) if born >= written_at && self.modified >= born => {
                self.modified > born + COPY_TIME + Duration::from_secs(self.len / COPY_RATE)
            }
            _ => self.modified > written_at,
        }
    }
}

impl Snapshot {
    /// Fails if the times show that the `image` of the device `id` has changed.
    pub(super) fn check_times(&self, id: &str, role: &str, image: &Image) -> io::Result<()> {
        let Some(path) = self.saved_path(id) else { return Ok(()) };
        let Ok((original, _)) = Source::from_path(&path).open() else { return Ok(()) };
        let given = image.metadata_at_open();
        let found = original.metadata()?;
        let is_original = (found.dev(), found.ino()) == (given.dev(), given.ino());
        let times = Times::of(if is_original { given } else { &found });
        let saved_at =
            SystemTime::UNIX_EPOCH + Duration::from_nanos(self.vm.machine.clock.saved_at);
        if !times.is_some_and(|times| times.show_change(saved_at, self.written_at))
            || !is_original && !have_same_contents(&original, image.file(), found.len())?
        {
            return Ok(());
        }
        Err(io::Error::other(format!(
            "{}. This snapshot has format 1, so only file times tell; if the image is as it was, \
             give {} an mtime from before the snapshot with `touch -d`",
            changed_since_snapshot(role, image.path()),
            path.display()
        )))
    }

    fn saved_path(&self, id: &str) -> Option<PathBuf> {
        let mut config = self.config();
        // The oldest snapshots have no ids, and a restore gives out these same ones.
        config.assign_ids().ok()?;
        let disks = config.disks.iter().filter_map(|disk| Some((&disk.id, disk.path.as_ref()?)));
        let pmem = config.pmem.iter().map(|pmem| (&pmem.id, &pmem.path));
        match (disks.chain(pmem).find(|&(other, _)| other == id), config.root) {
            (Some((_, path)), _) => Some(path.to_path_buf()),
            // The root is the only other device with an image.
            (None, Some(Root::Image(path))) => Some(path),
            (None, _) => None,
        }
    }
}

/// This usually ends early: a disk that has been used since mostly differs in its first blocks.
fn have_same_contents(one: &File, other: &File, len: u64) -> io::Result<bool> {
    /// Direct I/O takes whole pages.
    #[repr(align(4096))]
    struct Pages([u8; 64 << 10]);

    let (mut left, mut right) = (Box::new(Pages([0; _])), Box::new(Pages([0; _])));
    for offset in (0..len).step_by(size_of::<Pages>()) {
        let left_len = one.read_at(&mut left.0, offset)?;
        let right_len = other.read_at(&mut right.0, offset)?;
        if left.0[..left_len] != right.0[..right_len] {
            return Ok(false);
        }
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_write_after_the_snapshot_is_a_change() {
        let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        // The guest was saved at 100.
        for (case, born, modified, snapshot_written, has_changed) in [
            ("as it was", Some(10), 99, 101, false),
            ("written to", Some(10), 102, 101, true),
            ("written to, with the snapshot copied later", Some(10), 150, 500, true),
            ("as it was, on a server whose clock is ahead", Some(10), 101, 102, false),
            ("copied after the snapshot's copy", Some(500), 501, 500, false),
            ("copied before it", Some(490), 495, 500, false),
            ("copied, and then written to", Some(500), 600, 500, true),
            ("unpacked with its time", Some(500), 101, 101, false),
            ("unpacked with the time of a later write", Some(500), 150, 101, true),
            ("as it was, with no birth time", None, 101, 101, false),
            ("written to, with no birth time", None, 102, 101, true),
        ] {
            let times = Times { born: born.map(at), modified: at(modified), len: 1 << 20 };
            assert_eq!(times.show_change(at(100), at(snapshot_written)), has_changed, "{case}");
        }
    }
}
