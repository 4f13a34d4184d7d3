//! Reads the headers of a tar archive from a stream.
//!
//! The `tar` crate would lose an extended attribute that has a newline in it, as a file capability may.

use std::io::{self, Read};

pub use tar_core::EntryType;
use tar_core::parse::{Limits, ParseEvent, ParsedEntry, Parser};
use tar_core::{PaxExtensions, SparseEntry};

use crate::error::fail;
use crate::limits::MAX_PATH_LEN;

const BLOCK: usize = 512;
/// All that may precede one entry's contents.
const MAX_HEADER_BYTES: usize = 1 << 20;

pub struct Entry {
    pub kind: EntryType,
    pub path: Vec<u8>,
    pub link_target: Vec<u8>,
    pub mode: u32,
    pub uid: u64,
    pub gid: u64,
    /// Seconds and nanoseconds.
    pub mtime: (u64, u32),
    /// The major and the minor number.
    pub device: (u32, u32),
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
    /// The file's size, with its holes.
    pub size: u64,
    /// The bytes that follow the header, without their padding.
    pub stored: u64,
    /// Where in the file those bytes go.
    pub pieces: Vec<SparseEntry>,
}

fn nanoseconds(pax: &[u8]) -> Option<u32> {
    let mtime =
        PaxExtensions::new(pax).map_while(Result::ok).find(|pair| pair.key() == Ok("mtime"))?;
    let (_, fraction) = mtime.value().ok()?.split_once('.')?;
    format!("{fraction:0<9.9}").parse().ok()
}

impl Entry {
    fn new(parsed: ParsedEntry, sparse: Option<(Vec<SparseEntry>, u64)>) -> Self {
        use EntryType::*;
        // As in Go's reader, which engines use, these have no contents whatever their size says.
        let is_header_only =
            matches!(parsed.entry_type, Link | Symlink | Char | Block | Directory | Fifo);
        let stored = if is_header_only { 0 } else { parsed.size };
        let (pieces, size) =
            sparse.unwrap_or_else(|| (vec![SparseEntry { offset: 0, length: stored }], stored));
        Self {
            kind: match parsed.entry_type {
                // Old archives mark a directory only by its slash.
                Regular if parsed.path.ends_with(b"/") && stored == 0 => Directory,
                Continuous | GnuSparse => Regular,
                kind => kind,
            },
            path: parsed.path.into_owned(),
            link_target: parsed.link_target.unwrap_or_default().into_owned(),
            mode: parsed.mode,
            uid: parsed.uid,
            gid: parsed.gid,
            mtime: (parsed.mtime, parsed.pax.and_then(nanoseconds).unwrap_or(0)),
            device: (parsed.dev_major.unwrap_or(0), parsed.dev_minor.unwrap_or(0)),
            xattrs: (parsed.xattrs.into_iter())
                .map(|(name, value)| (name.into_owned(), value.into_owned()))
                .collect(),
            size,
            stored,
            pieces,
        }
    }

    /// The bytes between the entry's contents and the next header.
    pub fn padding(&self) -> u64 {
        self.stored.wrapping_neg() % BLOCK as u64
    }
}

/// Reads up to the next entry's contents, which the caller must read or skip, with their padding.
pub fn next_entry(reader: &mut impl Read) -> io::Result<Option<Entry>> {
    let limits = Limits { max_path_len: Some(MAX_PATH_LEN as u32), ..Limits::default() };
    let mut parser = Parser::new(limits);
    // Otherwise a time before 1970 would be an error.
    parser.set_ignore_pax_errors(true);
    let mut header = Vec::new();
    loop {
        let event = parser.parse(&header);
        match event
            .map_err(|error| io::Error::other(format!("it is no valid tar archive: {error}")))?
        {
            ParseEvent::Entry { entry, .. } => return Ok(Some(Entry::new(entry, None))),
            ParseEvent::SparseEntry { entry, sparse_map, real_size, .. } => {
                return Ok(Some(Entry::new(entry, Some((sparse_map, real_size)))));
            }
            ParseEvent::End { .. } => return Ok(None),
            // Engines ignore these too.
            ParseEvent::GlobalExtensions { .. } => header.clear(),
            ParseEvent::NeedData { min_bytes } => {
                // For a sparse map the parser guesses, and may ask for a part of the contents.
                let wanted = (min_bytes / BLOCK * BLOCK).max(header.len() + BLOCK);
                if wanted > MAX_HEADER_BYTES {
                    fail!("an entry has more than {} MiB of headers", MAX_HEADER_BYTES >> 20);
                }
                reader.take((wanted - header.len()) as u64).read_to_end(&mut header)?;
                if header.len() < wanted {
                    // Some tools leave out the two empty blocks at the end.
                    if header.iter().all(|&byte| byte == 0) {
                        return Ok(None);
                    }
                    fail!("it is cut short, or is no tar archive");
                }
            }
        }
    }
}
