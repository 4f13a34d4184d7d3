//! Serves one virtqueue, passing each request that would block to io_uring or to the thread pool.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Once};
use std::time::Instant;

use ringlet_state::{decode as decode_state, encode};
use ringlet_virtqueue::{Chain, Ring};

use super::disk::Disk;
use super::inline::Inline;
use super::request::{
    Operation, Request, decode, read_buffers, set_failure, set_success, write_data,
};
use super::uring::Uring;
use crate::image::{Comparison, changed_since_snapshot};
use crate::rate_limit::Throttle;
use crate::runtime::{Fault, Handler, Poller, Pool, Queue, Traffic};

/// Requests that are submitted or published together. A larger batch would leave the driver idle for
/// longer.
const BATCH: usize = 16;

pub(super) struct QueueHandler {
    disk: Arc<Disk>,
    traffic: Arc<Traffic>,
    throttle: Option<Throttle>,
    write_through: bool,
    /// Whether this handler's saved state is the image's fingerprint.
    saves_fingerprint: bool,
    /// `Some` while the worker runs.
    engines: Option<Engines>,
}

struct Engines {
    disk: Arc<Disk>,
    inline: Inline,
    /// Made for the first request that needs it. It stays `None` on a host that forbids io_uring.
    uring: Option<Uring>,
    has_tried_uring: bool,
    pool: Pool<Request>,
    batch: VecDeque<Chain>,
    spare_chains: Vec<Chain>,
    /// Whether the last round stopped popping because the io_uring was full.
    waits_for_room: bool,
}

impl QueueHandler {
    pub(super) fn new(
        disk: Arc<Disk>,
        traffic: Arc<Traffic>,
        throttle: Option<Throttle>,
        write_through: bool,
        saves_fingerprint: bool,
    ) -> Self {
        Self { disk, traffic, throttle, write_through, saves_fingerprint, engines: None }
    }
}

impl Engines {
    #[inline]
    fn is_full(&self) -> bool {
        self.uring.as_ref().is_some_and(|uring| uring.room() == 0)
    }

    /// Pops up to `limit` requests into `batch`. Their headers are prefetched together, since each is
    /// in the cache of the driver's CPU.
    #[inline]
    fn pop_batch(&mut self, queue: &mut Queue<impl Ring>, limit: usize) -> Result<(), Fault> {
        while self.batch.len() < limit {
            let mut chain = self.spare_chains.pop().unwrap_or_default();
            if !queue.pop(&mut chain)? {
                self.spare_chains.push(chain);
                break;
            }
            if chain.writable().is_empty() {
                return Err(Fault::Driver("a request has no room for its status"));
            }
            chain.readable().prefetch();
            self.batch.push_back(chain);
        }
        Ok(())
    }

    /// Passes a read or a write to io_uring, or else to the pool.
    fn transfer_later(&mut self, request: Request, poller: &Poller) {
        static NOTICE: Once = Once::new();
        if request.extent.is_some() && !std::mem::replace(&mut self.has_tried_uring, true) {
            match Uring::new(self.disk.clone())
                .and_then(|uring| poller.wake_on(&uring).map(|()| uring))
            {
                Ok(uring) => self.uring = Some(uring),
                Err(error) => {
                    NOTICE.call_once(|| tracing::debug!("disks use threads, not io_uring: {error}"))
                }
            }
        }
        let unqueued = match &mut self.uring {
            Some(uring) => uring.push(request),
            None => Some(request),
        };
        if let Some(request) = unqueued {
            self.pool.push(request);
        }
    }

    /// Submits the queued requests, waits until at least `completions` have finished, and publishes
    /// all finished requests.
    fn advance(&mut self, queue: &mut Queue<impl Ring>, completions: usize) -> io::Result<()> {
        let mut complete = |Request { chain, has_failed, .. }| {
            if has_failed {
                queue.count_error();
            }
            queue.complete(&chain, chain.writable().len());
            self.spare_chains.push(chain);
        };
        if let Some(uring) = &mut self.uring {
            uring.submit(completions)?;
            uring.collect(|request, is_complete| {
                self.disk.mark_dirty(&request);
                if is_complete {
                    set_success(&request.chain);
                    complete(request);
                } else {
                    self.pool.push(request);
                }
            });
        }
        self.pool.collect(complete);
        queue.publish()
    }
}

