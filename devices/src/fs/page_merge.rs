//! Merges the writeback of a guest's mapped pages with what others have written to the same pages.
//!
//! A guest that can't map a file through the DAX window maps copies in its page cache, and writes
//! each dirty page back whole. That would undo what the host or another VM has stored in the page
//! since the guest read it. So the server keeps each page's *base*, which is the contents that the
//! guest last read or wrote back, and writes only the bytes that the guest has changed. If both
//! sides have changed the same byte, the host's page stays as it is and the guest gets EIO.
//!
//! This applies to files that the guest has open for reading and writing with `FOPEN_DIRECT_IO`.
//! Such a file's `read` and `write` bypass the page cache, and `mmap` empties the cache, so the
//! server sees each mapped page being read.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::os::fd::OwnedFd;

use parking_lot::Mutex;
use ringlet_state::fs::MappedFile;
use ringlet_sys::warn_limited;
use ringlet_virtqueue::{Readable, Writable};
use rustix::fs::OFlags;
use rustix::io::{Errno, Result, pread, pwrite};
use twox_hash::XxHash3_128;

use super::files::OpenFile;
use super::protocol::{MAX_PAGES, init};
use super::server::Server;

const PAGE_SIZE: usize = 4096;
const MAX_REQUEST: usize = MAX_PAGES as usize * PAGE_SIZE;
/// How many bases a share keeps as copies: 64 MiB of them.
const MAX_COPIES: usize = 1 << 14;
/// How many bases a share keeps in all, for 8 GiB of pages.
const MAX_BASES: usize = 1 << 21;
/// Each run of changed bytes takes a system call. A page with more runs than this is written whole,
/// until another party is seen to write to the file.
const MAX_RUNS: usize = 16;

type Page = [u8; PAGE_SIZE];
const ZEROES: Page = [0; PAGE_SIZE];

enum Base {
    Zeroes,
    Copy(Box<Page>),
    /// Enough to detect another party's change, but not to merge with it.
    Hash(u64),
}

fn hash(page: &Page) -> u64 {
    XxHash3_128::oneshot(page) as u64
}

impl Base {
    /// The base's contents, given those of the host's page. `None` if a hash doesn't match.
    fn contents(&self, on_host: &Page) -> Option<Page> {
        match self {
            Self::Zeroes => Some(ZEROES),
            Self::Copy(page) => Some(**page),
            Self::Hash(expected) => (hash(on_host) == *expected).then_some(*on_host),
        }
    }

    fn hash(&self) -> u64 {
        match self {
            Self::Zeroes => hash(&ZEROES),
            Self::Copy(page) => hash(page),
            Self::Hash(hash) => *hash,
        }
    }
}

/// How much of [`MAX_COPIES`] and [`MAX_BASES`] is in use.
#[derive(Default)]
struct Usage {
    copies: usize,
    bases: usize,
}

impl Usage {
    fn release(&mut self, base: Base) {
        self.bases -= 1;
        self.copies -= usize::from(matches!(base, Base::Copy(_)));
    }
}

#[derive(Default)]
struct TrackedFile {
    /// The handles through which the guest could map the file for writing.
    handles: Vec<u64>,
    /// By page index.
    bases: BTreeMap<u64, Base>,
    has_other_writer: bool,
}

impl TrackedFile {
    fn set_base(&mut self, index: u64, page: &Page, usage: &mut Usage) {
        if let Some(old) = self.bases.remove(&index) {
            usage.release(old);
        }
        if usage.bases >= MAX_BASES {
            warn_limited!(
                "the guest has mapped over 8 GiB of shared files that it can write, and may \
                 overwrite others' changes to them; give the share the option `dax`"
            );
            return;
        }
        let base = if *page == ZEROES {
            Base::Zeroes
        } else if usage.copies < MAX_COPIES {
            usage.copies += 1;
            Base::Copy(Box::new(*page))
        } else {
            Base::Hash(hash(page))
        };
        usage.bases += 1;
        self.bases.insert(index, base);
    }

