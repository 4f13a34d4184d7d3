//! The output of a machine's command.
//!
//! Each entry is a byte for the stream, 1 or 2, a little-endian 32-bit length, and the data.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::Duration;

use ringlet_agent::protocol::Stream;
use ringlet_sys::warn_limited;

use super::claim::is_claimed;
use super::directory::Directory;
use crate::error::Result;

const CURRENT: &str = "log";
const PREVIOUS: &str = "log.1";
/// Past this length, the current file replaces the previous one.
const MAX_FILE_LEN: u64 = 16 << 20;
const HEADER_LEN: usize = 5;
const MAX_ENTRY_LEN: usize = 1 << 20;
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A piece of a command's output.
#[derive(Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LogEntry {
    /// Whether it went to standard error, and not to standard output.
    pub is_stderr: bool,
    /// The bytes, which needn't be whole lines.
    pub data: Vec<u8>,
}

/// A log file, and the end of its last whole entry so far.
struct Cursor {
    file: File,
    offset: u64,
}

impl Cursor {
    /// `None` at the end, where an entry may be unfinished, or torn by a crash.
    fn read(&mut self) -> io::Result<Option<LogEntry>> {
        let fill = |buffer: &mut [u8], offset| match self.file.read_exact_at(buffer, offset) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
            result => result.map(|()| true),
        };
        let mut header = [0; HEADER_LEN];
        let has_header = fill(&mut header, self.offset)?;
        let [stream, len @ ..] = header;
        let len = u32::from_le_bytes(len) as usize;
        if !has_header || !matches!(stream, 1 | 2) || len > MAX_ENTRY_LEN {
            return Ok(None);
        }
        let mut data = vec![0; len];
        if !fill(&mut data, self.offset + HEADER_LEN as u64)? {
            return Ok(None);
        }
        self.offset += (HEADER_LEN + len) as u64;
        Ok(Some(LogEntry { is_stderr: stream == 2, data }))
    }
}

pub(super) struct LogWriter {
    directory: Directory,
    end: Cursor,
}

impl LogWriter {
    pub fn open(directory: &Directory) -> io::Result<Self> {
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).open(directory.file(CURRENT))?;
        let mut end = Cursor { file, offset: 0 };
        while end.read()?.is_some() {}
        end.file.set_len(end.offset)?;
        Ok(Self { directory: directory.clone(), end })
    }

    /// A log that can't be written doesn't stop the command.
    pub fn append(&mut self, stream: Stream, data: &[u8]) {
        if let Err(error) =
            data.chunks(MAX_ENTRY_LEN).try_for_each(|part| self.try_append(stream, part))
        {
            let _ = self.end.file.set_len(self.end.offset);
            warn_limited!("some output is missing from the machine's log: {error}");
        }
    }

    fn try_append(&mut self, stream: Stream, data: &[u8]) -> io::Result<()> {
        if self.end.offset >= MAX_FILE_LEN {
            fs::rename(self.directory.file(CURRENT), self.directory.file(PREVIOUS))?;
            *self = Self::open(&self.directory)?;
        }
        let stream = if stream == Stream::Stderr { 2 } else { 1 };
        let entry = [&[stream][..], &(data.len() as u32).to_le_bytes(), data].concat();
        self.end.file.write_all_at(&entry, self.end.offset)?;
        self.end.offset += entry.len() as u64;
        Ok(())
    }
}

/// The [log](super::Machine::logs) of a machine, oldest entry first.
pub struct Logs {
    directory: Directory,
    cursor: Option<Cursor>,
    follows: bool,
}

impl Logs {
    pub(super) fn new(directory: &Directory, follows: bool) -> Self {
        let file = File::open(directory.file(PREVIOUS)).ok();
        let cursor = file.map(|file| Cursor { file, offset: 0 });
        Self { directory: directory.clone(), cursor, follows }
    }

    /// The current file, unless that is the one in hand.
    fn newer_file(&self) -> io::Result<Option<File>> {
        let file = match File::open(self.directory.file(CURRENT)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        let in_hand = self.cursor.as_ref().map(|cursor| cursor.file.metadata()).transpose()?;
        let is_new = in_hand.map(|file| file.ino()) != Some(file.metadata()?.ino());
        Ok(is_new.then_some(file))
    }

    fn read(&mut self) -> io::Result<Option<LogEntry>> {
        let mut is_complete = !self.follows;
        let mut newer = None;
        // Each round reads once more after it has learned that the file in hand is finished.
        loop {
            if let Some(entry) = self.cursor.as_mut().map(Cursor::read).transpose()?.flatten() {
                return Ok(Some(entry));
            }
            if let Some(file) = newer {
                self.cursor = Some(Cursor { file, offset: 0 });
                newer = None;
                continue;
            }
            newer = self.newer_file()?;
            if newer.is_none() {
                if is_complete {
                    return Ok(None);
                }
                std::thread::sleep(POLL_INTERVAL);
                is_complete = !is_claimed(&self.directory).unwrap_or(false);
            }
        }
    }
}

impl Iterator for Logs {
    type Item = Result<LogEntry>;

    fn next(&mut self) -> Option<Self::Item> {
        let entry = self.read();
        entry.map_err(self.directory.error("read the log of")).transpose()
    }
}
