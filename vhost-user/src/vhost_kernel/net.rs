//! vhost-net, with one open `/dev/vhost-net` for each queue of a tap.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use ringlet_devices::net::{QUEUE_SIZE, Tap};
use ringlet_devices::{Activation, Active, Description, Fault, GuestDevice, QueueSetup};
use ringlet_state::device::DeviceState;
use ringlet_sys::warn_limited;
use ringlet_virtqueue::{Layout, Memory};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{VIRTIO_NET_F_MQ, VIRTIO_NET_F_MRG_RXBUF};

use super::vhost::{self, Vhost};

/// The data path of a [`Nic`](ringlet_devices::net::Nic).
pub struct Net(Arc<[(Vhost, Tap)]>);

impl Net {
    /// Opens a device with one queue pair for each of `taps`, which must not be empty.
    pub fn open(taps: Vec<Tap>) -> io::Result<Self> {
        taps.into_iter()
            .map(|tap| Ok((Vhost::open("vhost-net")?, tap)))
            .collect::<io::Result<_>>()
            .map(Self)
    }
}

impl GuestDevice for Net {
    fn describe(&self, ring: Layout) -> Description {
        let multiqueue = u64::from(self.0.len() > 1) << VIRTIO_NET_F_MQ;
        Description {
            id: VIRTIO_ID_NET,
            features: self.0[0].0.offer(ring, 1 << VIRTIO_NET_F_MRG_RXBUF)
                | Tap::OFFLOADS
                | multiqueue,
            queue_sizes: vec![QUEUE_SIZE; 2 * self.0.len()],
            config: Vec::new(),
            regions: Vec::new(),
        }
    }

    fn activate(&self, activation: Activation) -> Result<Box<dyn Active>, Fault> {
        let Activation { memory, features, .. } = activation.clone();
        let mut session = Session {
            pairs: self.0.clone(),
            rings: Vec::new(),
            features,
            in_use: 0,
            running: 0,
            is_suspended: activation.starts_suspended,
            memory,
        };
        for ((vhost, _), first) in self.0.iter().zip((0..activation.queues.len()).step_by(2)) {
            let rings = vhost::rings(&activation, first)?;
            vhost.prepare(&activation.memory, features, &rings)?;
            session.rings.push(rings);
        }
        session.use_queues(usize::MAX)?;
        Ok(Box::new(session))
    }
}

struct Session {
    pairs: Arc<[(Vhost, Tap)]>,
    /// The virtqueues of each pair that the driver has set up.
    rings: Vec<[QueueSetup; 2]>,
    features: u64,
    /// How many pairs the driver has enabled.
    in_use: usize,
    /// How many pairs are running: `in_use`, or 0 while suspended.
    running: usize,
    is_suspended: bool,
    memory: Memory,
}

impl Session {
    /// Starts the first `count` pairs, and stops the others. The kernel keeps their positions.
    fn run(&mut self, count: usize) -> io::Result<()> {
        while self.running > count {
            self.running -= 1;
            self.pairs[self.running].0.set_tap(None)?;
        }
        while self.running < count {
            let (vhost, tap) = &self.pairs[self.running];
            let rings = &self.rings[self.running];
            self.running += 1;
            vhost.set_tap(Some(tap.as_fd().as_raw_fd()))?;
            Vhost::kick(rings)?;
        }
        Ok(())
    }
}

impl Active for Session {
    fn use_queues(&mut self, count: usize) -> Result<(), Fault> {
        let count = self.rings.len().min(count / 2);
        let before = std::mem::replace(&mut self.in_use, count);
        // During a migration, the taps may be another process's.
        if self.is_suspended {
            return Ok(());
        }
        for (_, tap) in self.pairs.iter().take(count).skip(before) {
            tap.attach(self.features)?;
        }
        self.run(count)?;
        for (_, tap) in self.pairs.iter().take(before).skip(count) {
            tap.detach();
        }
        Ok(())
    }

    fn suspend(&mut self) -> io::Result<DeviceState> {
        self.is_suspended = true;
        self.run(0)?;
        let mut positions = Vec::new();
        for (vhost, _) in &self.pairs[..self.rings.len()] {
            positions.extend(vhost.positions(self.features)?);
        }
        Ok(DeviceState::new(positions, Vec::new()))
    }

    fn resume(&mut self) -> Result<(), Fault> {
        self.is_suspended = false;
        // After a migration, failed or not, the queues may be attached or detached.
        for (_, tap) in self.pairs.iter().take(self.in_use).skip(self.running) {
            tap.detach();
            tap.attach(self.features)?;
        }
        Ok(self.run(self.in_use)?)
    }

    fn follow_dirty_log(&mut self) -> Result<(), Fault> {
        for ((vhost, _), rings) in self.pairs.iter().zip(&self.rings) {
            vhost.follow_dirty_log(&self.memory, self.features, rings)?;
        }
        Ok(())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let stopped = self.use_queues(0);
        let released = self.pairs.iter().try_for_each(|(vhost, _)| vhost.release());
        if let Err(error) = stopped.and(released.map_err(Fault::Host)) {
            warn_limited!("can't stop vhost-net: {error}");
        }
    }
}
