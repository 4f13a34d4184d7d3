//! What a transport sees of a device, be it in this process or in another.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::Duration;

use ringlet_state::device::DeviceState;
use ringlet_state::image::Fingerprint;
use ringlet_sys::event::EventFd;
use ringlet_virtqueue::{Journal, Layout, Memory, Position, RingConfig};

use crate::image::Image;
use crate::regions::{Mapper, Region};
use crate::runtime::{Counts, Device, Fault, QueueCounts, Running};

/// How long workers poll by default. On a single processor that would only hold up the driver.
pub static DEFAULT_POLL: LazyLock<Duration> = LazyLock::new(|| {
    let alone = thread::available_parallelism().map_or(true, |count| count.get() == 1);
    Duration::from_micros(if alone { 0 } else { 50 })
});

/// A device as a driver finds it.
#[derive(Clone, PartialEq)]
pub struct Description {
    /// The virtio device id.
    pub id: u32,
    /// The offered features, those of the ring included.
    pub features: u64,
    /// The largest size of each queue.
    pub queue_sizes: Vec<u16>,
    /// The configuration space.
    pub config: Vec<u8>,
    /// The shared memory regions.
    pub regions: Vec<Region>,
}

/// A queue that the driver set up.
#[derive(Clone)]
pub struct QueueSetup {
    /// Where the ring is.
    pub ring: RingConfig,
    /// The eventfd that the driver's kicks signal.
    pub kick: Arc<EventFd>,
    /// The eventfd that interrupts the driver.
    pub interrupt: Arc<EventFd>,
    /// Where to go on, unless the ring is new.
    pub position: Option<Position>,
    /// Where to record the requests in flight.
    pub journal: Option<Journal>,
    /// Where its traffic is counted.
    pub counts: Arc<QueueCounts>,
}

impl QueueSetup {
    /// A new ring, without a journal.
    pub fn new(ring: RingConfig, kick: Arc<EventFd>, interrupt: Arc<EventFd>) -> Self {
        Self { ring, kick, interrupt, position: None, journal: None, counts: Arc::default() }
    }
}

/// All that a transport gives a device once the driver is ready.
#[derive(Clone)]
pub struct Activation {
    /// The guest's memory.
    pub memory: Memory,
    /// The negotiated features.
    pub features: u64,
    /// Each queue by index, unless the driver left it unused.
    pub queues: Vec<Option<QueueSetup>>,
    /// Fills the device's regions, if the guest has them.
    pub mapper: Option<Arc<dyn Mapper>>,
    /// The longest that a worker polls before it sleeps.
    pub poll: Duration,
    /// Tells the transport why the device needs a reset. Called on any thread.
    pub on_fault: Arc<dyn Fn(&Fault) + Send + Sync>,
    /// What a predecessor has left, if the driver is not new. See [`after`](Self::after).
    pub saved: Option<DeviceState>,
}

impl Activation {
    /// The activation that goes on where a suspended device stopped.
    pub fn after(mut self, saved: DeviceState) -> Self {
        for (index, setup) in self.queues.iter_mut().enumerate() {
            if let Some(setup) = setup {
                setup.position = saved.positions.get(index).copied().flatten().map(Position::from);
            }
        }
        Self { saved: Some(saved), ..self }
    }

    pub(crate) fn queue(&self, index: usize) -> Option<&QueueSetup> {
        self.queues.get(index)?.as_ref()
    }
}

/// Tells a driver of a change. Called on any thread.
pub type Notify = Arc<dyn Fn() + Send + Sync>;

/// A configuration space that the device or the driver can change.
pub trait LiveConfig {
    /// All of it, as it is now.
    fn read(&self) -> Vec<u8>;

    /// A write by the driver, at any offset.
    fn write(&self, offset: usize, data: &[u8]);

    /// Forgets what the driver wrote, and has the device's own changes go to `notify` from now on.
    fn reset(&self, notify: Notify);
}

/// Anything that a transport can give a guest. Every [`Device`] is one.
pub trait GuestDevice: Send + Sync {
    /// The device, offering the layout `ring` if it can.
    fn describe(&self, ring: Layout) -> Description;

    /// What stands in for the description's configuration space, if that can change.
    fn live_config(&self) -> Option<&dyn LiveConfig> {
        None
    }

    /// The image behind a disk that this process serves.
    fn image(&self) -> Option<&Image> {
        None
    }

    /// Has a disk that a daemon serves refuse a restore, unless its image has this fingerprint.
    fn expect_image(&self, _fingerprint: &Fingerprint) {}

    /// What the device has counted.
    fn counts(&self) -> Counts {
        Counts::new()
    }

    /// Starts the device. Dropping the result resets it.
    fn activate(&self, activation: Activation) -> Result<Box<dyn Active>, Fault>;
}

/// A started [`GuestDevice`].
pub trait Active: Send {
    /// Serves only the first `count` queues from now on.
    fn use_queues(&mut self, count: usize) -> Result<(), Fault>;

    /// Stops with no request in flight, and leaves the guest's memory alone from then on. Even
    /// after an error, [`resume`](Self::resume) must follow.
    fn suspend(&mut self) -> io::Result<DeviceState>;

    /// Goes on as if nothing had happened.
    fn resume(&mut self) -> Result<(), Fault>;
}

impl<D: Device> GuestDevice for D {
    fn describe(&self, ring: Layout) -> Description {
        Description {
            id: self.id(),
            features: self.features() | ring.offered_features(),
            queue_sizes: self.queue_sizes(),
            config: self.config(),
            regions: self.regions(),
        }
    }

    fn live_config(&self) -> Option<&dyn LiveConfig> {
        Device::live_config(self)
    }

    fn image(&self) -> Option<&Image> {
        Device::image(self)
    }

    fn counts(&self) -> Counts {
        Device::counts(self)
    }

    fn activate(&self, activation: Activation) -> Result<Box<dyn Active>, Fault> {
        let queues = activation.queues.len();
        let running = Running::start(self, activation)?;
        Ok(Box::new(Local { running, queues, unused: BTreeMap::new() }))
    }
}

struct Local {
    running: Running,
    queues: usize,
    unused: BTreeMap<usize, QueueSetup>,
}

impl Active for Local {
    fn use_queues(&mut self, count: usize) -> Result<(), Fault> {
        for index in count..self.queues {
            self.unused.extend(self.running.remove_queue(index).map(|setup| (index, setup)));
        }
        (self.unused.extract_if(..count, |_, _| true))
            .try_for_each(|(index, setup)| self.running.add_queue(index, setup))
    }

    fn suspend(&mut self) -> io::Result<DeviceState> {
        self.running.suspend();
        let unused = |index| self.unused.get(&index)?.position;
        let positions = (0..self.queues).map(|it| self.running.position(it).or(unused(it)));
        Ok(DeviceState::new(positions, self.running.save()?))
    }

    fn resume(&mut self) -> Result<(), Fault> {
        self.running.resume().inspect_err(|fault| self.running.report(fault))
    }
}
