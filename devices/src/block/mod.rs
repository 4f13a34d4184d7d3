//! The block device (virtio 1.2, section 5.2).
//!
//! Reads and writes go to io_uring. A thread pool handles the rarer cases: other request types,
//! transfers that io_uring completed only in part or that are not one range of the image, and every
//! request on a host that forbids io_uring.

mod disk;
mod format;
mod handler;
mod inline;
mod qcow2;
mod raw;
mod request;
mod uring;

use std::io;
use std::sync::Arc;

pub use disk::Disk;
pub use format::DiskFormat;
use format::Format;
use handler::QueueHandler;
use qcow2::Qcow2;
use raw::Raw;
use ringlet_state::encode;
use ringlet_state::image::Fingerprint;
use serde_bytes::ByteBuf;
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use zerocopy::{FromZeros, Immutable, IntoBytes};

use crate::image::{Image, PAGE_SIZE, SECTOR_SIZE};
use crate::rate_limit::{RateLimiter, Throttle};
use crate::roles;
use crate::runtime::{Activation, Counts, Device, Handover, LiveConfig, Notify, Traffic, Worker};

/// The longest serial number, in bytes.
pub const MAX_SERIAL_LEN: usize = VIRTIO_BLK_ID_BYTES as usize;
/// The default size of each virtqueue.
pub const QUEUE_SIZE: u16 = 256;
/// The size of the configuration space.
pub const CONFIG_SIZE: usize = size_of::<Config>();
/// The offset of `num_queues` in the configuration space.
pub const CONFIG_QUEUES: usize = std::mem::offset_of!(Config, queues);
/// The offset of `seg_max` in the configuration space.
pub const CONFIG_SEG_MAX: usize = std::mem::offset_of!(Config, seg_max);

/// With its header and status, a request then fits the 128 descriptors of QEMU's default ring.
const MAX_SEGMENTS: u32 = 126;
/// The most that one request discards or zeroes: 1 GiB.
const MAX_RANGE_SECTORS: u32 = 1 << 21;

/// The most data segments that a request on a virtqueue of this size can have.
pub fn max_segments(queue_size: u16) -> u32 {
    u32::from(queue_size).saturating_sub(2)
}

#[derive(FromZeros, Immutable, IntoBytes)]
#[repr(C, packed)]
struct Config {
    capacity: u64,
    _size_max: u32,
    seg_max: u32,
    _geometry: u32,
    block_size: u32,
    _topology_and_writeback: [u8; 10],
    queues: u16,
    max_discard_sectors: u32,
    max_discard_ranges: u32,
    discard_alignment: u32,
    max_zeroed_sectors: u32,
    max_zeroed_ranges: u32,
    zeroes_may_unmap: u32,
}

/// How a disk is served.
#[derive(Clone)]
pub struct Options {
    /// The number of virtqueues, each of which has a thread.
    pub queues: u16,
    /// What the guest reads as the serial number: at most [`MAX_SERIAL_LEN`] bytes.
    pub serial: String,
    /// The size of each virtqueue.
    pub queue_size: u16,
    /// The image's format.
    pub format: DiskFormat,
    /// The budget of all virtqueues together.
    pub limiter: Option<Arc<RateLimiter>>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            queues: 1,
            serial: String::new(),
            queue_size: QUEUE_SIZE,
            format: DiskFormat::Raw,
            limiter: None,
        }
    }
}

/// Keeps the record of a failed flush across a daemon's restart, since Linux won't report the error
/// to the new process.
pub struct FlushHistory {
    /// Whether a flush failed before the restart.
    pub has_failed: bool,
    /// Records a failure. It is called before the guest gets the error.
    pub on_failure: Box<dyn Fn() + Send + Sync>,
}

/// A disk backed by an [`Image`].
pub struct Block {
    disk: Arc<Disk>,
    queues: u16,
    queue_size: u16,
    limiter: Option<Arc<RateLimiter>>,
    traffic: Vec<Arc<Traffic>>,
    saves_fingerprint: bool,
}

impl Block {
    /// The disk in `image`, with its size rounded up to whole blocks.
    pub fn new(image: Image, options: Options) -> io::Result<Self> {
        Self::with_history(image, options, None)
    }

    /// Like [`new`](Self::new), for a daemon. The VMM can't see a daemon's image, so the device's
    /// saved state includes the image's fingerprint.
    pub fn for_daemon(
        image: Image,
        options: Options,
        history: Option<FlushHistory>,
    ) -> io::Result<Self> {
        Ok(Self { saves_fingerprint: true, ..Self::with_history(image, options, history)? })
    }

    /// Has the disk call `report` whenever the host has no room for a write.
    pub fn on_full(self, report: impl Fn(io::Error) + Send + Sync + 'static) -> Self {
        let _ = self.disk.on_full.set(Box::new(report));
        self
    }

