//! What both transports have in common: feature negotiation, virtqueue setup and the device status.

mod state;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::SeqCst};

use ringlet_devices::{
    Activation, Active, Counts, DEFAULT_POLL, Description, GuestDevice, Notify, QueueCounts,
    QueueSetup,
};
use ringlet_sys::event::{self, EventFd};
use ringlet_sys::warn_limited;
use ringlet_virtqueue::{Memory, RingConfig, features};
use virtio_bindings::virtio_config::*;

use crate::bus::read_registers;
use crate::hypervisor::{Hypervisor, SharedMemory};

const DRIVER_OK: u8 = VIRTIO_CONFIG_S_DRIVER_OK as u8;
const FEATURES_OK: u8 = VIRTIO_CONFIG_S_FEATURES_OK as u8;
const NEEDS_RESET: u8 = VIRTIO_CONFIG_S_NEEDS_RESET as u8;

/// The eventfds that interrupt the driver. They may all be the same.
pub struct Interrupts {
    pub config: Arc<EventFd>,
    pub queues: Vec<Arc<EventFd>>,
}

/// The registers that choose what other registers refer to.
#[derive(Clone, Copy, Default)]
pub struct Selectors {
    pub device_features: u32,
    pub driver_features: u32,
    pub queue: u16,
}

/// The status that the device's own threads set.
#[derive(Default)]
struct DeviceFlags {
    needs_reset: AtomicBool,
    config_changed: AtomicBool,
    config_generation: AtomicU8,
}

#[derive(Clone, Copy, Default)]
pub struct QueueConfig {
    pub ring: RingConfig,
    pub is_enabled: bool,
}

/// Everything that a device reset clears.
#[derive(Default)]
struct State {
    active: Option<Box<dyn Active>>,
    status: u8,
    driver_features: u64,
    queues: Vec<QueueConfig>,
    flags: Arc<DeviceFlags>,
}

impl State {
    fn new(offer: &Description) -> Self {
        let new_queue = |&size| QueueConfig {
            ring: RingConfig { size, ..Default::default() },
            is_enabled: false,
        };
        Self { queues: offer.queue_sizes.iter().map(new_queue).collect(), ..Default::default() }
    }
}

/// A virtio device, as its driver has set it up.
pub struct Virtio {
    state: State,
    pub selectors: Selectors,
    device: Arc<dyn GuestDevice>,
    /// What the device offers the driver.
    pub offer: Description,
    interrupts: Interrupts,
    /// Each queue's ioeventfd.
    pub kicks: Vec<Arc<EventFd>>,
    counts: Vec<Arc<QueueCounts>>,
    pub shared_memory: Option<Arc<dyn SharedMemory>>,
    memory: Memory,
}

/// The position of the 32 feature bits that `select` chooses, if there are any.
fn feature_shift(select: u32) -> Option<u32> {
    (select < 2).then(|| 32 * select)
}

fn feature_word(features: u64, select: u32) -> u32 {
    feature_shift(select).map_or(0, |shift| (features >> shift) as u32)
}

impl Virtio {
    pub fn new(
        device: Arc<dyn GuestDevice>,
        offer: Description,
        memory: &Memory,
        hypervisor: &dyn Hypervisor,
        interrupts: Interrupts,
    ) -> io::Result<Self> {
        let shared_memory = match offer.regions.as_slice() {
            [] => None,
            regions => Some(hypervisor.create_shared_memory(regions)?),
        };
        let virtio = Self {
            state: State::new(&offer),
            selectors: Selectors::default(),
            kicks: offer.queue_sizes.iter().map(|_| event::new()).collect::<io::Result<_>>()?,
            counts: offer.queue_sizes.iter().map(|_| Arc::default()).collect(),
            offer,
            device,
            interrupts,
            shared_memory,
            memory: memory.clone(),
        };
        virtio.reset_device_config();
        Ok(virtio)
    }

    pub fn queue_counts(&self) -> Vec<(usize, Counts)> {
        let mut all = Vec::new();
        for (index, (counts, kick)) in self.counts.iter().zip(&self.kicks).enumerate() {
            let Some(mut counts) = counts.read() else { continue };
            // No worker ever reads its ioeventfd, so the eventfd's counter is the number of kicks.
            counts.extend(event::peek(kick).map(|count| ("kicks", count)));
            all.push((index, counts));
        }
        all
    }

    /// A callback that raises the configuration change interrupt.
    fn config_change_notifier(&self) -> Notify {
        let flags = self.state.flags.clone();
        let interrupt = self.interrupts.config.clone();
        Arc::new(move || {
            flags.config_generation.fetch_add(1, SeqCst);
            flags.config_changed.store(true, SeqCst);
            let _ = event::signal(&interrupt);
        })
    }

    /// A callback that sets `DEVICE_NEEDS_RESET` and tells the driver.
    fn needs_reset_notifier(&self) -> Notify {
        let flags = self.state.flags.clone();
        let interrupt = self.config_change_notifier();
        Arc::new(move || {
            flags.needs_reset.store(true, SeqCst);
            interrupt();
        })
    }

    fn reset_device_config(&self) {
        if let Some(config) = self.device.live_config() {
            config.reset(self.config_change_notifier());
        }
    }