    /// Compares the guest's version of a page, which ends early at the end of the file, with the
    /// host's. Returns the ranges to write and the new base, or `None` for a conflict.
    fn merge(&mut self, index: u64, in_guest: &[u8], on_host: &Page) -> Option<Merged> {
        let mut base = match self.bases.get(&index) {
            Some(base) => base.contents(on_host)?,
            None => *on_host,
        };
        let is_unchanged_on_host = base == *on_host;
        self.has_other_writer |= !is_unchanged_on_host;
        let mut runs = Vec::new();
        for (at, &byte) in in_guest.iter().enumerate() {
            if byte == base[at] {
                continue;
            }
            // Even the same new value is a conflict: both may have incremented a counter.
            if on_host[at] != base[at] {
                return None;
            }
            push_run(&mut runs, at..at + 1);
            if runs.len() > MAX_RUNS && !self.has_other_writer {
                runs.clear();
                runs.push(0..in_guest.len());
                break;
            }
        }
        base[..in_guest.len()].copy_from_slice(in_guest);
        Some(Merged { runs, base })
    }
}

struct Merged {
    runs: Vec<Range<usize>>,
    base: Page,
}

fn push_run(runs: &mut Vec<Range<usize>>, run: Range<usize>) {
    match runs.last_mut() {
        Some(last) if last.end == run.start => last.end = run.end,
        _ => runs.push(run),
    }
}

/// Reads the pages that hold `len` bytes from `offset`, with zeroes past the end of the file. Also
/// returns how many of those `len` bytes the file has.
fn read_pages(fd: &OwnedFd, offset: u64, len: usize) -> Result<(Vec<Page>, usize)> {
    let mut pages = vec![ZEROES; len.div_ceil(PAGE_SIZE)];
    let bytes = pages.as_flattened_mut();
    let mut filled = 0;
    while filled < bytes.len() {
        match pread(fd, &mut bytes[filled..], offset.saturating_add(filled as u64))? {
            0 => break,
            count => filled += count,
        }
    }
    Ok((pages, filled.min(len)))
}

fn write_all_at(fd: &OwnedFd, mut data: &[u8], mut offset: u64) -> Result<()> {
    while !data.is_empty() {
        let count = pwrite(fd, data, offset)?;
        if count == 0 {
            return Err(Errno::IO);
        }
        data = &data[count..];
        offset += count as u64;
    }
    Ok(())
}

/// The index of the first page of a request, if a page cache could have made the request.
fn first_page(offset: u64, len: usize) -> Option<u64> {
    let is_possible = offset.is_multiple_of(PAGE_SIZE as u64) && len <= MAX_REQUEST;
    is_possible.then_some(offset / PAGE_SIZE as u64)
}

#[derive(Default)]
struct State {
    /// By node id.
    files: HashMap<u64, TrackedFile>,
    usage: Usage,
}

/// The bases of a share's pages. The lock is held during I/O, so that a base and its page change
/// together.
#[derive(Default)]
pub(super) struct PageMerger(Mutex<State>);

impl PageMerger {
    pub(super) fn opened(&self, node: u64, handle: u64) {
        self.0.lock().files.entry(node).or_default().handles.push(handle);
    }

    /// A mapping keeps its handle open, and so does its writeback.
    pub(super) fn closed(&self, node: u64, handle: u64) {
        let State { files, usage } = &mut *self.0.lock();
        let Some(file) = files.get_mut(&node) else { return };
        file.handles.retain(|&other| other != handle);
        if file.handles.is_empty() {
            for base in std::mem::take(&mut file.bases).into_values() {
                usage.release(base);
            }
            files.remove(&node);
        }
    }

    /// Serves a read into the guest's page cache. `None` if the file isn't tracked.
    pub(super) fn read(
        &self,
        file: &OpenFile,
        offset: u64,
        out: Writable,
    ) -> Option<Result<usize>> {
        let State { files, usage } = &mut *self.0.lock();
        let tracked = files.get_mut(&file.node)?;
        let first = first_page(offset, out.len())?;
        Some(read_pages(&file.fd, offset, out.len()).map(|(pages, len)| {
            for (index, page) in (first..).zip(&pages) {
                tracked.set_base(index, page, usage);
            }
            out.copy_from(&pages.as_flattened()[..len])
        }))
    }

    /// Serves a writeback from the guest's page cache. `None` if the file isn't tracked.
    pub(super) fn write(&self, file: &OpenFile, offset: u64, data: Readable) -> Option<Result<()>> {
        let State { files, usage } = &mut *self.0.lock();
        let tracked = files.get_mut(&file.node)?;
        let first = first_page(offset, data.len())?;
        let mut bytes = Vec::new();
        data.append(&mut bytes);
        Some(write_back(tracked, usage, &file.fd, first, &bytes))
    }

