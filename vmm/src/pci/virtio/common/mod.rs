//! The common configuration structure: feature negotiation, queue set-up and the device's status.

mod saving;

use std::io;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::SeqCst};

use ringlet_devices::{
    Activation, Active, Counts, DEFAULT_POLL, Description, GuestDevice, Notify, QueueCounts,
    QueueSetup,
};
use ringlet_sys::event::EventFd;
use ringlet_sys::{event, warn_limited};
use ringlet_virtqueue::{Memory, RingConfig, features};
pub use saving::VirtioState;
use virtio_bindings::virtio_config::*;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::pci::msix::Msix;
use crate::pci::{Regions, read_registers};

pub const SIZE: usize = size_of::<Registers>();

const DRIVER_OK: u8 = VIRTIO_CONFIG_S_DRIVER_OK as u8;
const FEATURES_OK: u8 = VIRTIO_CONFIG_S_FEATURES_OK as u8;
const NEEDS_RESET: u8 = VIRTIO_CONFIG_S_NEEDS_RESET as u8;
const CONFIG_CHANGED: u8 = 1 << 1;

/// The MSI-X source for configuration changes. Those of the queues follow.
const CONFIG_SOURCE: usize = 0;

#[derive(Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Registers {
    device_feature_select: u32,
    device_features: u32,
    driver_feature_select: u32,
    driver_features: u32,
    config_vector: u16,
    queue_count: u16,
    status: u8,
    config_generation: u8,
    queue_select: u16,
    queue_size: u16,
    queue_vector: u16,
    queue_enabled: u16,
    queue_kick_offset: u16,
    queue_descriptors: u64,
    queue_driver_area: u64,
    queue_device_area: u64,
}

/// What other threads report.
#[derive(Default)]
struct Health {
    needs_reset: AtomicBool,
    config_changed: AtomicBool,
    config_generation: AtomicU8,
}

/// All that a reset clears.
#[derive(Default)]
struct State {
    running: Option<Box<dyn Active>>,
    status: u8,
    device_feature_select: u32,
    driver_feature_select: u32,
    accepted: u64,
    queue_select: u16,
    /// Each ring, and whether it is enabled.
    queues: Vec<(RingConfig, bool)>,
    health: Arc<Health>,
}

impl State {
    fn new(offer: &Description) -> Self {
        let queue = |&size| (RingConfig { size, ..Default::default() }, false);
        Self { queues: offer.queue_sizes.iter().map(queue).collect(), ..Default::default() }
    }
}

pub struct Common {
    state: State,
    device: Arc<dyn GuestDevice>,
    pub offer: Description,
    pub msix: Msix,
    pub kicks: Vec<Arc<EventFd>>,
    counts: Vec<Arc<QueueCounts>>,
    pub regions: Option<Arc<dyn Regions>>,
    memory: Memory,
}

/// The 32 bits of `features` that `select` stands for, and their position.
fn shift(select: u32) -> Option<u32> {
    (select < 2).then(|| 32 * select)
}

impl Common {
    pub fn new(
        device: Arc<dyn GuestDevice>,
        offer: Description,
        memory: Memory,
        regions: Option<Arc<dyn Regions>>,
        msix: Msix,
    ) -> io::Result<Self> {
        let common = Self {
            state: State::new(&offer),
            kicks: offer.queue_sizes.iter().map(|_| event::new()).collect::<io::Result<_>>()?,
            counts: offer.queue_sizes.iter().map(|_| Arc::default()).collect(),
            offer,
            device,
            msix,
            regions,
            memory,
        };
        common.reset_config();
        Ok(common)
    }

    /// No worker reads its kicks, so each eventfd has their sum.
    pub fn counts(&self) -> Vec<(usize, Counts)> {
        let of_queue = |(index, (counts, kick)): (_, (&Arc<QueueCounts>, _))| {
            let mut counts = counts.read()?;
            counts.extend(event::peek(kick).map(|count| ("kicks", count)));
            Some((index, counts))
        };
        self.counts.iter().zip(&self.kicks).enumerate().filter_map(of_queue).collect()
    }

    fn config_interrupt(&self) -> Notify {
        let (health, interrupt) = (self.state.health.clone(), self.msix.event(CONFIG_SOURCE));
        Arc::new(move || {
            health.config_generation.fetch_add(1, SeqCst);
            health.config_changed.store(true, SeqCst);
            let _ = event::signal(&interrupt);
        })
    }

    fn reset_config(&self) {
        self.device.live_config().inspect(|config| config.reset(self.config_interrupt()));
    }

    pub fn read_device_config(&self, offset: usize, data: &mut [u8]) {
        let live = self.device.live_config().map(|config| config.read());
        read_registers(live.as_ref().unwrap_or(&self.offer.config), offset, data);
    }

    pub fn write_device_config(&self, offset: usize, data: &[u8]) {
        self.device.live_config().inspect(|config| config.write(offset, data));
    }

