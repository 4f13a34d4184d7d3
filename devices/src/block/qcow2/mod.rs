//! The qcow2 format.
//!
//! No table is ever changed in place. A flush *commits*: it writes the changed tables to free clusters,
//! and then switches the header to them with one write. So after a crash at any moment, the image is as
//! the last commit left it, with no wrong refcount and no leaked cluster.

mod backing;
mod clusters;
mod compressed;
mod header;
mod refcounts;
mod tables;

use std::io;
use std::path::Path;
use std::sync::Arc;

use clusters::{Clusters, Contents, EXCLUSIVE, READS_AS_ZEROES};
use compressed::Decompressor;
use header::Header;
use parking_lot::RwLock;
use ringlet_virtqueue::{Readable, Writable};
use tables::Tables;

use super::format::{Extent, Format};
use super::raw::Raw;

fn damaged(why: &str) -> io::Error {
    let text = format!("the qcow2 image is damaged: {why}; `qemu-img check -r all` may mend it");
    io::Error::new(io::ErrorKind::InvalidData, text)
}

pub(super) struct Qcow2 {
    clusters: Clusters,
    tables: RwLock<Tables>,
    backing: Option<Box<dyn Format>>,
    decompressor: Decompressor,
    has_zero_flag: bool,
    /// Whether no write may complete before its cluster is committed. That is for a daemon, whose guest
    /// lives on after a crash, and would never learn that writes were lost.
    pub(super) commits_at_once: bool,
}

/// The part of a request that lies in one cluster.
#[derive(Clone, Copy)]
struct Piece {
    /// In the disk.
    offset: u64,
    /// In the cluster.
    within: u64,
    /// In the request.
    done: usize,
    len: usize,
}

/// Where a piece is read from.
enum Source<'a> {
    /// The first `len` bytes are at this offset of an image, and the rest are zeroes.
    Image {
        image: &'a dyn Format,
        offset: u64,
        len: usize,
    },
    Memory(Arc<Vec<u8>>),
}

fn fill_with_zeroes(mut buffers: Writable) {
    while !buffers.is_empty() {
        buffers = buffers.skip(buffers.copy_from(&[0; 4096]));
    }
}

impl Qcow2 {
    pub(super) fn open(file: Raw, backing_directory: Option<&Path>) -> io::Result<Self> {
        Self::open_below(file, backing_directory, 0)
    }

    fn open_below(file: Raw, backing_directory: Option<&Path>, depth: usize) -> io::Result<Self> {
        let header = Header::read(&file)?;
        let clusters = Clusters { file, bits: header.cluster_bits };
        if clusters.size() < clusters.file.0.block_size.into() {
            let why = "its clusters are too small for direct I/O; use it without";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        }
        Ok(Self {
            tables: RwLock::new(Tables::load(clusters.clone(), &header)?),
            backing: backing::open(&header, backing_directory, depth)?,
            decompressor: Decompressor::new(header.has_zstd),
            has_zero_flag: header.has_zero_flag,
            commits_at_once: false,
            clusters,
        })
    }

    fn pieces(&self, start: u64, len: u64) -> impl Iterator<Item = Piece> {
        let size = self.clusters.size();
        let clusters = if len == 0 { 0..0 } else { self.clusters.touched_by(start..start + len) };
        clusters.map(move |cluster| {
            let offset = start.max(cluster * size);
            let end = (start + len).min((cluster + 1) * size);
            let done = (offset - start) as usize;
            Piece { offset, within: offset % size, done, len: (end - offset) as usize }
        })
    }

    fn is_whole(&self, piece: Piece) -> bool {
        piece.len as u64 == self.clusters.size()
    }

    /// The contents stay where they are for as long as the second value exists.
    fn look_up(&self, offset: u64) -> io::Result<(Contents, Arc<()>)> {
        let tables = self.tables.read();
        if let Some(contents) = tables.look_up_cached(offset) {
            return Ok((contents, tables.hold.clone()));
        }
        drop(tables);
        let mut tables = self.tables.write();
        Ok((tables.look_up(offset)?, tables.hold.clone()))
    }

