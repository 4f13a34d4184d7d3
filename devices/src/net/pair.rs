//! Serves one queue pair: a receive and a transmit virtqueue.

use std::io;
use std::sync::Arc;

use parking_lot::{ArcMutexGuard, Mutex, RawMutex};
use ringlet_sys::warn_limited;
use ringlet_virtqueue::{Chain, Ring};
use rustix::event::epoll::EventFlags;
use virtio_bindings::virtio_net::VIRTIO_NET_F_MRG_RXBUF;

use super::receive_buffers::ReceiveBuffers;
use super::{Header, LINK_HEADER, Link, MAX_FRAME};
use crate::runtime::{Fault, Handler, Poller, Queue, Traffic};

/// How many transmitted frames are prefetched together, and then published together.
const BATCH: usize = 32;
/// The most frames to receive in one round, so that a flood can't stop the guest from transmitting.
const RECEIVE_BUDGET: usize = 64;

/// After this many frames from the guest with none in reply, it is taken to be streaming.
const STREAM_FRAMES: usize = 8;

pub(super) struct Pair {
    shared: Arc<Mutex<dyn Link>>,
    /// The lock on `shared`, held while the worker runs. The link is shared because it survives a
    /// reset.
    link: Option<ArcMutexGuard<RawMutex, dyn Link>>,
    traffic: Arc<Traffic>,
    features: u64,
    longest_plain_frame: usize,
    receive_buffers: ReceiveBuffers,
    batch: [Chain; BATCH],
    /// Whether the last round stopped in each direction to wait for the link, and not for the
    /// driver.
    waits_to_send: bool,
    waits_to_receive: bool,
    /// The frames that the guest has sent since it last got one, or since a round had none.
    unanswered_frames: usize,
}

const STARTED: &str = "the handler is started";

impl Pair {
    pub(super) fn new(
        shared: Arc<Mutex<dyn Link>>,
        traffic: Arc<Traffic>,
        features: u64,
        mtu: Option<u16>,
    ) -> Self {
        Self {
            shared,
            link: None,
            traffic,
            features,
            longest_plain_frame: mtu.map_or(MAX_FRAME, |mtu| LINK_HEADER + usize::from(mtu)),
            receive_buffers: ReceiveBuffers::new(features & 1 << VIRTIO_NET_F_MRG_RXBUF != 0),
            // DPDK leaves stale WRITE flags in the indirect tables of the frames that it transmits.
            batch: std::array::from_fn(|_| Chain::all_readable()),
            waits_to_send: false,
            waits_to_receive: false,
            unanswered_frames: 0,
        }
    }

    fn transmit(&mut self, queue: &mut Queue<impl Ring>) -> Result<(), Fault> {
        let link = self.link.as_mut().expect(STARTED);
        self.waits_to_send = !link.can_send();
        let mut unanswered = std::mem::take(&mut self.unanswered_frames);
        while !self.waits_to_send {
            let mut count = 0;
            while count < BATCH && queue.pop(&mut self.batch[count])? {
                self.batch[count].readable().skip(Header::SIZE).prefetch();
                count += 1;
            }
            let mut frames = 0;
            let mut bytes = 0;
            for (index, chain) in self.batch[..count].iter().enumerate() {
                let frame = chain.readable();
                let sent = match frame.len().checked_sub(Header::SIZE) {
                    Some(1..=MAX_FRAME) => link.send(frame),
                    _ => Err(io::Error::other("it is empty or too long")),
                };
                match sent {
                    Ok(()) => {
                        frames += 1;
                        bytes += frame.len() - Header::SIZE;
                    }
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                        for unsent in self.batch[index..count].iter().rev() {
                            queue.unpop(unsent);
                        }
                        self.waits_to_send = true;
                        break;
                    }
                    Err(error) => {
                        queue.count_error();
                        warn_limited!("dropped a frame from the guest: {error}");
                    }
                }
                queue.complete(chain, 0);
            }
            if frames > 0 {
                unanswered = unanswered.saturating_add(frames);
                self.unanswered_frames = unanswered;
            }
            self.traffic.from_guest.add(frames, bytes);
            queue.publish()?;
            if count < BATCH {
                break;
            }
        }
        Ok(())
    }

    fn receive(&mut self, queue: &mut Queue<impl Ring>) -> Result<(), Fault> {
        let link = self.link.as_mut().expect(STARTED);
        self.waits_to_receive = true;
        for _ in 0..RECEIVE_BUDGET {
            if !link.can_receive() && !self.receive_buffers.has_pending() {
                break;
            }
            let Some(space) = self.receive_buffers.next_space(queue)? else {
                self.waits_to_receive = false;
                break;
            };
            let (header, len) = match link.receive(space) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                received => received?,
            };
            let longest = if header.is_segmented() { MAX_FRAME } else { self.longest_plain_frame };
            match header.for_driver(self.features) {
                Some(header) if len <= longest => {
                    self.unanswered_frames = 0;
                    self.traffic.to_guest.add(1, len);
                    self.receive_buffers.accept(queue, header, len);
                    continue;
                }
                Some(_) => warn_limited!("dropped a frame of {len} bytes, which is over the MTU"),
                None => warn_limited!("dropped a frame with an offload that the guest declined"),
            }
            queue.count_error();
        }
        Ok(())
    }
}

impl Handler<2> for Pair {
    fn start(&mut self, poller: &Poller) -> io::Result<()> {
        self.link.insert(self.shared.lock_arc()).start(poller, self.features)
    }

    fn on_event(&mut self, _token: u32, events: EventFlags) {
        self.link.as_mut().expect(STARTED).on_event(events);
    }

    fn process<R: Ring>(
        &mut self,
        [receive, transmit]: &mut [Queue<R>; 2],
        _: &Poller,
    ) -> Result<(), Fault> {
        self.transmit(transmit)?;
        self.receive(receive)?;
        self.link.as_mut().expect(STARTED).flush();
        Ok(())
    }

    #[inline]
    fn has_work(&mut self) -> bool {
        let link = self.link.as_ref().expect(STARTED);
        self.waits_to_send && link.can_send()
            || self.waits_to_receive && (link.can_receive() || self.receive_buffers.has_pending())
    }

    fn expects_stream(&self) -> bool {
        self.unanswered_frames >= STREAM_FRAMES
    }

    fn finish<R: Ring>(&mut self, [receive, _]: &mut [Queue<R>; 2]) {
        self.receive_buffers.release(receive);
        if let Some(mut link) = self.link.take() {
            link.stop();
        }
    }
}
