//! Reads an archive, whose sender may be hostile.

use std::io::{self, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;

use super::{Entry, Kind, MAX_DEPTH, Part};
use crate::protocol;

const MAX_NAME_LEN: usize = 255;

fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the archive is malformed")
}

/// Gives the entries of an archive in order. Their names are safe, and their modes have no setuid bit.
pub struct Reader<R> {
    input: BufReader<R>,
    depth: usize,
}

impl<R: Read> Reader<R> {
    /// The archive that comes from `input`. This may read past the archive's end.
    pub fn new(input: R) -> Self {
        Self { input: BufReader::new(input), depth: 0 }
    }

    fn part(&mut self) -> io::Result<Part> {
        match protocol::receive(&mut self.input)? {
            Part::Failed(reason) => Err(io::Error::other(reason.replace(char::is_control, ""))),
            part => Ok(part),
        }
    }

    /// The archive's one top entry.
    pub fn top(&mut self) -> io::Result<Entry> {
        self.next_entry()?.ok_or_else(malformed)
    }

    /// The next entry of the directory in hand, or `None` at its end.
    pub fn next_entry(&mut self) -> io::Result<Option<Entry>> {
        let mut entry = match self.part()? {
            Part::Entry(entry) => entry,
            Part::End if self.depth > 0 => {
                self.depth -= 1;
                return Ok(None);
            }
            _ => return Err(malformed()),
        };
        self.depth += usize::from(matches!(entry.kind, Kind::Directory | Kind::ChangedDirectory));
        let name = entry.name.as_bytes();
        if matches!(name, b"" | b"." | b"..")
            || name.len() > MAX_NAME_LEN
            || name.iter().any(|byte| b"/\0".contains(byte))
            || self.depth > MAX_DEPTH
        {
            return Err(malformed());
        }
        entry.mode &= 0o777;
        entry.modified.1 %= 1_000_000_000;
        Ok(Some(entry))
    }

    /// Passes on the contents of the [file](Kind::File) that was just returned.
    pub fn copy_contents(&mut self, mut out: impl Write) -> io::Result<()> {
        loop {
            match self.part()? {
                Part::Data(data) => out.write_all(&data)?,
                Part::End => return Ok(()),
                _ => return Err(malformed()),
            }
        }
    }
}
