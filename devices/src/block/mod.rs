//! The block device (virtio 1.2, section 5.2).

mod image;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub use image::{Image, ImageError};
use ringlet_virtqueue::{Chain, Readable, Ring, Writable};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Device, Fault, Handler, Poller, Queue, Worker, warn_limited};

const SECTOR_SIZE: u64 = 512;
const QUEUE_SIZE: u16 = 256;

#[derive(Immutable, IntoBytes)]
#[repr(C)]
struct Config {
    capacity: u64,
    size_max: u32,
    seg_max: u32,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct RequestHeader {
    kind: u32,
    _reserved: u32,
    sector: u64,
}

/// A disk backed by a raw [`Image`].
pub struct Block(Arc<Disk>);

struct Disk {
    image: Image,
    /// Linux reports a failed write-back once and drops the data, so later flushes would lie.
    flush_failed: AtomicBool,
}

impl Block {
    /// A disk of the image's size, rounded up to whole sectors.
    pub fn new(image: Image) -> Self {
        Self(Arc::new(Disk { image, flush_failed: AtomicBool::new(false) }))
    }
}

impl Device for Block {
    fn id(&self) -> u32 {
        VIRTIO_ID_BLOCK
    }

    fn features(&self) -> u64 {
        let read_only = u64::from(self.0.image.read_only) << VIRTIO_BLK_F_RO;
        1 << VIRTIO_BLK_F_SEG_MAX | 1 << VIRTIO_BLK_F_FLUSH | read_only
    }

    fn queue_sizes(&self) -> &[u16] {
        &[QUEUE_SIZE]
    }

    fn config(&self) -> Vec<u8> {
        // The header and the status take a descriptor each.
        let seg_max = u32::from(QUEUE_SIZE) - 2;
        Config { capacity: self.0.sectors(), size_max: 0, seg_max }.as_bytes().to_vec()
    }

    fn workers(&self, features: u64) -> Vec<Worker> {
        let requests = Requests {
            disk: self.0.clone(),
            write_through: features & 1 << VIRTIO_BLK_F_FLUSH == 0,
            chain: Chain::default(),
        };
        vec![Worker::new("virtio-blk", [0], requests)]
    }
}

impl Disk {
    fn sectors(&self) -> u64 {
        self.image.len.div_ceil(SECTOR_SIZE)
    }

    fn offset(&self, sector: u64, len: usize) -> io::Result<u64> {
        let end = sector.checked_add(len as u64 / SECTOR_SIZE);
        if !(len as u64).is_multiple_of(SECTOR_SIZE) || end.is_none_or(|end| end > self.sectors()) {
            return Err(io::Error::other("the range is not whole sectors of the disk"));
        }
        Ok(sector * SECTOR_SIZE)
    }

    fn read(&self, sector: u64, room: Writable) -> io::Result<()> {
        let offset = self.offset(sector, room.len())?;
        let len = room.read_at(&self.image.file, offset)?;
        if len < room.len() {
            if offset + (len as u64) < self.image.len {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            // The image ends inside its last sector.
            room.skip(len).copy_from(&[0; SECTOR_SIZE as usize]);
        }
        Ok(())
    }

    fn write(&self, sector: u64, data: Readable) -> io::Result<()> {
        if self.image.read_only {
            return Err(io::ErrorKind::ReadOnlyFilesystem.into());
        }
        if data.write_at(&self.image.file, self.offset(sector, data.len())?)? < data.len() {
            return Err(io::Error::other("the host took only part of the write"));
        }
        Ok(())
    }

    fn flush(&self) -> io::Result<()> {
        if self.flush_failed.load(Relaxed) {
            return Err(io::Error::other("an earlier flush lost data"));
        }
        if self.image.read_only {
            return Ok(());
        }
        self.image.file.sync_data().inspect_err(|_| self.flush_failed.store(true, Relaxed))
    }
}

struct Requests {
    disk: Arc<Disk>,
    /// A driver that can't flush takes every completed write as durable.
    write_through: bool,
    chain: Chain,
}

impl Requests {
    fn execute(&self, mut request: Readable, room: Writable) -> u32 {
        let Some(RequestHeader { kind, sector, .. }) = request.take() else {
            return VIRTIO_BLK_S_IOERR;
        };
        let outcome = match kind {
            VIRTIO_BLK_T_IN => self.disk.read(sector, room),
            VIRTIO_BLK_T_OUT if self.write_through => {
                self.disk.write(sector, request).and_then(|()| self.disk.flush())
            }
            VIRTIO_BLK_T_OUT => self.disk.write(sector, request),
            VIRTIO_BLK_T_FLUSH => self.disk.flush(),
            _ => return VIRTIO_BLK_S_UNSUPP,
        };
        match outcome {
            Ok(()) => VIRTIO_BLK_S_OK,
            Err(error) => {
                warn_limited!("a disk request of type {kind} at sector {sector} failed: {error}");
                VIRTIO_BLK_S_IOERR
            }
        }
    }
}

impl Handler<1> for Requests {
    fn process<R: Ring>(&mut self, [queue]: &mut [Queue<R>; 1], _: &Poller) -> Result<(), Fault> {
        while queue.pop(&mut self.chain)? {
            let writable = self.chain.writable();
            let (room, status) = (writable.len().checked_sub(1))
                .and_then(|len| writable.split_at(len))
                .ok_or(Fault::Driver("a request has no room for its status"))?;
            status.copy_from(&[self.execute(self.chain.readable(), room) as u8]);
            queue.complete(&self.chain, writable.len());
        }
        Ok(())
    }
}
