//! Decodes and checks a request. Its header is read only once, so the guest can't change it after
//! the check.

use std::io;

use ringlet_sys::warn_limited;
use ringlet_virtqueue::{Chain, Readable, Writable};
use virtio_bindings::virtio_blk::*;
use zerocopy::{FromBytes, IntoBytes};

use super::MAX_RANGE_SECTORS;
use super::disk::Disk;
use super::format::Extent;
use crate::image::{Image, SECTOR_SIZE};

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    kind: u32,
    _reserved: u32,
    sector: u64,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Range {
    sector: u64,
    sectors: u32,
    flags: u32,
}

/// A checked request. Offsets and lengths are in bytes, and lie within the disk.
#[derive(Clone, Copy, Debug)]
pub(super) enum Operation {
    Read { offset: u64 },
    Write { offset: u64 },
    Flush,
    Serial,
    Discard { offset: u64, len: u64 },
    Zero { offset: u64, len: u64, unmap: bool },
}

pub(super) struct Request {
    pub(super) chain: Chain,
    pub(super) operation: Operation,
    /// Set for a read or a write that an engine can make by itself.
    pub(super) extent: Option<Extent>,
    pub(super) has_failed: bool,
}

/// The data of a write.
#[inline]
pub(super) fn write_data(chain: &Chain) -> Readable<'_> {
    chain.readable().skip(size_of::<Header>())
}

/// The buffers of a read: every writable byte except the last, which is the status.
#[inline]
pub(super) fn read_buffers(chain: &Chain) -> Writable<'_> {
    chain.writable().limit(chain.writable().len().saturating_sub(1))
}

#[inline]
pub(super) fn set_success(chain: &Chain) {
    set_status(chain, VIRTIO_BLK_S_OK);
}

#[cold]
pub(super) fn set_failure(chain: &Chain, image: &Image, error: &io::Error) {
    if error.kind() == io::ErrorKind::Unsupported {
        return set_status(chain, VIRTIO_BLK_S_UNSUPP);
    }
    warn_limited!("a request to the disk {} failed: {error}", image.path.display());
    set_status(chain, VIRTIO_BLK_S_IOERR);
}

#[inline]
fn set_status(chain: &Chain, status: u32) {
    chain.writable().skip(read_buffers(chain).len()).copy_from(&[status as u8]);
}

#[inline]
pub(super) fn decode(chain: &Chain, disk: &Disk) -> io::Result<Operation> {
    let mut rest = chain.readable();
    let Header { kind, sector, .. } =
        rest.take().ok_or_else(|| io::Error::other("its header is incomplete"))?;
    match kind {
        VIRTIO_BLK_T_IN => Ok(Operation::Read {
            offset: byte_offset(disk, sector, read_buffers(chain).len() as u64)?,
        }),
        VIRTIO_BLK_T_FLUSH => Ok(Operation::Flush),
        VIRTIO_BLK_T_GET_ID => Ok(Operation::Serial),
        VIRTIO_BLK_T_OUT | VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES
            if disk.image.options.read_only =>
        {
            Err(io::ErrorKind::ReadOnlyFilesystem.into())
        }
        VIRTIO_BLK_T_OUT => {
            Ok(Operation::Write { offset: byte_offset(disk, sector, rest.len() as u64)? })
        }
        VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES => decode_range(kind, rest, disk),
        _ => Err(io::ErrorKind::Unsupported.into()),
    }
}

/// Checks that `len` bytes at `sector` are whole sectors of the disk, and returns their offset.
#[inline]
fn byte_offset(disk: &Disk, sector: u64, len: u64) -> io::Result<u64> {
    let unit = u64::from(SECTOR_SIZE);
    let end = sector.checked_add(len / unit);
    if !len.is_multiple_of(unit) || end.is_none_or(|end| end > disk.sectors()) {
        return Err(io::Error::other("its range is not whole sectors of the disk"));
    }
    Ok(sector * unit)
}

fn decode_range(kind: u32, mut rest: Readable, disk: &Disk) -> io::Result<Operation> {
    let range =
        rest.take::<Range>().filter(|range| rest.is_empty() && range.sectors <= MAX_RANGE_SECTORS);
    let Range { sector, sectors, flags } =
        range.ok_or_else(|| io::Error::other("it must have one range of at most 1 GiB"))?;
    let len = u64::from(sectors) * u64::from(SECTOR_SIZE);
    let offset = byte_offset(disk, sector, len)?;
    match (kind, flags) {
        (VIRTIO_BLK_T_DISCARD, 0) => Ok(Operation::Discard { offset, len }),
        (VIRTIO_BLK_T_WRITE_ZEROES, 0 | VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP) => {
            Ok(Operation::Zero { offset, len, unmap: flags != 0 })
        }
        _ => Err(io::ErrorKind::Unsupported.into()),
    }
}