    fn source(&self, contents: Contents, piece: Piece) -> io::Result<Source<'_>> {
        let file = &self.clusters.file;
        Ok(match (contents, &self.backing) {
            (Contents::Data { offset, .. }, _) => {
                self.clusters.check(offset)?;
                Source::Image { image: file, offset: offset + piece.within, len: piece.len }
            }
            (Contents::Compressed(bytes), _) => {
                Source::Memory(self.decompressor.read(&self.clusters, bytes)?)
            }
            (Contents::Unallocated, Some(backing)) => {
                let len = backing.size().saturating_sub(piece.offset).min(piece.len as u64);
                Source::Image { image: &**backing, offset: piece.offset, len: len as usize }
            }
            (Contents::Unallocated | Contents::Zeroes(_), _) => {
                Source::Image { image: file, offset: 0, len: 0 }
            }
        })
    }

    fn read_piece(&self, contents: Contents, piece: Piece, bytes: &mut [u8]) -> io::Result<()> {
        match self.source(contents, piece)? {
            Source::Image { image, offset, len } => {
                bytes[len..].fill(0);
                if len > 0 { image.read_bytes(offset, &mut bytes[..len]) } else { Ok(()) }
            }
            Source::Memory(cluster) => {
                bytes.copy_from_slice(&cluster[piece.within as usize..][..piece.len]);
                Ok(())
            }
        }
    }

    /// Whether the cluster of the disk that begins at `start` is known to have nothing but zeroes.
    fn is_blank(&self, contents: &Contents, start: u64) -> bool {
        match contents {
            Contents::Zeroes(_) => true,
            Contents::Unallocated => {
                self.backing.as_ref().is_none_or(|below| below.size() <= start)
            }
            Contents::Data { .. } | Contents::Compressed(_) => false,
        }
    }

    /// Has `put` write a piece at an offset of the image.
    fn write_piece(&self, piece: Piece, put: impl Fn(u64) -> io::Result<()>) -> io::Result<()> {
        let (contents, _hold) = self.look_up(piece.offset)?;
        if let Contents::Data { offset, is_exclusive: true } = contents {
            return self.clusters.check(offset).and_then(|()| put(offset + piece.within));
        }
        // Two writes to one cluster mustn't both allocate it, so the lock stays until the entry is set.
        let mut tables = self.tables.write();
        let old = tables.look_up(piece.offset)?;
        if let Contents::Data { offset, is_exclusive: true } = old {
            return put(offset + piece.within);
        }
        let new = tables.refcounts()?.allocate(1)?;
        let written =
            self.fill_around(piece, old, &new).and_then(|()| put(new.offset + piece.within));
        match written {
            Ok(()) => tables.set(piece.offset, new.offset | EXCLUSIVE),
            Err(error) => {
                tables
                    .refcounts()?
                    .release(self.clusters.touched_by(new.offset..new.offset + 1))?;
                Err(error)
            }
        }
    }

    /// Gives a `new` cluster the `old` contents, except where the piece will be.
    fn fill_around(
        &self,
        piece: Piece,
        old: Contents,
        new: &refcounts::Allocation,
    ) -> io::Result<()> {
        let Clusters { file, .. } = &self.clusters;
        let size = self.clusters.size();
        let start = piece.offset - piece.within;
        if self.is_whole(piece) {
            return Ok(());
        } else if self.is_blank(&old, start) {
            return if new.reads_as_zeroes { Ok(()) } else { file.zero(new.offset, size, true) };
        }
        let mut cluster = vec![0; size as usize];
        let whole = Piece { offset: start, within: 0, done: 0, len: cluster.len() };
        self.read_piece(old, whole, &mut cluster)?;
        let end = piece.within as usize + piece.len;
        file.write_bytes(new.offset, &cluster[..piece.within as usize])?;
        file.write_bytes(new.offset + end as u64, &cluster[end..])
    }

    /// Makes a whole cluster read as zeroes with no data, and returns whether this image can do that.
    fn unmap(&self, piece: Piece) -> io::Result<bool> {
        if !self.is_whole(piece) || self.backing.is_some() && !self.has_zero_flag {
            return Ok(false);
        }
        let mut tables = self.tables.write();
        let old = tables.look_up(piece.offset)?;
        if self.is_blank(&old, piece.offset) && self.clusters.held_by(&old).is_empty() {
            return Ok(true);
        }
        tables.set(piece.offset, if self.backing.is_some() { READS_AS_ZEROES } else { 0 })?;
        if let Contents::Data { offset, is_exclusive: true } = old {
            self.clusters.file.discard(offset, self.clusters.size())?;
        }
        Ok(true)
    }
}

impl Format for Qcow2 {
    fn size(&self) -> u64 {
        self.tables.read().size()
    }

