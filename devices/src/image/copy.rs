//! Copies of sparse images, which share their blocks where the file system can.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, copy_file_range, seek};
use rustix::io::Errno;

use super::PAGE_SIZE;

const CHUNK: usize = 1 << 20;

/// The parts of the first `len` bytes of `file` that aren't holes.
pub fn data_ranges(file: &File, len: u64) -> io::Result<Vec<Range<u64>>> {
    let mut ranges = Vec::new();
    let mut offset = 0;
    while offset < len {
        let (start, end) = match seek(file, SeekFrom::Data(offset)) {
            Ok(start) => (start, seek(file, SeekFrom::Hole(start))?),
            Err(Errno::NXIO) => break,
            // A block device has no holes.
            Err(Errno::INVAL) => (offset, len),
            Err(errno) => return Err(errno.into()),
        };
        ranges.extend(Some(start..end.min(len)).filter(|range| !range.is_empty()));
        offset = end;
    }
    Ok(ranges)
}

/// Copies a `range` of one file to the `offset` of another, which has a hole there.
pub fn copy_range(from: &File, range: Range<u64>, to: &File, mut offset: u64) -> io::Result<()> {
    let Range { mut start, end } = range;
    while start < end {
        let len = (end - start) as usize;
        // This fails between two file systems, and for a block device. Any other cause comes up again.
        if !matches!(copy_file_range(from, Some(&mut start), to, Some(&mut offset), len), Ok(1..)) {
            return copy_through_memory(from, start..end, to, offset);
        }
    }
    Ok(())
}

fn copy_through_memory(from: &File, range: Range<u64>, to: &File, offset: u64) -> io::Result<()> {
    // The source may be open for direct I/O, which takes whole and aligned blocks.
    let page = PAGE_SIZE as usize;
    let mut buffer = vec![0; (range.end - range.start).min(CHUNK as u64) as usize + 2 * page];
    let aligned = buffer.as_ptr().align_offset(page);
    let mut start = range.start;
    while start < range.end {
        let wanted = (range.end - start).min(CHUNK as u64) as usize;
        let chunk = &mut buffer[aligned..][..wanted.next_multiple_of(page)];
        let len = from.read_at(chunk, start)?.min(wanted);
        if len == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        to.write_all_at(&chunk[..len], offset + start - range.start)?;
        start += len as u64;
    }
    Ok(())
}

/// Makes the empty file `to` a copy of the first `len` bytes of `from`.
pub fn copy_sparse(from: &File, len: u64, to: &File) -> io::Result<()> {
    to.set_len(len)?;
    for range in data_ranges(from, len)? {
        copy_range(from, range.clone(), to, range.start)?;
    }
    Ok(())
}
