//! The common configuration structure: feature negotiation, virtqueue setup and the device status.

mod state;

use std::io;
use std::mem::offset_of;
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
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::hypervisor::SharedMemory;
use crate::pci::msix::Msix;
use crate::pci::read_registers;

pub const SIZE: usize = size_of::<Registers>();

const DRIVER_OK: u8 = VIRTIO_CONFIG_S_DRIVER_OK as u8;
const FEATURES_OK: u8 = VIRTIO_CONFIG_S_FEATURES_OK as u8;
const NEEDS_RESET: u8 = VIRTIO_CONFIG_S_NEEDS_RESET as u8;
const ISR_CONFIG_CHANGED: u8 = 1 << 1;

/// The MSI-X source for configuration changes. Queue `n` has the source `n + 1`.
const CONFIG_SOURCE: usize = 0;

/// `virtio_pci_common_cfg`
#[derive(Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Registers {
    device_feature_select: u32,
    device_feature: u32,
    driver_feature_select: u32,
    driver_feature: u32,
    config_msix_vector: u16,
    num_queues: u16,
    device_status: u8,
    config_generation: u8,
    queue_select: u16,
    queue_size: u16,
    queue_msix_vector: u16,
    queue_enable: u16,
    queue_notify_off: u16,
    queue_desc: u64,
    queue_driver: u64,
    queue_device: u64,
}

const DEVICE_FEATURE_SELECT: usize = offset_of!(Registers, device_feature_select);
const DRIVER_FEATURE_SELECT: usize = offset_of!(Registers, driver_feature_select);
const DRIVER_FEATURE: usize = offset_of!(Registers, driver_feature);
const CONFIG_MSIX_VECTOR: usize = offset_of!(Registers, config_msix_vector);
const DEVICE_STATUS: usize = offset_of!(Registers, device_status);
const QUEUE_SELECT: usize = offset_of!(Registers, queue_select);
const QUEUE_SIZE: usize = offset_of!(Registers, queue_size);

/// The status that the device's own threads set.
#[derive(Default)]
struct DeviceFlags {
    needs_reset: AtomicBool,
    config_changed: AtomicBool,
    config_generation: AtomicU8,
}

#[derive(Clone, Copy, Default)]
struct QueueConfig {
    ring: RingConfig,
    is_enabled: bool,
}

/// Everything that a device reset clears.
#[derive(Default)]
struct State {
    active: Option<Box<dyn Active>>,
    status: u8,
    device_feature_select: u32,
    driver_feature_select: u32,
    driver_features: u64,
    queue_select: u16,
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

pub struct CommonConfig {
    state: State,
    device: Arc<dyn GuestDevice>,
    /// What the device offers the driver.
    pub offer: Description,
    pub msix: Msix,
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

impl CommonConfig {
    pub fn new(
        device: Arc<dyn GuestDevice>,
        offer: Description,
        memory: Memory,
        shared_memory: Option<Arc<dyn SharedMemory>>,
        msix: Msix,
    ) -> io::Result<Self> {
        let common = Self {
            state: State::new(&offer),
            kicks: offer.queue_sizes.iter().map(|_| event::new()).collect::<io::Result<_>>()?,
            counts: offer.queue_sizes.iter().map(|_| Arc::default()).collect(),
            offer,
            device,
            msix,
            shared_memory,
            memory,
        };
        common.reset_device_config();
        Ok(common)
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
        let interrupt = self.msix.event(CONFIG_SOURCE);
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

    pub fn take_isr_status(&self) -> u8 {
        if self.state.flags.config_changed.swap(false, SeqCst) { ISR_CONFIG_CHANGED } else { 0 }
    }

    fn registers(&self) -> Registers {
        let state = &self.state;
        let index = usize::from(state.queue_select);
        let queue = state.queues.get(index);
        let QueueConfig { ring, is_enabled } = queue.copied().unwrap_or_default();
        let needs_reset = state.flags.needs_reset.load(SeqCst);
        Registers {
            device_feature_select: state.device_feature_select,
            device_feature: feature_word(self.offer.features, state.device_feature_select),
            driver_feature_select: state.driver_feature_select,
            driver_feature: feature_word(state.driver_features, state.driver_feature_select),
            config_msix_vector: self.msix.vector(CONFIG_SOURCE),
            num_queues: state.queues.len() as u16,
            device_status: state.status | if needs_reset { NEEDS_RESET } else { 0 },
            config_generation: state.flags.config_generation.load(SeqCst),
            queue_select: state.queue_select,
            queue_size: ring.size,
            queue_msix_vector: queue.map_or(0, |_| self.msix.vector(1 + index)),
            queue_enable: is_enabled.into(),
            queue_notify_off: state.queue_select,
            queue_desc: ring.descriptors,
            queue_driver: ring.driver_area,
            queue_device: ring.device_area,
        }
    }

    pub fn read(&self, offset: usize, data: &mut [u8]) {
        read_registers(self.registers().as_bytes(), offset, data);
    }

    pub fn write(&mut self, offset: usize, data: &[u8]) {
        let mut new = self.registers();
        let Some(bytes) = new.as_mut_bytes().get_mut(offset..offset + data.len()) else { return };
        bytes.copy_from_slice(data);
        match offset {
            DEVICE_FEATURE_SELECT => self.state.device_feature_select = new.device_feature_select,
            DRIVER_FEATURE_SELECT => self.state.driver_feature_select = new.driver_feature_select,
            DRIVER_FEATURE => self.set_driver_features(new.driver_feature),
            CONFIG_MSIX_VECTOR => self.msix.set_vector(CONFIG_SOURCE, new.config_msix_vector),
            DEVICE_STATUS if new.device_status == 0 => self.reset(),
            DEVICE_STATUS => self.add_status(new.device_status),
            QUEUE_SELECT => self.state.queue_select = new.queue_select,
            QUEUE_SIZE.. => self.set_queue(&new),
            _ => {}
        }
    }

    fn set_driver_features(&mut self, word: u32) {
        let state = &mut self.state;
        if let Some(shift) = feature_shift(state.driver_feature_select)
            && state.status & FEATURES_OK == 0
        {
            state.driver_features &= !(0xffff_ffff << shift);
            state.driver_features |= u64::from(word) << shift;
        }
    }

    fn set_queue(&mut self, new: &Registers) {
        let index = usize::from(self.state.queue_select);
        let Some(queue) = self.state.queues.get_mut(index) else { return };
        self.msix.set_vector(1 + index, new.queue_msix_vector);
        if !queue.is_enabled {
            queue.is_enabled = new.queue_enable == 1;
            queue.ring = RingConfig {
                size: new.queue_size.min(self.offer.queue_sizes[index]),
                descriptors: new.queue_desc,
                driver_area: new.queue_driver,
                device_area: new.queue_device,
            };
        }
    }

    pub fn reset(&mut self) {
        self.state = State::new(&self.offer);
        self.clear_regions();
        self.reset_device_config();
        self.msix.reset_sources();
    }

    /// Only a reset clears status bits.
    fn add_status(&mut self, status: u8) {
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
            ..QueueSetup::new(ring, self.kicks[index].clone(), self.msix.event(1 + index))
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
