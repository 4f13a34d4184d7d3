//! Serves a receive queue and a transmit queue.

use std::io;
use std::sync::Arc;

use parking_lot::{ArcMutexGuard, Mutex, RawMutex};
use ringlet_sys::warn_limited;
use ringlet_virtqueue::{Chain, Ring};
use rustix::event::epoll::EventFlags;
use virtio_bindings::virtio_net::VIRTIO_NET_F_MRG_RXBUF;

use super::inbox::Inbox;
use super::{Header, LINK_HEADER, Link, MAX_FRAME};
use crate::runtime::{Fault, Handler, Poller, Queue, Traffic};

/// Frames that are fetched into the cache together, and then completed together.
const BATCH: usize = 32;
/// Frames received in a round, so that a flood can't keep the guest from sending.
const RECEIVE_BUDGET: usize = 64;

pub(super) struct Pair {
    shared: Arc<Mutex<dyn Link>>,
    /// The link outlives a reset, but is this pair's alone while it is started.
    link: Option<ArcMutexGuard<RawMutex, dyn Link>>,
    traffic: Arc<Traffic>,
    features: u64,
    longest_plain_frame: usize,
    inbox: Inbox,
    batch: [Chain; BATCH],
    /// Whether the last round stopped for the link's sake, and not the driver's.
    waits_to_send: bool,
    waits_to_receive: bool,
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
            inbox: Inbox::new(features & 1 << VIRTIO_NET_F_MRG_RXBUF != 0),
            // DPDK leaves WRITE flags in the indirect tables of the frames that it sends.
            batch: std::array::from_fn(|_| Chain::all_readable()),
            waits_to_send: false,
            waits_to_receive: false,
        }
    }

    fn transmit(&mut self, queue: &mut Queue<impl Ring>) -> Result<(), Fault> {
        let link = self.link.as_mut().expect(STARTED);
        self.waits_to_send = !link.can_send();
        while !self.waits_to_send {
            let mut count = 0;
            while count < BATCH && queue.pop(&mut self.batch[count])? {
                self.batch[count].readable().skip(Header::SIZE).prefetch();
                count += 1;
            }
            let (mut frames, mut bytes) = (0, 0);
            for (index, chain) in self.batch[..count].iter().enumerate() {
                let frame = chain.readable();
                let sent = match frame.len().checked_sub(Header::SIZE) {
                    Some(1..=MAX_FRAME) => link.send(frame),
                    _ => Err(io::Error::other("it is empty or too long")),
                };
                match sent {
                    Ok(()) => (frames, bytes) = (frames + 1, bytes + frame.len() - Header::SIZE),
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                        self.batch[index..count].iter().rev().for_each(|it| queue.unpop(it));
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
            if !link.can_receive() && !self.inbox.has_partial() {
                break;
            }
            let Some(room) = self.inbox.room(queue)? else {
                self.waits_to_receive = false;
                break;
            };
            let (header, len) = match link.receive(room) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                received => received?,
            };
            let longest = if header.is_segmented() { MAX_FRAME } else { self.longest_plain_frame };
            match header.for_driver(self.features) {
                Some(header) if len <= longest => {
                    self.traffic.to_guest.add(1, len);
                    self.inbox.accept(queue, header, len);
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
            || self.waits_to_receive && (link.can_receive() || self.inbox.has_partial())
    }

    fn finish<R: Ring>(&mut self, [receive, _]: &mut [Queue<R>; 2]) {
        self.inbox.release(receive);
        self.link.take().into_iter().for_each(|mut link| link.stop());
    }
}