impl Handler<1> for QueueHandler {
    fn start(&mut self, poller: &Poller) -> io::Result<()> {
        let disk = self.disk.clone();
        let write_through = self.write_through;
        let pool = Pool::new("virtio-blk-io", move |request: &mut Request| {
            let outcome = disk
                .execute(request, write_through)
                .inspect_err(|error| disk.report_if_full(error));
            request.has_failed = outcome.is_err();
            match outcome {
                Ok(()) => set_success(&request.chain),
                Err(error) => set_failure(&request.chain, &disk.image, &error),
            }
        })?;
        poller.wake_on(pool.event())?;
        self.engines = Some(Engines {
            disk: self.disk.clone(),
            inline: Inline::new(),
            uring: None,
            has_tried_uring: false,
            pool,
            batch: VecDeque::new(),
            spare_chains: Vec::new(),
            waits_for_room: false,
        });
        Ok(())
    }

    fn process<R: Ring>(
        &mut self,
        [queue]: &mut [Queue<R>; 1],
        poller: &Poller,
    ) -> Result<(), Fault> {
        let engines = self.engines.as_mut().expect("the handler is started");
        loop {
            let mut room = engines.uring.as_ref().map_or(BATCH, Uring::room).min(BATCH);
            engines.waits_for_room = room == 0;
            if let Some(throttle) = &mut self.throttle {
                room = room.min(usize::from(!throttle.must_wait()));
            }
            let popped = engines.pop_batch(queue, room);
            let count = engines.batch.len();
            while let Some(chain) = engines.batch.pop_front() {
                let operation = match decode(&chain, &self.disk) {
                    Ok(operation) => operation,
                    Err(error) => {
                        set_failure(&chain, &self.disk.image, &error);
                        queue.count_error();
                        queue.complete(&chain, chain.writable().len());
                        continue;
                    }
                };
                let (len, plain_transfer) = match operation {
                    Operation::Read { offset } => {
                        let len = read_buffers(&chain).len();
                        self.traffic.to_guest.add(1, len);
                        (len, Some((offset, false)))
                    }
                    Operation::Write { offset } => {
                        let len = write_data(&chain).len();
                        self.traffic.from_guest.add(1, len);
                        (len, (!self.write_through).then_some((offset, true)))
                    }
                    _ => (0, None),
                };
                if let Some(throttle) = &mut self.throttle
                    && !matches!(operation, Operation::Flush | Operation::Serial)
                {
                    throttle.charge(len);
                }
                let locate = |(offset, is_write)| self.disk.format.locate(offset, len, is_write);
                let extent = plain_transfer.and_then(locate);
                let request = Request { chain, operation, extent, has_failed: false };
                if plain_transfer.is_none() {
                    engines.pool.push(request);
                } else if engines.inline.execute(&request, &self.disk, count > 1) {
                    self.disk.mark_dirty(&request);
                    set_success(&request.chain);
                    queue.complete(&request.chain, request.chain.writable().len());
                    engines.spare_chains.push(request.chain);
                } else {
                    engines.transfer_later(request, poller);
                }
            }
            popped?;
            engines.advance(queue, 0)?;
            if count < room || room == 0 {
                return Ok(());
            }
        }
    }

    #[inline]
    fn has_work(&mut self) -> bool {
        self.engines.as_mut().is_some_and(|engines| {
            engines.pool.has_done()
                || engines.uring.as_mut().is_some_and(Uring::has_work)
                || engines.waits_for_room && !engines.is_full()
        })
    }

    fn deadline(&self) -> Option<Instant> {
        self.throttle.as_ref()?.resume_at
    }

    fn finish<R: Ring>(&mut self, [queue]: &mut [Queue<R>; 1]) {
        let Some(mut engines) = self.engines.take() else { return };
        while engines.uring.as_ref().is_some_and(|uring| !uring.is_idle())
            && engines.advance(queue, 1).is_ok()
        {}
        engines.pool.close();
        engines
            .pool
            .collect(|request| queue.complete(&request.chain, request.chain.writable().len()));
    }

    /// Flushes first: if the host crashes after the snapshot, the disk must still have every write
    /// that the guest has seen complete.
    fn save(&mut self) -> io::Result<Vec<u8>> {
        self.disk.flush()?;
        // The guest is moving, and not being saved, so nothing else can write to the image meanwhile.
        if !self.saves_fingerprint || self.disk.image.is_released() {
            return Ok(Vec::new());
        }
        Ok(encode(&self.disk.image.fingerprint(true)?))
    }

    fn load(&mut self, saved: &[u8]) -> io::Result<()> {
        let image = &self.disk.image;
        if !saved.is_empty()
            && image.compare(&decode_state(saved)?, image.stamp()?)? == Comparison::Changed
        {
            return Err(changed_since_snapshot("the disk", &image.path));
        }
        Ok(())
    }
}
