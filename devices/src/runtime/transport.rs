//! The interface between a transport and a device, whether the device is in this process, in a
//! daemon or in the host's kernel.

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
use crate::runtime::{Counts, Device, Fault, Handover, QueueCounts, Running};

/// How long workers poll by default. With a single CPU, polling would only delay the driver.
pub static DEFAULT_POLL: LazyLock<Duration> = LazyLock::new(|| {
    let has_one_cpu = thread::available_parallelism().map_or(true, |count| count.get() == 1);
    Duration::from_micros(if has_one_cpu { 0 } else { 50 })
});

/// What a device offers to a driver.
#[derive(Clone, PartialEq)]
pub struct Description {
    /// The virtio device ID.
    pub id: u32,
    /// The offered features, including the virtqueue's.
    pub features: u64,
    /// The maximum size of each virtqueue.
    pub queue_sizes: Vec<u16>,
    /// The configuration space.
    pub config: Vec<u8>,
    /// The shared memory regions.
    pub regions: Vec<Region>,
}

/// A virtqueue that the driver has set up.
#[derive(Clone)]
pub struct QueueSetup {
    /// The ring's size and addresses.
    pub ring: RingConfig,
    /// The eventfd that the driver's kicks signal.
    pub kick: Arc<EventFd>,
    /// The eventfd that interrupts the driver.
    pub interrupt: Arc<EventFd>,
    /// The position to resume from, or `None` for a new ring.
    pub position: Option<Position>,
    /// Where to record the requests in flight.
    pub journal: Option<Journal>,
    /// The virtqueue's counters.
    pub counts: Arc<QueueCounts>,
}

impl QueueSetup {
    /// The setup of a new ring, without a journal.
    pub fn new(ring: RingConfig, kick: Arc<EventFd>, interrupt: Arc<EventFd>) -> Self {
        Self { ring, kick, interrupt, position: None, journal: None, counts: Arc::default() }
    }
}

/// What a transport gives a device when the driver sets DRIVER_OK.
#[derive(Clone)]
pub struct Activation {
    /// The guest's memory.
    pub memory: Memory,
    /// The negotiated features.
    pub features: u64,
    /// The virtqueues by index, with `None` for those that the driver left unused.
    pub queues: Vec<Option<QueueSetup>>,
    /// Maps files into the device's shared memory regions, if the guest has them.
    pub mapper: Option<Arc<dyn Mapper>>,
    /// The longest that a worker polls before it sleeps.
    pub poll: Duration,
    /// Tells the transport why the device needs a reset. Called on any thread.
    pub on_fault: Arc<dyn Fn(&Fault) + Send + Sync>,
    /// The state to restore, if the device was saved while active. Set it with
    /// [`after`](Self::after).
    pub saved: Option<DeviceState>,
    /// Whether the device only loads that state, and waits for [`Active::resume`].
    pub starts_suspended: bool,
}

impl Activation {
    /// Makes this activation continue from the state of a suspended device.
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

/// Sends the driver a configuration change interrupt. Called on any thread.
pub type Notify = Arc<dyn Fn() + Send + Sync>;

/// A configuration space that the device or the driver can change.
pub trait LiveConfig {
    /// The whole configuration space.
    fn read(&self) -> Vec<u8>;

    /// Handles a write by the driver, whose offset and length are unchecked.
    fn write(&self, _offset: usize, _data: &[u8]) {}

    /// Clears what the driver wrote. From now on, the device calls `notify` when it changes a
    /// field.
    fn reset(&self, notify: Notify);

    /// Whether a restore may change the fields, and then tells the driver. Otherwise it refuses a change.
    fn may_change_at_restore(&self) -> bool {
        true
    }
}

/// Any device that a transport can attach to a guest: a local [`Device`], a vhost-user daemon or
/// the kernel's vhost.
pub trait GuestDevice: Send + Sync {
    /// Describes the device, which offers the layout `ring` if it supports it.
    fn describe(&self, ring: Layout) -> Description;

    /// The configuration space, if it can change. It then replaces [`Description::config`].
    fn live_config(&self) -> Option<&dyn LiveConfig> {
        None
    }

    /// The image, if this is a disk that this process serves.
    fn image(&self) -> Option<&Image> {
        None
    }

    /// Makes a vhost-user disk refuse the next restore unless its image has this fingerprint.
    fn expect_image(&self, _fingerprint: &Fingerprint) {}

    /// The device's counters.
    fn counts(&self) -> Counts {
        Counts::new()
    }

    /// See [`Device::handover`].
    fn handover(&self) -> Option<&dyn Handover> {
        None
    }

    /// Asks the guest to tell its network where it is now, if this is a network card.
    fn announce(&self) {}

    /// Starts the device. Dropping the result resets the device.
    fn activate(&self, activation: Activation) -> Result<Box<dyn Active>, Fault>;
}

/// A started [`GuestDevice`].
pub trait Active: Send {
    /// Serves only the first `count` virtqueues from now on.
    fn use_queues(&mut self, count: usize) -> Result<(), Fault>;

    /// Stops with no request in flight, and no longer accesses guest memory. Call
    /// [`resume`](Self::resume) afterwards, even if this fails.
    fn suspend(&mut self) -> io::Result<DeviceState>;

    /// Continues after [`suspend`](Self::suspend).
    fn resume(&mut self) -> Result<(), Fault>;

    /// From its return on, the running device marks its writes in the [log](Memory::dirty_log) that its
    /// memory has now, if any.
    fn follow_dirty_log(&mut self) -> Result<(), Fault>;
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

    fn handover(&self) -> Option<&dyn Handover> {
        Device::handover(self)
    }

    fn activate(&self, activation: Activation) -> Result<Box<dyn Active>, Fault> {
        let queues = activation.queues.len();
        let running = Running::start(self, activation)?;
        Ok(Box::new(Local { running, queues, unused: BTreeMap::new() }))
    }
}

/// An active [`Device`] of this process.
struct Local {
    running: Running,
    queues: usize,
    unused: BTreeMap<usize, QueueSetup>,
}

impl Active for Local {
    fn use_queues(&mut self, count: usize) -> Result<(), Fault> {
        for index in count..self.queues {
            if let Some(setup) = self.running.remove_queue(index) {
                self.unused.insert(index, setup);
            }
        }
        for (index, setup) in self.unused.extract_if(..count, |_, _| true) {
            self.running.add_queue(index, setup)?;
        }
        Ok(())
    }

    fn suspend(&mut self) -> io::Result<DeviceState> {
        self.running.suspend();
        let unused = |index| self.unused.get(&index)?.position;
        let positions =
            (0..self.queues).map(|index| self.running.position(index).or(unused(index)));
        Ok(DeviceState::new(positions, self.running.save()?))
    }

    fn resume(&mut self) -> Result<(), Fault> {
        self.running.resume().inspect_err(|fault| self.running.report(fault))
    }

    /// A worker looks for the log only when it starts, so that the data path needn't.
    fn follow_dirty_log(&mut self) -> Result<(), Fault> {
        self.running.suspend();
        self.resume()
    }
}
