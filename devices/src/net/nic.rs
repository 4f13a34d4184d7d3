//! A network device's configuration space and control queue.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use ringlet_state::device::DeviceState;
use ringlet_virtqueue::{Chain, Layout, Readable, Ring};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::*;

use crate::roles;
use crate::runtime::{
    Activation, Active, Counts, Description, Device, Fault, GuestDevice, Handler, Handover,
    LiveConfig, Notify, Poller, Queue, Worker,
};

const CONTROL_QUEUE_SIZE: u16 = 64;
const MULTIQUEUE: u64 = 1 << VIRTIO_NET_F_MQ;
const CONTROL: u64 = 1 << VIRTIO_NET_F_CTRL_VQ;
const ANNOUNCE: u64 = 1 << VIRTIO_NET_F_GUEST_ANNOUNCE | 1 << VIRTIO_NET_F_STATUS;

/// A complete network device, around the data path of a [`Net`](super::Net), a daemon or vhost-net.
pub struct Nic {
    /// Moves the frames.
    pub data_path: Box<dyn GuestDevice>,
    /// The MAC address.
    pub mac: [u8; 6],
    /// The MTU to advertise to the guest.
    pub mtu: Option<u16>,
    /// Features that the guest isn't offered.
    pub withheld: u64,
    /// The size of each receive and transmit virtqueue.
    pub queue_size: u16,
    /// Present if the guest is offered `VIRTIO_NET_F_GUEST_ANNOUNCE`, which takes a control queue.
    pub announcement: Option<Arc<Announcement>>,
}

/// A request that the guest announce itself to its network.
#[derive(Default)]
pub struct Announcement {
    is_pending: AtomicBool,
    notify: Mutex<Option<Notify>>,
}

impl Nic {
    fn config(&self, pairs: u16) -> Vec<u8> {
        let status = match &self.announcement {
            Some(announcement) if announcement.is_pending.load(Relaxed) => {
                VIRTIO_NET_S_LINK_UP | VIRTIO_NET_S_ANNOUNCE
            }
            Some(_) => VIRTIO_NET_S_LINK_UP,
            None => 0,
        };
        let fields = [status as u16, pairs, self.mtu.unwrap_or(0)];
        [&self.mac, fields.map(u16::to_le_bytes).as_flattened()].concat()
    }
}

impl LiveConfig for Nic {
    fn read(&self) -> Vec<u8> {
        self.describe(Layout::Split).config
    }

    fn reset(&self, notify: Notify) {
        if let Some(announcement) = &self.announcement {
            announcement.is_pending.store(false, Relaxed);
            *announcement.notify.lock() = Some(notify);
        }
    }

    fn may_change_at_restore(&self) -> bool {
        false
    }
}

impl GuestDevice for Nic {
    fn describe(&self, ring: Layout) -> Description {
        let Description { id, features, mut queue_sizes, .. } = self.data_path.describe(ring);
        queue_sizes.fill(self.queue_size);
        let pairs = (queue_sizes.len() / 2) as u16;
        let mut features = features & !(MULTIQUEUE | self.withheld) | 1 << VIRTIO_NET_F_MAC;
        features |= u64::from(self.mtu.is_some()) << VIRTIO_NET_F_MTU;
        if pairs > 1 {
            features |= MULTIQUEUE | CONTROL;
        }
        if self.announcement.is_some() {
            features |= ANNOUNCE | CONTROL;
        }
        if features & CONTROL != 0 {
            queue_sizes.push(CONTROL_QUEUE_SIZE);
        }
        Description { id, features, queue_sizes, config: self.config(pairs), regions: Vec::new() }
    }

    fn live_config(&self) -> Option<&dyn LiveConfig> {
        self.announcement.is_some().then_some(self)
    }

    fn handover(&self) -> Option<&dyn Handover> {
        self.data_path.handover()
    }

    fn announce(&self) {
        if let Some(announcement) = &self.announcement
            && let Some(notify) = &*announcement.notify.lock()
        {
            announcement.is_pending.store(true, Relaxed);
            notify();
        }
    }

    fn counts(&self) -> Counts {
        self.data_path.counts()
    }