    fn registers(&self) -> Registers {
        let state = &self.state;
        let half =
            |features: u64, select| shift(select).map_or(0, |shift| (features >> shift) as u32);
        let index = usize::from(state.queue_select);
        let queue = state.queues.get(index);
        let (ring, enabled) = queue.copied().unwrap_or_default();
        let needs_reset = state.health.needs_reset.load(SeqCst);
        Registers {
            device_feature_select: state.device_feature_select,
            device_features: half(self.offer.features, state.device_feature_select),
            driver_feature_select: state.driver_feature_select,
            driver_features: half(state.accepted, state.driver_feature_select),
            config_vector: self.msix.vector(CONFIG_SOURCE),
            queue_count: state.queues.len() as u16,
            status: state.status | if needs_reset { NEEDS_RESET } else { 0 },
            config_generation: state.health.config_generation.load(SeqCst),
            queue_select: state.queue_select,
            queue_size: ring.size,
            queue_vector: queue.map_or(0, |_| self.msix.vector(1 + index)),
            queue_enabled: enabled.into(),
            queue_kick_offset: state.queue_select,
            queue_descriptors: ring.descriptors,
            queue_driver_area: ring.driver_area,
            queue_device_area: ring.device_area,
        }
    }

    pub fn read(&self, offset: usize, data: &mut [u8]) {
        read_registers(self.registers().as_bytes(), offset, data);
    }

    pub fn take_interrupt_status(&self) -> u8 {
        if self.state.health.config_changed.swap(false, SeqCst) { CONFIG_CHANGED } else { 0 }
    }

    pub fn write(&mut self, offset: usize, data: &[u8]) {
        let mut new = self.registers();
        let Some(bytes) = new.as_mut_bytes().get_mut(offset..offset + data.len()) else { return };
        bytes.copy_from_slice(data);
        let state = &mut self.state;
        match offset {
            _ if offset == offset_of!(Registers, device_feature_select) => {
                state.device_feature_select = new.device_feature_select;
            }
            _ if offset == offset_of!(Registers, driver_feature_select) => {
                state.driver_feature_select = new.driver_feature_select;
            }
            _ if offset == offset_of!(Registers, driver_features) => {
                self.accept(new.driver_features)
            }
            _ if offset == offset_of!(Registers, config_vector) => {
                self.msix.set_vector(CONFIG_SOURCE, new.config_vector);
            }
            _ if offset == offset_of!(Registers, status) => self.set_status(new.status),
            _ if offset == offset_of!(Registers, queue_select) => {
                state.queue_select = new.queue_select
            }
            _ if offset >= offset_of!(Registers, queue_size) => self.set_queue(&new),
            _ => {}
        }
    }

    fn accept(&mut self, half: u32) {
        let state = &mut self.state;
        if let Some(shift) = shift(state.driver_feature_select)
            && state.status & FEATURES_OK == 0
        {
            state.accepted = state.accepted & !(0xffff_ffff << shift) | u64::from(half) << shift;
        }
    }

    fn set_queue(&mut self, new: &Registers) {
        let index = usize::from(self.state.queue_select);
        let Some((ring, enabled)) = self.state.queues.get_mut(index) else { return };
        self.msix.set_vector(1 + index, new.queue_vector);
        if !*enabled {
            *enabled = new.queue_enabled == 1;
            *ring = RingConfig {
                size: new.queue_size.min(self.offer.queue_sizes[index]),
                descriptors: new.queue_descriptors,
                driver_area: new.queue_driver_area,
                device_area: new.queue_device_area,
            };
        }
    }

    pub fn set_status(&mut self, status: u8) {
        if status == 0 {
            self.state = State::new(&self.offer);
            self.empty_regions();
            self.reset_config();
            return self.msix.clear_sources();
        }
        let accepted = self.state.accepted;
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

    fn empty_regions(&self) {
        for (region, regions) in self.offer.regions.iter().zip(self.regions.iter().cycle()) {
            if let Err(error) = regions.map(region.id, 0..region.size, None) {
                warn_limited!("can't empty a device's memory: {error}");
            }
        }
    }

    fn fault_report(&self) -> Notify {
        let (health, interrupt) = (self.state.health.clone(), self.config_interrupt());
        Arc::new(move || {
            health.needs_reset.store(true, SeqCst);
            interrupt();
        })
    }

    fn activation(&self) -> Activation {
        let queues = self.state.queues.iter().enumerate().map(|(index, &(ring, enabled))| {
            let (kick, interrupt) = (self.kicks[index].clone(), self.msix.event(1 + index));
            let counts = self.counts[index].clone();
            enabled.then_some(QueueSetup { counts, ..QueueSetup::new(ring, kick, interrupt) })
        });
        let report = self.fault_report();
        Activation {
            memory: self.memory.clone(),
            features: self.state.accepted,
            queues: queues.collect(),
            mapper: self.regions.clone().map(|regions| regions as _),
            poll: *DEFAULT_POLL,
            on_fault: Arc::new(move |_| report()),
            saved: None,
        }
    }

    fn activate(&mut self) {
        match self.device.activate(self.activation()) {
            Ok(running) => self.state.running = Some(running),
            Err(fault) => {
                warn_limited!("a virtio device of type {} can't start: {fault}", self.offer.id);
                self.fault_report()();
            }
        }
    }
}
