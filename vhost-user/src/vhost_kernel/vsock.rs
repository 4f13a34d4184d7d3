//! vhost-vsock, which connects a guest to the host's `AF_VSOCK` sockets.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ringlet_devices::vsock::{FEATURES, QUEUE_SIZES};
use ringlet_devices::{Activation, Active, Description, Fault, GuestDevice, Handover, QueueSetup};
use ringlet_state::device::DeviceState;
use ringlet_sys::{event, warn_limited};
use ringlet_virtqueue::{Chain, Layout, PackedRing, Position, Ring, SplitRing};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;

use super::vhost::{self, Vhost};

/// The index of the event queue, which the kernel leaves to the VMM.
const EVENT_QUEUE: usize = 2;
const TRANSPORT_RESET: u32 = 0;
/// A device can't be without a CID, so one that is released takes a free one from these.
const SPARE_CIDS: Range<u32> = u32::MAX - 4096..u32::MAX;

/// A vsock device that the host's kernel serves.
pub struct Vsock {
    vhost: Arc<Vhost>,
    cid: u32,
    is_released: AtomicBool,
}

impl Vsock {
    /// Opens the device and claims `cid`, which no other VM on the host can then use.
    pub fn open(cid: u32) -> io::Result<Self> {
        let vhost = Vhost::open("vhost-vsock")?;
        vhost.set_guest_cid(cid).map_err(|error| match error.kind() {
            kind @ io::ErrorKind::AddrInUse => {
                io::Error::new(kind, format!("another VM has the CID {cid}; choose another"))
            }
            _ => error,
        })?;
        Ok(Self { vhost: vhost.into(), cid, is_released: false.into() })
    }
}

/// Sends a transport reset event, which tells a restored guest that its connections are gone.
/// Returns the event queue's position.
fn report_reset<R: Ring>(activation: &Activation, queue: &QueueSetup) -> Result<Position, Fault> {
    let mut ring = R::new(&activation.memory, &queue.ring, activation.features, queue.position)?;
    let mut chain = Chain::default();
    if ring.pop(&mut chain)? {
        let written = chain.writable().copy_from(&TRANSPORT_RESET.to_le_bytes());
        ring.complete(chain.ticket(), written as u32);
        if ring.publish() {
            event::signal(&queue.interrupt)?;
        }
    }
    Ok(ring.position())
}

impl Handover for Vsock {
    fn release(&self) -> io::Result<()> {
        if self.is_released.load(Relaxed) {
            return Ok(());
        }
        let mut attempts = SPARE_CIDS.map(|cid| self.vhost.set_guest_cid(cid));
        let is_in_use = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
        let result = attempts.find(|result| !result.as_ref().is_err_and(is_in_use));
        result.unwrap_or(Err(io::ErrorKind::AddrInUse.into()))?;
        self.is_released.store(true, Relaxed);
        Ok(())
    }

    fn acquire(&self) -> io::Result<()> {
        if self.is_released.load(Relaxed) {
            let claimed = self.vhost.set_guest_cid(self.cid);
            claimed.map_err(|error| io::Error::new(io::ErrorKind::ResourceBusy, error))?;
            self.is_released.store(false, Relaxed);
        }
        Ok(())
    }
}

impl GuestDevice for Vsock {
    fn describe(&self, ring: Layout) -> Description {
        Description {
            id: VIRTIO_ID_VSOCK,
            features: self.vhost.offer(ring, FEATURES),
            queue_sizes: QUEUE_SIZES.into(),
            config: u64::from(self.cid).to_le_bytes().into(),
            regions: Vec::new(),
        }
    }

    fn handover(&self) -> Option<&dyn Handover> {
        Some(self)
    }

    fn activate(&self, activation: Activation) -> Result<Box<dyn Active>, Fault> {
        let rings = vhost::rings(&activation, 0)?;
        let mut session =
            Session { vhost: self.vhost.clone(), rings, event_position: None, activation };
        let activation = &session.activation;
        self.vhost.prepare(&activation.memory, activation.features, &session.rings)?;
        if !activation.starts_suspended {
            session.resume()?;
        }
        Ok(Box::new(session))
    }
}

struct Session {
    vhost: Arc<Vhost>,
    rings: [QueueSetup; 2],
    event_position: Option<Position>,
    activation: Activation,
}

impl Active for Session {
    fn use_queues(&mut self, _count: usize) -> Result<(), Fault> {
        Ok(())
    }

    fn suspend(&mut self) -> io::Result<DeviceState> {
        self.vhost.set_running(false)?;
        let positions = self.vhost.positions(self.activation.features)?;
        Ok(DeviceState::new(positions.into_iter().chain([self.event_position]), Vec::new()))
    }

    fn resume(&mut self) -> Result<(), Fault> {
        let is_restored = self.activation.saved.take().is_some();
        let activation = &self.activation;
        if is_restored && let Some(Some(queue)) = activation.queues.get(EVENT_QUEUE) {
            self.event_position = Some(match Layout::negotiated(activation.features) {
                Layout::Packed => report_reset::<PackedRing>(activation, queue)?,
                Layout::Split => report_reset::<SplitRing>(activation, queue)?,
            });
        }
        self.vhost.set_running(true)?;
        Ok(Vhost::kick(&self.rings)?)
    }

    fn follow_dirty_log(&mut self) -> Result<(), Fault> {
        let Activation { memory, features, .. } = &self.activation;
        Ok(self.vhost.follow_dirty_log(memory, *features, &self.rings)?)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Err(error) = self.vhost.set_running(false).and(self.vhost.release()) {
            warn_limited!("can't stop vhost-vsock: {error}");
        }
    }
}
