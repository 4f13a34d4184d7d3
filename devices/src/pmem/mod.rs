//! The persistent memory device (virtio 1.2, section 5.19).
//!
//! The guest reads and writes a [`MappedImage`] directly. The only request that it sends to the
//! device is a flush.

mod image;

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub use image::{ALIGNMENT, MappedImage, Writes};
use ringlet_sys::warn_limited;
use ringlet_virtqueue::{Chain, Ring};
use virtio_bindings::virtio_ids::VIRTIO_ID_PMEM;

use crate::roles;
use crate::runtime::{Activation, Device, Fault, Handler, Poller, Queue, Worker};

const QUEUE_SIZE: u16 = 64;
const FLUSH: u32 = 0;
const SUCCESS: i32 = 0;
const FAILURE: i32 = -1;

/// Tells the guest the address of its pmem, and flushes the pmem on request.
pub struct Pmem {
    range: Range<u64>,
    storage: Arc<Storage>,
}

struct Storage {
    sync: Box<dyn Fn() -> io::Result<()> + Send + Sync>,
    /// Once a flush has failed, all later ones must fail: Linux reports a writeback error only
    /// once, and drops the data.
    has_failed: AtomicBool,
}

impl Storage {
    fn flush(&self) -> bool {
        if !self.has_failed.load(Relaxed)
            && let Err(error) = (self.sync)()
        {
            warn_limited!("a flush of pmem failed, and so will all later ones: {error}");
            self.has_failed.store(true, Relaxed);
        }
        !self.has_failed.load(Relaxed)
    }
}

impl Pmem {
    /// A device for the pmem at the guest physical addresses `range`. `sync` makes its contents
    /// durable.
    pub fn new(
        range: Range<u64>,
        sync: impl Fn() -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self {
            range,
            storage: Arc::new(Storage { sync: Box::new(sync), has_failed: false.into() }),
        }
    }
}

impl Device for Pmem {
    fn id(&self) -> u32 {
        VIRTIO_ID_PMEM
    }

    fn features(&self) -> u64 {
        0
    }

    fn queue_sizes(&self) -> Vec<u16> {
        vec![QUEUE_SIZE]
    }

    fn config(&self) -> Vec<u8> {
        [self.range.start, self.range.end - self.range.start].map(u64::to_le_bytes).concat()
    }

    fn workers(&self, _: &Activation) -> Vec<Worker> {
        let batch = (0..QUEUE_SIZE).map(|_| Chain::default()).collect();
        vec![
            Worker::new("virtio-pmem", [0], FlushHandler { storage: self.storage.clone(), batch })
                .in_role(roles::STORAGE),
        ]
    }
}

struct FlushHandler {
    storage: Arc<Storage>,
    batch: Vec<Chain>,
}

impl Handler<1> for FlushHandler {
    /// One sync serves every request that was popped before it. Requests that arrive during the
    /// sync stay in the ring for the next.
    fn process<R: Ring>(&mut self, [queue]: &mut [Queue<R>; 1], _: &Poller) -> Result<(), Fault> {
        loop {
            let mut count = 0;
            while count < self.batch.len() && queue.pop(&mut self.batch[count])? {
                count += 1;
            }
            let mut is_durable = None;
            for chain in &self.batch[..count] {
                let succeeded = chain.readable().take() == Some(FLUSH)
                    && *is_durable.get_or_insert_with(|| self.storage.flush());
                if !succeeded {
                    queue.count_error();
                }
                let status = if succeeded { SUCCESS } else { FAILURE };
                queue.complete(chain, chain.writable().copy_from(&status.to_le_bytes()));
            }
            if count < self.batch.len() {
                return Ok(());
            }
        }
    }

    fn save(&mut self) -> io::Result<Vec<u8>> {
        if self.storage.flush() {
            Ok(Vec::new())
        } else {
            Err(io::Error::other("pmem can't be flushed"))
        }
    }
}