    /// Runs `zero`, with which the guest truncates a file or zeroes a `range` of it. The guest drops
    /// the whole pages in that range, but zeroes the partial ones in place, so their bases follow.
    pub(super) fn zero_range(
        &self,
        file: &OpenFile,
        range: Range<u64>,
        zero: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut state = self.0.lock();
        let State { files, usage } = &mut *state;
        let Some(tracked) = files.get_mut(&file.node) else {
            drop(state);
            return zero();
        };
        let mut edges = Vec::new();
        for index in [range.start, range.end].map(|offset| offset / PAGE_SIZE as u64) {
            let start = index * PAGE_SIZE as u64;
            if let Some(base) = tracked.bases.get(&index)
                && let Ok((on_host, _)) = read_pages(&file.fd, start, PAGE_SIZE)
                && let Some(mut page) = base.contents(&on_host[0])
            {
                let in_page = |at: u64| at.saturating_sub(start).min(PAGE_SIZE as u64) as usize;
                page[in_page(range.start)..in_page(range.end)].fill(0);
                edges.push((index, page));
            }
        }
        zero()?;
        for (index, page) in edges {
            tracked.set_base(index, &page, usage);
        }
        Ok(())
    }

    /// A snapshot keeps only the hashes of the bases.
    pub(super) fn save(&self) -> Vec<MappedFile> {
        let save_file = |(&node, file): (&u64, &TrackedFile)| MappedFile {
            node,
            handles: file.handles.clone(),
            page_hashes: file.bases.iter().map(|(&index, base)| (index, base.hash())).collect(),
        };
        self.0.lock().files.iter().map(save_file).collect()
    }

    pub(super) fn load(&self, saved: Vec<MappedFile>) {
        let mut state = State::default();
        for MappedFile { node, handles, page_hashes } in saved {
            let bases: BTreeMap<_, _> =
                page_hashes.into_iter().map(|(index, hash)| (index, Base::Hash(hash))).collect();
            state.usage.bases += bases.len();
            state.files.insert(node, TrackedFile { handles, bases, has_other_writer: false });
        }
        *self.0.lock() = state;
    }
}

/// Writes the guest's changes in each page that has no conflict, and fails if any page has one.
fn write_back(
    file: &mut TrackedFile,
    usage: &mut Usage,
    fd: &OwnedFd,
    first: u64,
    data: &[u8],
) -> Result<()> {
    let offset = first * PAGE_SIZE as u64;
    let (on_host, _) = read_pages(fd, offset, data.len())?;
    let mut runs = Vec::new();
    let mut bases = Vec::new();
    for (number, (in_guest, on_host)) in data.chunks(PAGE_SIZE).zip(&on_host).enumerate() {
        let index = first + number as u64;
        let Some(merged) = file.merge(index, in_guest, on_host) else { continue };
        let start = number * PAGE_SIZE;
        for run in merged.runs {
            push_run(&mut runs, start + run.start..start + run.end);
        }
        bases.push((index, merged.base));
    }
    for run in runs {
        write_all_at(fd, &data[run.clone()], offset + run.start as u64)?;
    }
    for (index, base) in &bases {
        file.set_base(*index, base, usage);
    }
    if bases.len() < on_host.len() {
        warn_limited!(
            "the guest's stores to a mapped page of a shared file conflict with another writer's, \
             and fail with EIO; to share mappings, give the share the option `dax`"
        );
        return Err(Errno::IO);
    }
    Ok(())
}

impl Server {
    /// The merger, if this guest's shared mappings are copies although the share is coherent.
    pub(super) fn page_merger(&self) -> Option<&PageMerger> {
        let is_needed = self.options.is_coherent()
            && !self.has_feature(init::DAX_SHARED_MMAP | init::VERSION_TABLE);
        is_needed.then_some(&self.page_merger)
    }

    /// Runs `zero`, which makes a `range` of `file` read as zeroes.
    pub(super) fn zero_range(
        &self,
        file: &OpenFile,
        range: Range<u64>,
        zero: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Some(merger) = self.page_merger() else { return zero() };
        // `file` may be open for writing only, and the merger reads pages.
        let nodes = self.nodes.lock();
        let open_files = nodes.get(file.node).map_or(&[][..], |node| &node.open_files);
        let readable = open_files.iter().find(|open| open.access == OFlags::RDWR).cloned();
        drop(nodes);
        match readable {
            Some(file) => merger.zero_range(&file, range, zero),
            None => zero(),
        }
    }
}