    /// The disk, for resizing it later.
    pub fn disk(&self) -> Arc<Disk> {
        self.disk.clone()
    }

    fn with_history(
        image: Image,
        Options { queues, serial, queue_size, format, limiter }: Options,
        history: Option<FlushHistory>,
    ) -> io::Result<Self> {
        if serial.len() > MAX_SERIAL_LEN {
            return Err(io::Error::other(format!(
                "a serial number has at most {MAX_SERIAL_LEN} bytes"
            )));
        }
        let mut padded = [0; MAX_SERIAL_LEN];
        padded[..serial.len()].copy_from_slice(serial.as_bytes());
        let traffic = Traffic::for_workers(queues.into());
        let image = Arc::new(image);
        let file = Raw(image.clone());
        let format: Box<dyn Format> = match format {
            DiskFormat::Raw => Box::new(file),
            DiskFormat::Qcow2 { backing_directory } => {
                let mut qcow2 = Qcow2::open(file, backing_directory.as_deref())?;
                // Only a daemon that can be restarted has a history.
                qcow2.commits_at_once = history.is_some();
                Box::new(qcow2)
            }
        };
        let disk = Arc::new(Disk::new(image, format, padded, history));
        Ok(Self { disk, queues, queue_size, limiter, traffic, saves_fingerprint: false })
    }
}

impl LiveConfig for Block {
    fn read(&self) -> Vec<u8> {
        self.config()
    }

    fn reset(&self, notify: Notify) {
        *self.disk.notify.lock() = Some(notify);
    }

    fn may_change_at_restore(&self) -> bool {
        false
    }
}

impl Handover for Block {
    fn release(&self) -> io::Result<()> {
        self.disk.release()
    }

    fn acquire(&self) -> io::Result<()> {
        self.disk.acquire()
    }
}

impl Device for Block {
    fn id(&self) -> u32 {
        VIRTIO_ID_BLOCK
    }

    fn features(&self) -> u64 {
        let access = if self.disk.image.options.read_only {
            1 << VIRTIO_BLK_F_RO
        } else {
            1 << VIRTIO_BLK_F_DISCARD | 1 << VIRTIO_BLK_F_WRITE_ZEROES
        };
        let geometry = 1 << VIRTIO_BLK_F_SEG_MAX | 1 << VIRTIO_BLK_F_BLK_SIZE;
        access | geometry | 1 << VIRTIO_BLK_F_FLUSH | 1 << VIRTIO_BLK_F_MQ
    }

    fn queue_sizes(&self) -> Vec<u16> {
        vec![self.queue_size; self.queues.into()]
    }

    fn config(&self) -> Vec<u8> {
        let config = Config {
            capacity: self.disk.sectors(),
            seg_max: MAX_SEGMENTS.min(max_segments(self.queue_size)),
            block_size: self.disk.image.block_size,
            queues: self.queues,
            max_discard_sectors: MAX_RANGE_SECTORS,
            max_discard_ranges: 1,
            discard_alignment: PAGE_SIZE / SECTOR_SIZE,
            max_zeroed_sectors: MAX_RANGE_SECTORS,
            max_zeroed_ranges: 1,
            zeroes_may_unmap: 1,
            ..Config::new_zeroed()
        };
        config.as_bytes().to_vec()
    }

    fn live_config(&self) -> Option<&dyn LiveConfig> {
        Some(self)
    }

    fn image(&self) -> Option<&Image> {
        Some(&self.disk.image)
    }

    fn counts(&self) -> Counts {
        Traffic::sum(&self.traffic, ["read_ops", "read_bytes", "write_ops", "write_bytes"])
    }

    fn handover(&self) -> Option<&dyn Handover> {
        Some(self)
    }

    fn workers(&self, &Activation { features, .. }: &Activation) -> Vec<Worker> {
        // A driver that has not negotiated FLUSH assumes that every completed write is durable.
        let write_through = features & 1 << VIRTIO_BLK_F_FLUSH == 0;
        let worker = |(queue, traffic): (usize, &Arc<Traffic>)| {
            let saves_fingerprint = self.saves_fingerprint && queue == 0;
            let handler = QueueHandler::new(
                self.disk.clone(),
                traffic.clone(),
                Throttle::new(&self.limiter),
                write_through,
                saves_fingerprint,
            );
            Worker::new("virtio-blk", [queue], handler).in_role(roles::STORAGE)
        };
        self.traffic.iter().enumerate().map(worker).collect()
    }
}

/// The saved state that makes a daemon's disk check its image against `fingerprint`.
pub fn daemon_state(fingerprint: &Fingerprint) -> Vec<u8> {
    encode(&[ByteBuf::from(encode(fingerprint))])
}
