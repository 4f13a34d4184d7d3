//! Makes an archive.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat};

use super::{Entry, Kind, MAX_DEPTH, Part, at, list, open_directory};
use crate::protocol;

const CHUNK: u64 = 128 << 10;
/// With either attribute, a directory of an overlay's upper layer has lost its ties to the lower
/// directory of the same name.
const DETACHED_MARKS: [&str; 2] = ["trusted.overlay.opaque", "trusted.overlay.redirect"];

/// Sends an archive of one entry. After a failure, the receiver gets the reason too.
pub struct Writer<W: Write> {
    out: BufWriter<W>,
    /// The file in hand, for messages.
    path: PathBuf,
    depth: usize,
    /// Whether the files are read through an overlay.
    is_overlay: bool,
}

impl<W: Write> Writer<W> {
    /// An archive that goes to `out`.
    pub fn new(out: W) -> Self {
        Self { out: BufWriter::new(out), path: PathBuf::new(), depth: 0, is_overlay: false }
    }

    /// Sends the file or directory at `path`, which may be a symlink to one.
    pub fn pack(mut self, path: &Path) -> io::Result<()> {
        self.path = path.into();
        let result = path.canonicalize().and_then(|real| {
            let parent = fs::open(
                real.parent().unwrap_or(&real),
                OFlags::PATH | OFlags::CLOEXEC,
                Mode::empty(),
            )?;
            let name = real.file_name().unwrap_or(".".as_ref());
            self.add(parent.as_fd(), name, "top".as_ref())
        });
        self.finish(result)
    }

    /// Sends what has changed in an overlay, given its `upper` layer and its `merged` view.
    pub fn pack_changes(mut self, layers: io::Result<[File; 2]>) -> io::Result<()> {
        self.is_overlay = true;
        let result = layers.and_then(|[upper, merged]| {
            self.begin("top".as_ref(), Kind::ChangedDirectory, &fs::fstat(&merged)?)?;
            self.add_changes(upper.as_fd(), merged.as_fd())
        });
        self.finish(result)
    }

    fn finish(mut self, result: io::Result<()>) -> io::Result<()> {
        let result = result.map_err(at(&self.path));
        if let Err(error) = &result {
            let _ = self.send(&Part::Failed(error.to_string()));
        }
        result.and(self.out.flush())
    }

    fn send(&mut self, part: &Part) -> io::Result<()> {
        protocol::send(&mut self.out, part)
    }

    fn begin(&mut self, name: &OsStr, kind: Kind, stat: &Stat) -> io::Result<()> {
        let modified = (stat.st_mtime, stat.st_mtime_nsec as u32);
        self.send(&Part::Entry(Entry { name: name.into(), kind, mode: stat.st_mode, modified }))
    }

    /// Sends the entry `name` of `parent`, and all below it.
    fn add(&mut self, parent: BorrowedFd, name: &OsStr, sent_name: &OsStr) -> io::Result<()> {
        let stat = fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
        // A renamed directory still shows the host's files from its old place, which the host is about to
        // remove. Setting a file's atime gives the overlay a copy of its own.
        if self.is_overlay {
            let [last_access, last_modification] =
                [fs::UTIME_NOW, fs::UTIME_OMIT].map(|tv_nsec| fs::Timespec { tv_sec: 0, tv_nsec });
            let times = fs::Timestamps { last_access, last_modification };
            fs::utimensat(parent, name, &times, AtFlags::SYMLINK_NOFOLLOW)?;
        }
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile => {
                // With O_NONBLOCK, a FIFO that has just taken the file's place can't hang the open.
                let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
                let file = File::from(fs::openat(parent, name, flags, Mode::empty())?);
                self.begin(sent_name, Kind::File, &stat)?;
                self.add_contents(&file)
            }
            FileType::Directory => {
                let directory = open_directory(parent, name)?;
                self.begin(sent_name, Kind::Directory, &stat)?;
                self.for_each(directory.as_fd(), |this, name| {
                    this.add(directory.as_fd(), name, name)
                })
            }
            FileType::Symlink => {
                let target = fs::readlinkat(parent, name, Vec::new())?.into_bytes();
                self.begin(sent_name, Kind::Symlink(OsString::from_vec(target)), &stat)
            }
            _ => self.begin(sent_name, Kind::Special, &stat),
        }
    }

    fn add_contents(&mut self, file: &File) -> io::Result<()> {
        loop {
            let mut data = Vec::with_capacity(CHUNK as usize);
            if file.take(CHUNK).read_to_end(&mut data)? == 0 {
                return self.send(&Part::End);
            }
            self.send(&Part::Data(data))?;
        }
    }

    /// Calls `add` for each name in `directory`, and ends the directory.
    fn for_each(
        &mut self,
        directory: BorrowedFd,
        mut add: impl FnMut(&mut Self, &OsStr) -> io::Result<()>,
    ) -> io::Result<()> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(io::Error::other(format!("it is over {MAX_DEPTH} directories deep")));
        }
        for name in list(directory)? {
            self.path.push(&name);
            add(self, &name)?;
            self.path.pop();
        }
        self.depth -= 1;
        self.send(&Part::End)
    }

    fn add_changes(&mut self, upper: BorrowedFd, merged: BorrowedFd) -> io::Result<()> {
        self.for_each(upper, |this, name| {
            let stat = fs::statat(upper, name, AtFlags::SYMLINK_NOFOLLOW)?;
            match FileType::from_raw_mode(stat.st_mode) {
                FileType::CharacterDevice if stat.st_rdev == 0 => {
                    this.begin(name, Kind::Removed, &stat)
                }
                FileType::Directory => {
                    let upper = open_directory(upper, name)?;
                    let has = |mark| fs::fgetxattr(&upper, mark, &mut [0u8; 0][..]).is_ok();
                    if DETACHED_MARKS.into_iter().any(has) {
                        return this.add(merged, name, name);
                    }
                    this.begin(name, Kind::ChangedDirectory, &stat)?;
                    this.add_changes(upper.as_fd(), open_directory(merged, name)?.as_fd())
                }
                _ => this.add(merged, name, name),
            }
        })
    }
}
