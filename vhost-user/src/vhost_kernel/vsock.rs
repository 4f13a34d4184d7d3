//! vhost-vsock, which connects a guest to the host's `AF_VSOCK` sockets.

use std::io;
use std::sync::Arc;

use ringlet_devices::vsock::{FEATURES, QUEUE_SIZES};
use ringlet_devices::{Activation, Active, Description, Fault, GuestDevice, QueueSetup};
use ringlet_state::device::DeviceState;
use ringlet_sys::{event, warn_limited};
use ringlet_virtqueue::{Chain, Layout, PackedRing, Position, Ring, SplitRing};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;

use super::vhost::{self, Vhost};

/// The index of the event queue, which the kernel leaves to the VMM.
const EVENT_QUEUE: usize = 2;
const TRANSPORT_RESET: u32 = 0;

/// A vsock device that the host's kernel serves.
pub struct Vsock {
    vhost: Arc<Vhost>,
    cid: u32,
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
        Ok(Self { vhost: vhost.into(), cid })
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

    fn activate(&self, activation: Activation) -> Result<Box<dyn Active>, Fault> {
        let rings = vhost::rings(&activation, 0)?;
        let mut session =
            Session { vhost: self.vhost.clone(), rings, event_position: None, activation };
        let activation = &session.activation;
        self.vhost.prepare(&activation.memory, activation.features, &session.rings)?;
        if let (Some(_), Some(Some(queue))) =
            (&activation.saved, activation.queues.get(EVENT_QUEUE))
        {
            session.event_position = Some(match Layout::negotiated(activation.features) {
                Layout::Packed => report_reset::<PackedRing>(activation, queue)?,
                Layout::Split => report_reset::<SplitRing>(activation, queue)?,
            });
        }
        session.resume()?;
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
        self.vhost.set_running(true)?;
        Ok(Vhost::kick(&self.rings)?)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Err(error) = self.vhost.set_running(false).and(self.vhost.release()) {
            warn_limited!("can't stop vhost-vsock: {error}");
        }
    }
}
