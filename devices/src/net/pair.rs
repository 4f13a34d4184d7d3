//! Serves one queue pair: a receive and a transmit virtqueue.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{ArcMutexGuard, Mutex, RawMutex};
use ringlet_sys::warn_limited;
use ringlet_virtqueue::{Chain, Ring};
use rustix::event::epoll::EventFlags;
use virtio_bindings::virtio_net::VIRTIO_NET_F_MRG_RXBUF;

use super::link::SEND_BATCH;
use super::receive_buffers::ReceiveBuffers;
use super::{Header, LINK_HEADER, Link, MAX_FRAME};
use crate::rate_limit::Throttle;
use crate::runtime::{Fault, Handler, Poller, Queue, Traffic};

/// The most frames to receive in one round, so that a flood can't stop the guest from transmitting.
const RECEIVE_BUDGET: usize = 64;

/// After this many frames from the guest with none in reply, it is taken to be streaming.
const STREAM_FRAMES: usize = 8;
/// A round with this many frames is worth a kick, and a guest that fast would fill its ring in a nap.
const BUSY_ROUND_FRAMES: usize = 64;

pub(super) struct Pair {
    shared: Arc<Mutex<dyn Link>>,
    /// The lock on `shared`, held while the worker runs. The link is shared because it survives a
    /// reset.
    link: Option<ArcMutexGuard<RawMutex, dyn Link>>,
    traffic: Arc<Traffic>,
    receive_throttle: Option<Throttle>,
    transmit_throttle: Option<Throttle>,
    features: u64,
    longest_plain_frame: usize,
    receive_buffers: ReceiveBuffers,
    batch: [Chain; SEND_BATCH],
    /// Whether the last round stopped in each direction to wait for the link, and not for the
    /// driver.
    waits_to_send: bool,
    waits_to_receive: bool,
    /// The frames that the guest has sent since it last got one, in rounds of a few frames each.
    unanswered_frames: usize,
}

const STARTED: &str = "the handler is started";

#[inline]
fn payload_len(frame: &Chain) -> usize {
    frame.readable().len().saturating_sub(Header::SIZE)
}

/// Sends frames until the link would block, and returns how many it took. Calls `dropped` with the
/// index of each that was taken but not sent.
#[inline]
fn send(link: &mut dyn Link, frames: &[Chain], dropped: &mut dyn FnMut(usize, io::Error)) -> usize {
    let is_valid = |frame: &Chain| (1..=MAX_FRAME).contains(&payload_len(frame));
    if frames.iter().all(is_valid) && link.send_all(frames, dropped) {
        return frames.len();
    }
    for (index, frame) in frames.iter().enumerate() {
        let result = if is_valid(frame) {
            link.send(frame.readable())
        } else {
            Err(io::Error::other("it is empty or too long"))
        };
        match result {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return index,
            Err(error) => dropped(index, error),
        }
    }
    frames.len()
}

impl Pair {
    pub(super) fn new(
        shared: Arc<Mutex<dyn Link>>,
        traffic: Arc<Traffic>,
        [receive_throttle, transmit_throttle]: [Option<Throttle>; 2],
        features: u64,
        mtu: Option<u16>,
    ) -> Self {
        Self {
            shared,
            link: None,
            traffic,
            receive_throttle,
            transmit_throttle,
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
        let mut sent = 0;
        let batch_len = if self.transmit_throttle.is_some() { 1 } else { SEND_BATCH };
        while !self.transmit_throttle.as_mut().is_some_and(Throttle::must_wait)
            && !self.waits_to_send
        {
            let mut count = 0;
            while count < batch_len && queue.pop(&mut self.batch[count])? {
                self.batch[count].readable().skip(Header::SIZE).prefetch();
                count += 1;
            }
            if count == 0 {
                break;
            }
            let batch = &self.batch[..count];
            let mut lost_frames = 0;
            let mut lost_bytes = 0;
            let taken = send(&mut **link, batch, &mut |index, error| {
                lost_frames += 1;
                lost_bytes += payload_len(&batch[index]);
                queue.count_error();
                warn_limited!("dropped a frame from the guest: {error}");
            });
            for unsent in batch[taken..].iter().rev() {
                queue.unpop(unsent);
            }
            let mut bytes = 0;
            for chain in &batch[..taken] {
                bytes += payload_len(chain);
                queue.complete(chain, 0);
            }
            if let (Some(throttle), 1) = (&mut self.transmit_throttle, taken) {
                throttle.charge(bytes);
            }
            self.traffic.from_guest.add(taken - lost_frames, bytes - lost_bytes);
            queue.publish()?;
            self.waits_to_send = taken < count;
            sent += taken;
            if count < batch_len {
                break;
            }
        }
        self.unanswered_frames = match sent {
            1..BUSY_ROUND_FRAMES if !self.waits_to_send => {
                self.unanswered_frames.saturating_add(sent)
            }
            _ => 0,
        };
        Ok(())
    }

    fn receive(&mut self, queue: &mut Queue<impl Ring>) -> Result<(), Fault> {
        let link = self.link.as_mut().expect(STARTED);
        self.waits_to_receive = true;
        for _ in 0..RECEIVE_BUDGET {
            if self.receive_throttle.as_mut().is_some_and(Throttle::must_wait) {
                self.waits_to_receive = false;
                break;
            }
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
                    if let Some(throttle) = &mut self.receive_throttle {
                        throttle.charge(len);
                    }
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

    fn deadline(&self) -> Option<Instant> {
        let throttles = self.receive_throttle.iter().chain(&self.transmit_throttle);
        throttles.filter_map(|throttle| throttle.resume_at).min()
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
