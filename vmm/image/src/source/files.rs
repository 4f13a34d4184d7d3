//! The files of an image on this host: those of a directory, or the members of a tar archive.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::compression::{decompress, is_compressed};
use crate::error::{Context, fail};
use crate::limits::MAX_BYTES;
use crate::tar::{self, EntryType};

const MAX_MEMBERS: usize = 100_000;

/// A part of a file, read from its start.
#[derive(Clone)]
pub struct Slice {
    file: Arc<File>,
    offset: u64,
    pub len: u64,
}

impl Slice {
    /// The whole of a regular file.
    pub fn open(path: &Path) -> io::Result<Self> {
        // Without the flag, a FIFO would block here.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            fail!("it is not a regular file");
        }
        Ok(Self { file: file.into(), offset: 0, len: metadata.len() })
    }
}

impl Read for Slice {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.len.min(buffer.len() as u64) as usize;
        let len = self.file.read_at(&mut buffer[..wanted], self.offset)?;
        self.offset += len as u64;
        self.len -= len as u64;
        Ok(len)
    }
}

pub enum Files {
    Directory(PathBuf),
    Archive(HashMap<String, Slice>),
}

/// A member's path, with `.` and `..` resolved.
fn normalize(path: &str) -> String {
    let mut names = Vec::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." => _ = names.pop(),
            _ => names.push(name),
        }
    }
    names.join("/")
}

/// Returns an uncompressed archive that can seek. That may take a copy, in the directory `scratch`.
fn open_seekable(path: &Path, scratch: &Path) -> io::Result<File> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    if metadata.is_dir() {
        fail!("it is a directory; write oci:DIR");
    }
    let mut start = [0; 8];
    if metadata.is_file() && (file.read_exact_at(&mut start, 0).is_err() || !is_compressed(&start)?)
    {
        return Ok(file);
    }
    let mut copy = tempfile::tempfile_in(scratch)?;
    if io::copy(&mut decompress(file)?.take(MAX_BYTES), &mut copy)? == MAX_BYTES {
        fail!("it is larger than the limit of {} GiB", MAX_BYTES >> 30);
    }
    copy.rewind()?;
    Ok(copy)
}

impl Files {
    pub fn of_archive(path: &Path, scratch: &Path) -> io::Result<Self> {
        let file = Arc::new(open_seekable(path, scratch)?);
        let file_len = file.metadata()?.len();
        let mut reader = &*file;
        let mut members = HashMap::new();
        let mut links = Vec::new();
        while let Some(entry) = tar::next_entry(&mut reader)? {
            let offset = reader.stream_position()?;
            if offset.saturating_add(entry.stored) > file_len {
                fail!("it is cut short");
            }
            reader.seek(SeekFrom::Start(offset + entry.stored + entry.padding()))?;
            let name = normalize(&String::from_utf8_lossy(&entry.path));
            let target = String::from_utf8_lossy(&entry.link_target);
            match entry.kind {
                EntryType::Regular => {
                    members.insert(name, Slice { file: file.clone(), offset, len: entry.stored });
                }
                // `docker save` stores a layer that repeats as a link.
                EntryType::Symlink => links.push((normalize(&format!("{name}/../{target}")), name)),
                EntryType::Link => links.push((normalize(&target), name)),
                _ => {}
            }
            if members.len() + links.len() > MAX_MEMBERS {
                fail!("it has more than {MAX_MEMBERS} files, unlike the archive of an image");
            }
        }
        for (target, name) in links {
            if let Some(slice) = members.get(&target) {
                members.insert(name, slice.clone());
            }
        }
        Ok(Self::Archive(members))
    }

    /// For a directory, `name` must be safe to join to its path.
    pub fn open(&self, name: &str) -> io::Result<Slice> {
        let slice = match self {
            Self::Directory(directory) => Slice::open(&directory.join(name)),
            Self::Archive(members) => {
                members.get(&normalize(name)).cloned().ok_or(io::ErrorKind::NotFound.into())
            }
        };
        slice.context(name.escape_debug())
    }
}