    fn activate(&self, mut activation: Activation) -> Result<Box<dyn Active>, Fault> {
        let offered = self.data_path.describe(Layout::Packed);
        let accepted = activation.features;
        let pairs = if accepted & MULTIQUEUE != 0 { offered.queue_sizes.len() / 2 } else { 1 };
        let control = Activation {
            queues: activation.queues.drain(2 * pairs..).take(1).collect(),
            poll: Default::default(),
            saved: None,
            ..activation.clone()
        };
        activation.features &= offered.features;
        let in_use = activation.saved.as_ref().and_then(|saved| saved.queues_in_use).unwrap_or(2);
        let mut active = self.data_path.activate(activation)?;
        active.use_queues(in_use)?;
        if accepted & CONTROL == 0 {
            return Ok(active);
        }
        let data_path = Arc::new(Mutex::new(DataPath { active, in_use }));
        let control_queue =
            ControlQueue { data_path, pairs, announcement: self.announcement.clone() };
        Ok(Box::new(ActiveNic { control: control_queue.activate(control)?, control_queue }))
    }
}

struct DataPath {
    active: Box<dyn Active>,
    in_use: usize,
}

impl DataPath {
    fn use_queues(&mut self, count: usize) -> Result<(), Fault> {
        self.in_use = count;
        self.active.use_queues(count)
    }
}

struct ActiveNic {
    control: Box<dyn Active>,
    control_queue: ControlQueue,
}

impl Active for ActiveNic {
    fn use_queues(&mut self, count: usize) -> Result<(), Fault> {
        self.control_queue.data_path.lock().use_queues(count)
    }

    fn suspend(&mut self) -> io::Result<DeviceState> {
        // Suspend the control queue first, since its last round may still change how many
        // virtqueues are in use.
        let control = self.control.suspend()?;
        // A restore expects the configuration space of a new device.
        self.control_queue.end_announcement();
        let data_path = &mut *self.control_queue.data_path.lock();
        let mut state = data_path.active.suspend()?;
        state.positions.extend(control.positions);
        Ok(DeviceState { queues_in_use: Some(data_path.in_use), ..state })
    }

    fn resume(&mut self) -> Result<(), Fault> {
        self.control_queue.data_path.lock().active.resume()?;
        self.control.resume()
    }

    fn follow_dirty_log(&mut self) -> Result<(), Fault> {
        self.control.follow_dirty_log()?;
        self.control_queue.data_path.lock().active.follow_dirty_log()
    }
}

/// The control queue, run as a device of its own so that it gets a worker.
#[derive(Clone)]
struct ControlQueue {
    data_path: Arc<Mutex<DataPath>>,
    pairs: usize,
    announcement: Option<Arc<Announcement>>,
}

impl ControlQueue {
    fn end_announcement(&self) {
        if let Some(announcement) = &self.announcement {
            announcement.is_pending.store(false, Relaxed);
        }
    }

    fn execute(&self, mut command: Readable) -> Result<u32, Fault> {
        let kind = command.take::<[u8; 2]>().map(|bytes| bytes.map(u32::from));
        match (kind, command.take::<u16>().map(usize::from)) {
            (Some([VIRTIO_NET_CTRL_MQ, VIRTIO_NET_CTRL_MQ_VQ_PAIRS_SET]), Some(pairs))
                if (1..=self.pairs).contains(&pairs) =>
            {
                self.data_path.lock().use_queues(2 * pairs).map(|()| VIRTIO_NET_OK)
            }
            (Some([VIRTIO_NET_CTRL_ANNOUNCE, VIRTIO_NET_CTRL_ANNOUNCE_ACK]), _) => {
                self.end_announcement();
                Ok(VIRTIO_NET_OK)
            }
            _ => Ok(VIRTIO_NET_ERR),
        }
    }
}

impl Device for ControlQueue {
    fn id(&self) -> u32 {
        VIRTIO_ID_NET
    }

    fn features(&self) -> u64 {
        CONTROL
    }

    fn queue_sizes(&self) -> Vec<u16> {
        vec![CONTROL_QUEUE_SIZE]
    }

    fn workers(&self, _: &Activation) -> Vec<Worker> {
        vec![Worker::new("virtio-net-ctl", [0], self.clone()).in_role(roles::NETWORK)]
    }
}

impl Handler<1> for ControlQueue {
    fn process<R: Ring>(&mut self, [queue]: &mut [Queue<R>; 1], _: &Poller) -> Result<(), Fault> {
        let mut chain = Chain::default();
        while queue.pop(&mut chain)? {
            let reply = [self.execute(chain.readable())? as u8];
            queue.complete(&chain, chain.writable().copy_from(&reply));
        }
        Ok(())
    }
}