    fn locate(&self, offset: u64, len: usize, is_write: bool) -> Option<Extent> {
        let tables = self.tables.try_read()?;
        if is_write && self.commits_at_once && !tables.is_committed() {
            return None;
        }
        let mut start = None;
        for piece in self.pieces(offset, len as u64) {
            let Contents::Data { offset, is_exclusive } = tables.look_up_cached(piece.offset)?
            else {
                return None;
            };
            let here = offset + piece.within;
            let is_contiguous = *start.get_or_insert(here) + piece.done as u64 == here;
            if !is_contiguous || is_write && !is_exclusive || offset >= self.clusters.file.size() {
                return None;
            }
        }
        Some(Extent { offset: start?, _hold: Some(tables.hold.clone()) })
    }

    fn read(&self, offset: u64, buffers: Writable) -> io::Result<()> {
        for piece in self.pieces(offset, buffers.len() as u64) {
            let buffers = buffers.skip(piece.done).limit(piece.len);
            let (contents, _hold) = self.look_up(piece.offset)?;
            match self.source(contents, piece)? {
                Source::Image { len: 0, .. } => fill_with_zeroes(buffers),
                Source::Image { image, offset, len } => {
                    image.read(offset, buffers.limit(len))?;
                    fill_with_zeroes(buffers.skip(len));
                }
                Source::Memory(cluster) => _ = buffers.copy_from(&cluster[piece.within as usize..]),
            }
        }
        Ok(())
    }

    fn read_bytes(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.pieces(offset, bytes.len() as u64).try_for_each(|piece| {
            let (contents, _hold) = self.look_up(piece.offset)?;
            self.read_piece(contents, piece, &mut bytes[piece.done..][..piece.len])
        })
    }

    fn write(&self, offset: u64, data: Readable) -> io::Result<()> {
        self.pieces(offset, data.len() as u64).try_for_each(|piece| {
            let data = data.skip(piece.done).limit(piece.len);
            self.write_piece(piece, |offset| self.clusters.file.write(offset, data))
        })
    }

    fn discard(&self, offset: u64, len: u64) -> io::Result<()> {
        for piece in self.pieces(offset, len) {
            if !self.unmap(piece)?
                && let (Contents::Data { offset, is_exclusive: true }, _hold) =
                    self.look_up(piece.offset)?
            {
                self.clusters.file.discard(offset + piece.within, piece.len as u64)?;
            }
        }
        Ok(())
    }

    /// A cluster that stayed allocated would promise no space, since the image itself is sparse.
    fn zero(&self, offset: u64, len: u64, unmap: bool) -> io::Result<()> {
        for piece in self.pieces(offset, len) {
            let start = piece.offset - piece.within;
            if !self.unmap(piece)? && !self.is_blank(&self.look_up(piece.offset)?.0, start) {
                let put = |offset| self.clusters.file.zero(offset, piece.len as u64, unmap);
                self.write_piece(piece, put)?;
            }
        }
        Ok(())
    }

    fn grow(&self, size: u64) -> io::Result<()> {
        let old_size = self.size().next_multiple_of(self.clusters.file.0.block_size.into());
        self.tables.write().grow(size)?;
        // Neither the rest of the last cluster nor a larger backing file may show through.
        let below = self.backing.as_ref().map_or(0, |backing| backing.size());
        let end = below.max(old_size).next_multiple_of(self.clusters.size()).min(size);
        self.zero(old_size, end.saturating_sub(old_size), true)
    }

    fn flush(&self, sync: &mut dyn FnMut() -> io::Result<()>) -> io::Result<()> {
        let staged = self.tables.write().stage()?;
        sync()?;
        let Some(root) = staged else { return Ok(()) };
        root.write(&self.clusters.file)?;
        sync()?;
        self.tables.write().finish_commit()
    }

    fn reload(&self) -> io::Result<()> {
        let header = Header::read(&self.clusters.file)?;
        if header.cluster_bits != self.clusters.bits {
            return Err(damaged("its cluster size has changed while it was open"));
        }
        *self.tables.write() = Tables::load(self.clusters.clone(), &header)?;
        self.decompressor.clear();
        Ok(())
    }

    fn has_unsaved_changes(&self) -> bool {
        !self.tables.read().is_committed()
    }

    fn needs_flush(&self) -> bool {
        let tables = self.tables.read();
        tables.is_overdue() || self.commits_at_once && !tables.is_committed()
    }
}
