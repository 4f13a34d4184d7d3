//! Turns an archive into files, as `cp -r` would make them.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use rustix::io::Errno;

use super::{Entry, Kind, Reader, at, open_directory};

/// Has `create` make a file under a temporary name, and then gives that file the `name`. So a failure
/// leaves the old file whole.
fn replace(
    directory: BorrowedFd,
    name: &OsStr,
    create: impl FnOnce(&str) -> io::Result<()>,
) -> io::Result<()> {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    let old = fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW).ok();
    let old_kind = old.map(|old| FileType::from_raw_mode(old.st_mode));
    if !matches!(old_kind, None | Some(FileType::RegularFile | FileType::Symlink)) {
        return Err(io::Error::other("a directory or a special file has that name"));
    }
    let draft = format!(".ringlet-{}-{}", std::process::id(), COUNT.fetch_add(1, Relaxed));
    let result = create(&draft).and_then(|()| {
        // Only root can keep another user as the owner.
        if let Some(old) = old {
            let user = Some(Uid::from_raw_unchecked(old.st_uid));
            let group = Some(Gid::from_raw_unchecked(old.st_gid));
            let _ = fs::chownat(directory, &draft, user, group, AtFlags::SYMLINK_NOFOLLOW);
        }
        Ok(fs::renameat(directory, &draft, directory, name)?)
    });
    result.inspect_err(|_| _ = fs::unlinkat(directory, &draft, AtFlags::empty()))
}

/// Makes the regular file `name`, in place of any file or symlink. The umask applies to `mode`.
pub fn replace_file(
    directory: BorrowedFd,
    name: &OsStr,
    mode: u32,
    fill: impl FnOnce(&File) -> io::Result<()>,
) -> io::Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    replace(directory, name, |draft| {
        fill(&fs::openat(directory, draft, flags, Mode::from_raw_mode(mode))?.into())
    })
}

/// Like [`replace_file`], for a symlink to `target`.
pub fn replace_with_symlink(directory: BorrowedFd, name: &OsStr, target: &OsStr) -> io::Result<()> {
    replace(directory, name, |draft| Ok(fs::symlinkat(target, directory, draft)?))
}

fn set_mtime(file: impl AsFd, (tv_sec, nanoseconds): (i64, u32)) {
    let time = Timespec { tv_sec, tv_nsec: nanoseconds.into() };
    // Only a directory's owner may do this, and the directory may have been there before.
    let _ = fs::futimens(file, &Timestamps { last_access: time, last_modification: time });
}

struct Unpacker<R> {
    archive: Reader<R>,
    /// The file in hand, for messages.
    path: PathBuf,
    skipped: u64,
}

impl<R: Read> Unpacker<R> {
    fn create(&mut self, parent: BorrowedFd, name: &OsStr, entry: &Entry) -> io::Result<()> {
        match &entry.kind {
            Kind::File => replace_file(parent, name, entry.mode, |file| {
                self.archive.copy_contents(file).map(|()| set_mtime(file, entry.modified))
            }),
            Kind::Symlink(target) => replace_with_symlink(parent, name, target),
            Kind::Directory | Kind::ChangedDirectory => {
                match fs::mkdirat(parent, name, Mode::from_raw_mode(entry.mode) | Mode::RWXU) {
                    Ok(()) | Err(Errno::EXIST) => {}
                    Err(errno) => return Err(errno.into()),
                }
                let directory = open_directory(parent, name)?;
                while let Some(child) = self.archive.next_entry()? {
                    self.path.push(&child.name);
                    self.create(directory.as_fd(), &child.name, &child)?;
                    self.path.pop();
                }
                set_mtime(directory, entry.modified);
                Ok(())
            }
            Kind::Removed | Kind::Special => {
                self.skipped += 1;
                Ok(())
            }
        }
    }

    fn create_top(&mut self, entry: &Entry, source: &Path) -> io::Result<()> {
        let is_directory = entry.kind == Kind::Directory;
        let ends_with = |path: &Path, end: &[u8]| path.as_os_str().as_bytes().ends_with(end);
        let target = match self.path.canonicalize() {
            Ok(real) => real,
            Err(error) if !is_directory && ends_with(&self.path, b"/") => return Err(error),
            Err(_) => std::path::absolute(&self.path)?,
        };
        // The sender has no say in the top entry's name.
        let name = source.file_name().filter(|_| !ends_with(source, b"/."));
        let (parent, name) = if target.is_dir() {
            self.path.extend(name);
            (&*target, name.unwrap_or(".".as_ref()))
        } else {
            target.parent().zip(target.file_name()).ok_or(io::ErrorKind::NotFound)?
        };
        let parent = fs::open(parent, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        self.create(parent.as_fd(), name, entry)
    }
}

/// Puts the archive of the sender's `source` at `destination`, or in it if that is a directory. A
/// source that ends in `/.` stands for its contents. Returns how many special files were left out.
pub fn unpack(input: impl Read, source: &Path, destination: &Path) -> io::Result<u64> {
    let mut archive = Reader::new(input);
    let top = archive.top()?;
    if !matches!(top.kind, Kind::File | Kind::Directory) {
        return Err(at(source)(io::Error::other("it is neither a regular file nor a directory")));
    }
    let mut unpacker = Unpacker { archive, path: destination.into(), skipped: 0 };
    unpacker.create_top(&top, source).map_err(at(&unpacker.path))?;
    Ok(unpacker.skipped)
}
