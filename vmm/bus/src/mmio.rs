//! The virtio-mmio transport (virtio 1.2, section 4.2), with one edge-triggered interrupt.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use ringlet_devices::{Counts, GuestDevice};
use ringlet_state::virtio as saved;
use ringlet_sys::event::{self, EventFd};
use ringlet_virtqueue::{Layout, Memory};
use virtio_bindings::virtio_mmio::*;

use crate::bus::{BusDevice, GuestRequest};
use crate::hypervisor::Hypervisor;
use crate::virtio::{Interrupts, QueueConfig, Virtio};

/// The size of a device's registers, with its configuration space.
pub const SIZE: u64 = 0x1000;

const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const VERSION: u32 = 2;
const VENDOR: u32 = 0x1af4;

/// A virtio device at a fixed MMIO address.
pub struct VirtioMmio {
    registers: Mutex<Registers>,
    /// KVM signals this for a plain acknowledgement, which then needs no exit to the VMM.
    _acknowledged: Arc<EventFd>,
}

struct Registers {
    virtio: Virtio,
    region_select: u32,
}

impl VirtioMmio {
    /// Creates a device for the guest address `address`, whose interrupt is the irqfd `interrupt`.
    /// It offers the ring layout `ring`, if the device supports it.
    pub fn new(
        device: Arc<dyn GuestDevice>,
        ring: Layout,
        memory: &Memory,
        hypervisor: &dyn Hypervisor,
        address: u64,
        interrupt: Arc<EventFd>,
    ) -> io::Result<Self> {
        let offer = device.describe(ring);
        let queues = vec![interrupt.clone(); offer.queue_sizes.len()];
        let interrupts = Interrupts { config: interrupt, queues };
        let virtio = Virtio::new(device, offer, memory, hypervisor, interrupts)?;

        let register = |event: &EventFd, offset: u32, value| {
            hypervisor.register_ioeventfd_for_value(event, address + u64::from(offset), value)
        };
        for (index, kick) in (0..).zip(&virtio.kicks) {
            register(kick, VIRTIO_MMIO_QUEUE_NOTIFY, index)?;
        }
        let acknowledged = event::new()?;
        register(&acknowledged, VIRTIO_MMIO_INTERRUPT_ACK, VIRTIO_MMIO_INT_VRING)?;
        let registers = Mutex::new(Registers { virtio, region_select: 0 });
        Ok(Self { registers, _acknowledged: acknowledged })
    }

    /// The id and the size of each shared memory region.
    pub fn regions(&self) -> Vec<(u8, u64)> {
        let registers = self.registers.lock();
        registers.virtio.offer.regions.iter().map(|region| (region.id, region.size)).collect()
    }

    /// Puts a shared memory region at a guest physical address, which the driver can't change.
    pub fn place_region(&self, id: u8, address: u64) -> io::Result<()> {
        self.registers.lock().place_region(id, address)
    }

    /// The counters of each virtqueue that this process serves, by queue index.
    pub fn queue_counts(&self) -> Vec<(usize, Counts)> {
        self.registers.lock().virtio.queue_counts()
    }

    /// Stops the device, and returns its state. Call [`resume`](Self::resume) even after an error.
    pub fn suspend(&self) -> io::Result<saved::Mmio> {
        let mut registers = self.registers.lock();
        let virtio = registers.virtio.suspend()?;
        let ids = registers.virtio.offer.regions.iter().map(|region| region.id);
        let regions = ids.filter_map(|id| registers.region(id)).collect();
        Ok(saved::Mmio { virtio, region_select: registers.region_select, regions })
    }

    /// Restarts the device after [`suspend`](Self::suspend).
    pub fn resume(&self) {
        self.registers.lock().virtio.resume();
    }

    /// Has the device mark its writes in the dirty log that guest memory has now, if any.
    pub fn follow_dirty_log(&self) -> io::Result<()> {
        self.registers.lock().virtio.follow_dirty_log()
    }

    /// Takes on a saved state, and places the regions that the guest knows. The device stays
    /// stopped until [`restart`](Self::restart), since its requests may point into other devices'
    /// regions.
    pub fn restore(&self, state: &saved::Mmio) -> io::Result<()> {
        let mut registers = self.registers.lock();
        let offered = &mut registers.virtio.offer.regions;
        offered.retain(|region| {
            state.regions.iter().any(|saved| (saved.id, saved.size) == (region.id, region.size))
        });
        if offered.len() != state.regions.len() {
            return Err(registers.virtio.mismatch());
        }
        registers.region_select = state.region_select;
        registers.virtio.restore_registers(&state.virtio)?;
        registers.virtio.show_possible_config_change();
        state
            .regions
            .iter()
            .try_for_each(|region| registers.place_region(region.id, region.address))
    }

    /// Starts the device where it stopped, if it was running.
    pub fn restart(&self, state: &saved::Mmio) -> io::Result<()> {
        self.registers.lock().virtio.restart_device(&state.virtio)
    }
}

/// `word` with its low or its high half replaced.
fn with_half(word: u64, is_high: bool, half: u32) -> u64 {
    let shift = if is_high { 32 } else { 0 };
    word & !(0xffff_ffff << shift) | u64::from(half) << shift
}

impl Registers {
    fn place_region(&self, id: u8, address: u64) -> io::Result<()> {
        let shared_memory = self.virtio.shared_memory.as_ref().ok_or(io::ErrorKind::NotFound)?;
        shared_memory.set_address(id, Some(address))
    }