    fn device_config(&self) -> Vec<u8> {
        let Some(config) = self.device.live_config() else { return self.offer.config.clone() };
        // A restored guest keeps the length that it knows.
        let mut bytes = config.read();
        bytes.truncate(self.offer.config.len());
        bytes
    }

    pub fn read_device_config(&self, offset: usize, data: &mut [u8]) {
        read_registers(&self.device_config(), offset, data);
    }

    pub fn write_device_config(&self, offset: usize, data: &[u8]) {
        if let Some(config) = self.device.live_config() {
            config.write(offset, data);
        }
    }

    pub fn has_config_changed(&self) -> bool {
        self.state.flags.config_changed.load(SeqCst)
    }

    pub fn take_config_changed(&self) -> bool {
        self.state.flags.config_changed.swap(false, SeqCst)
    }

    pub fn config_generation(&self) -> u8 {
        self.state.flags.config_generation.load(SeqCst)
    }

    pub fn status(&self) -> u8 {
        self.state.status | if self.state.flags.needs_reset.load(SeqCst) { NEEDS_RESET } else { 0 }
    }

    /// The selected 32 of the features that the device offers.
    pub fn device_features(&self) -> u32 {
        feature_word(self.offer.features, self.selectors.device_features)
    }

    /// The selected 32 of the features that the driver has accepted.
    pub fn driver_features(&self) -> u32 {
        feature_word(self.state.driver_features, self.selectors.driver_features)
    }

    pub fn set_driver_features(&mut self, word: u32) {
        let state = &mut self.state;
        if let Some(shift) = feature_shift(self.selectors.driver_features)
            && state.status & FEATURES_OK == 0
        {
            state.driver_features &= !(0xffff_ffff << shift);
            state.driver_features |= u64::from(word) << shift;
        }
    }

    pub fn selected_queue(&self) -> Option<QueueConfig> {
        self.state.queues.get(usize::from(self.selectors.queue)).copied()
    }

    /// Changes the selected queue, unless it is enabled already.
    pub fn set_queue(&mut self, mut new: QueueConfig) {
        let index = usize::from(self.selectors.queue);
        if let Some(queue) = self.state.queues.get_mut(index)
            && !queue.is_enabled
        {
            new.ring.size = new.ring.size.min(self.offer.queue_sizes[index]);
            *queue = new;
        }
    }

    /// Disables the selected queue, unless the device runs. Then only a reset stops a queue.
    pub fn disable_queue(&mut self) {
        if let Some(queue) = self.state.queues.get_mut(usize::from(self.selectors.queue))
            && self.state.status & DRIVER_OK == 0
        {
            queue.is_enabled = false;
        }
    }

    /// Handles a kick that no ioeventfd has caught.
    pub fn kick(&self, queue: usize) {
        if let Some(kick) = self.kicks.get(queue) {
            let _ = event::signal(kick);
        }
    }

    pub fn reset(&mut self) {
        self.state = State::new(&self.offer);
        self.selectors = Selectors::default();
        self.clear_regions();
        self.reset_device_config();
    }

    /// Only a reset clears status bits.
    pub fn add_status(&mut self, status: u8) {
        let accepted = self.state.driver_features;
        let mut added = status & !self.state.status & !NEEDS_RESET;
        if accepted & !self.offer.features != 0 || accepted & features::VERSION_1 == 0 {
            added &= !FEATURES_OK;
        }
        if (self.state.status | added) & FEATURES_OK == 0 {
            added &= !DRIVER_OK;
        }
        self.state.status |= added;
        if added & DRIVER_OK != 0 {
            self.activate();
        }
    }

    fn clear_regions(&self) {
        let Some(shared_memory) = &self.shared_memory else { return };
        for region in &self.offer.regions {
            if let Err(error) = shared_memory.map(region.id, 0..region.size, None) {
                warn_limited!("can't empty a device's memory: {error}");
            }
        }
    }

    fn queue_setup(&self, index: usize) -> Option<QueueSetup> {
        let QueueConfig { ring, is_enabled } = self.state.queues[index];
        is_enabled.then(|| QueueSetup {
            counts: self.counts[index].clone(),
            ..QueueSetup::new(
                ring,
                self.kicks[index].clone(),
                self.interrupts.queues[index].clone(),
            )
        })
    }

    fn activation(&self) -> Activation {
        let needs_reset = self.needs_reset_notifier();
        Activation {
            memory: self.memory.clone(),
            features: self.state.driver_features,
            queues: (0..self.state.queues.len()).map(|index| self.queue_setup(index)).collect(),
            mapper: self.shared_memory.clone().map(|shared_memory| shared_memory as _),
            poll: *DEFAULT_POLL,
            on_fault: Arc::new(move |_| needs_reset()),
            saved: None,
            starts_suspended: false,
        }
    }

    fn activate(&mut self) {
        match self.device.activate(self.activation()) {
            Ok(active) => self.state.active = Some(active),
            Err(fault) => {
                warn_limited!("a virtio device of type {} can't start: {fault}", self.offer.id);
                self.needs_reset_notifier()();
            }
        }
    }
}