    fn region(&self, id: u8) -> Option<saved::Region> {
        let size = self.virtio.offer.regions.iter().find(|region| region.id == id)?.size;
        Some(saved::Region { id, address: self.virtio.shared_memory.as_ref()?.address(id)?, size })
    }

    fn read(&self, offset: u32) -> u32 {
        let virtio = &self.virtio;
        // A region that doesn't exist has all ones for both.
        let region = || {
            let region = u8::try_from(self.region_select).ok().and_then(|id| self.region(id));
            region.map_or((u64::MAX, u64::MAX), |region| (region.address, region.size))
        };
        match offset {
            VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
            VIRTIO_MMIO_VERSION => VERSION,
            VIRTIO_MMIO_DEVICE_ID => virtio.offer.id,
            VIRTIO_MMIO_VENDOR_ID => VENDOR,
            VIRTIO_MMIO_DEVICE_FEATURES => virtio.device_features(),
            VIRTIO_MMIO_QUEUE_NUM_MAX => {
                let size = virtio.offer.queue_sizes.get(usize::from(virtio.selectors.queue));
                size.map_or(0, |&size| size.into())
            }
            VIRTIO_MMIO_QUEUE_READY => {
                virtio.selected_queue().is_some_and(|queue| queue.is_enabled).into()
            }
            // Workers and daemons signal the irqfd directly, so any interrupt may be for a queue.
            VIRTIO_MMIO_INTERRUPT_STATUS => {
                let config = if virtio.has_config_changed() { VIRTIO_MMIO_INT_CONFIG } else { 0 };
                VIRTIO_MMIO_INT_VRING | config
            }
            VIRTIO_MMIO_STATUS => virtio.status().into(),
            VIRTIO_MMIO_SHM_BASE_LOW => region().0 as u32,
            VIRTIO_MMIO_SHM_BASE_HIGH => (region().0 >> 32) as u32,
            VIRTIO_MMIO_SHM_LEN_LOW => region().1 as u32,
            VIRTIO_MMIO_SHM_LEN_HIGH => (region().1 >> 32) as u32,
            VIRTIO_MMIO_CONFIG_GENERATION => virtio.config_generation().into(),
            _ => 0,
        }
    }

    fn write(&mut self, offset: u32, value: u32) {
        let virtio = &mut self.virtio;
        match offset {
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => virtio.selectors.device_features = value,
            VIRTIO_MMIO_DRIVER_FEATURES => virtio.set_driver_features(value),
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => virtio.selectors.driver_features = value,
            VIRTIO_MMIO_QUEUE_SEL => virtio.selectors.queue = value.try_into().unwrap_or(u16::MAX),
            VIRTIO_MMIO_QUEUE_READY if value == 0 => virtio.disable_queue(),
            VIRTIO_MMIO_QUEUE_NOTIFY => virtio.kick(value as usize),
            VIRTIO_MMIO_INTERRUPT_ACK if value & VIRTIO_MMIO_INT_CONFIG != 0 => {
                virtio.take_config_changed();
            }
            VIRTIO_MMIO_STATUS if value == 0 => virtio.reset(),
            VIRTIO_MMIO_STATUS => virtio.add_status(value as u8),
            VIRTIO_MMIO_SHM_SEL => self.region_select = value,
            _ => self.write_queue(offset, value),
        }
    }

    fn write_queue(&mut self, offset: u32, value: u32) {
        let Some(QueueConfig { mut ring, mut is_enabled }) = self.virtio.selected_queue() else {
            return;
        };
        let set_half = |word: &mut u64| *word = with_half(*word, !offset.is_multiple_of(8), value);
        match offset {
            VIRTIO_MMIO_QUEUE_NUM => ring.size = value.try_into().unwrap_or(u16::MAX),
            VIRTIO_MMIO_QUEUE_READY => is_enabled = true,
            VIRTIO_MMIO_QUEUE_DESC_LOW | VIRTIO_MMIO_QUEUE_DESC_HIGH => {
                set_half(&mut ring.descriptors);
            }
            VIRTIO_MMIO_QUEUE_AVAIL_LOW | VIRTIO_MMIO_QUEUE_AVAIL_HIGH => {
                set_half(&mut ring.driver_area);
            }
            VIRTIO_MMIO_QUEUE_USED_LOW | VIRTIO_MMIO_QUEUE_USED_HIGH => {
                set_half(&mut ring.device_area);
            }
            _ => return,
        }
        self.virtio.set_queue(QueueConfig { ring, is_enabled });
    }
}

/// The registers before the configuration space take only accesses of 32 bits.
impl BusDevice for VirtioMmio {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let registers = self.registers.lock();
        if let Some(offset) = offset.checked_sub(VIRTIO_MMIO_CONFIG.into()) {
            registers.virtio.read_device_config(offset as usize, data);
        } else if let Ok(word) = <&mut [u8; 4]>::try_from(data) {
            *word = registers.read(offset as u32).to_le_bytes();
        }
    }

    fn write(&self, offset: u64, data: &[u8]) -> Option<GuestRequest> {
        let mut registers = self.registers.lock();
        if let Some(offset) = offset.checked_sub(VIRTIO_MMIO_CONFIG.into()) {
            registers.virtio.write_device_config(offset as usize, data);
        } else if let Ok(word) = data.try_into() {
            registers.write(offset as u32, u32::from_le_bytes(word));
        }
        None
    }
}
